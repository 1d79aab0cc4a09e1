//! The driver's pipeline cache, and its copy on disk.

use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use ash::vk;
use raddle_backend::Fault;
use raddle_gpu::CacheFile;

use crate::device::{Device, Owned};

pub(crate) struct PipelineCache {
    pub(crate) raw: Owned<vk::PipelineCache>,
    file: Option<CacheFile>,
}

impl PipelineCache {
    pub(crate) fn new(device: &Arc<Device>, folder: Option<&Path>) -> Result<Self, Fault> {
        let vk::PhysicalDeviceProperties { vendor_id, device_id, driver_version, pipeline_cache_uuid, .. } =
            device.hardware.properties;
        let uuid = u128::from_be_bytes(pipeline_cache_uuid);
        let name = format!("vulkan-{vendor_id:x}-{device_id:x}-{driver_version:x}-{uuid:x}");
        let file = folder.map(|folder| CacheFile::new(folder, name));
        let data = file.as_ref().and_then(CacheFile::load).unwrap_or_default();
        let info = vk::PipelineCacheCreateInfo::default().initial_data(&data);
        // SAFETY: the data is empty, or by its checksum and its file's name what this driver gave out.
        let raw = device.create("vkCreatePipelineCache", |raw| unsafe { raw.create_pipeline_cache(&info, None) })?;
        Ok(Self { raw, file })
    }

    /// The length of its data, or zero if the driver cannot tell.
    fn bytes(&self) -> usize {
        let (device, mut bytes) = (&self.raw.device.raw, 0);
        // SAFETY: the cache is this device's, and with no room for data the call writes only the length.
        let outcome =
            unsafe { (device.fp_v1_0().get_pipeline_cache_data)(device.handle(), *self.raw, &mut bytes, null_mut()) };
        outcome.result_with_success(bytes).unwrap_or(0)
    }

    /// Writes the file, if there is to be one.
    pub(crate) fn save(&self) {
        // SAFETY: the cache is this device's, and may be used from several threads.
        let read = |raw: &ash::Device| unsafe { raw.get_pipeline_cache_data(*self.raw) };
        // Reading the data takes milliseconds for each megabyte, and most runs have added nothing.
        if let Some(file) = self.file.as_ref().filter(|file| !file.has_all_of(self.bytes()))
            && let Ok(data) = self.raw.device.call("vkGetPipelineCacheData", read)
        {
            file.store(&data);
        }
    }
}
