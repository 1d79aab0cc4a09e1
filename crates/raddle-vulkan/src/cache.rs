//! The driver's pipeline caches, and their copies on disk.

use std::path::Path;
use std::sync::Arc;

use ash::vk;
use raddle_backend::Fault;
use raddle_gpu::CacheFolder;

use crate::device::{Device, Owned};

/// Makes a device's pipelines, from what earlier processes have kept where it can.
pub(crate) struct PipelineCache {
    pub(crate) device: Arc<Device>,
    folder: Option<CacheFolder>,
}

impl PipelineCache {
    pub(crate) fn new(device: &Arc<Device>, folder: Option<&Path>) -> Self {
        let vk::PhysicalDeviceProperties { vendor_id, device_id, driver_version, pipeline_cache_uuid, .. } =
            device.hardware.properties;
        let uuid = u128::from_be_bytes(pipeline_cache_uuid);
        let driver = format!("vulkan-{vendor_id:x}-{device_id:x}-{driver_version:x}-{uuid:x}");
        Self { device: device.clone(), folder: folder.map(|folder| CacheFolder::new(folder, driver)) }
    }

    /// The pipeline of the SPIR-V `code`, which `create` makes with the driver's cache that it is given.
    pub(crate) fn through(
        &self,
        code: &[u32],
        create: impl FnOnce(vk::PipelineCache) -> Result<Owned<vk::Pipeline>, Fault>,
    ) -> Result<Owned<vk::Pipeline>, Fault> {
        let Some(file) = self.folder.as_ref().map(|folder| folder.file(code)) else {
            return create(vk::PipelineCache::null());
        };
        let (device, known) = (&self.device, file.load().unwrap_or_default());
        let info = vk::PipelineCacheCreateInfo::default().initial_data(&known);
        // SAFETY: the data is empty, or by its checksum and its file's name what this driver gave out.
        let cache = device.create("vkCreatePipelineCache", |raw| unsafe { raw.create_pipeline_cache(&info, None) })?;
        let pipeline = create(*cache)?;
        // SAFETY: the cache is this device's.
        let data = device.call("vkGetPipelineCacheData", |raw| unsafe { raw.get_pipeline_cache_data(*cache) });
        data.iter().filter(|data| data.len() != known.len()).for_each(|data| file.store(data));
        Ok(pipeline)
    }
}
