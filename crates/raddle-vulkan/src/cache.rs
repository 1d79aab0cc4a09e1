//! Keeping compiled pipelines on disk. The file is disposable: whatever is wrong with it, the cache starts empty.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ash::vk;
use raddle_backend::Fault;

use crate::device::{Device, Owned};

/// Shaders have their shapes baked in, so every new model adds some. A cache that has grown past this starts afresh.
const LARGEST_FILE_BYTES: usize = 64 << 20;

pub(crate) struct PipelineCache {
    pub(crate) raw: Owned<vk::PipelineCache>,
    file: Option<PathBuf>,
}

impl PipelineCache {
    pub(crate) fn new(device: &Arc<Device>, folder: Option<&Path>) -> Result<Self, Fault> {
        let vk::PhysicalDeviceProperties { vendor_id, device_id, driver_version, pipeline_cache_uuid, .. } =
            device.hardware.properties;
        let uuid = u128::from_be_bytes(pipeline_cache_uuid);
        let file =
            folder.map(|folder| folder.join(format!("vulkan-{vendor_id:x}-{device_id:x}-{driver_version:x}-{uuid:x}")));
        let contents = file.as_ref().and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
        let info = vk::PipelineCacheCreateInfo::default().initial_data(unseal(&contents).unwrap_or_default());
        // SAFETY: the data is empty, or by its checksum and its file's name what this driver gave out.
        let raw = device.create("vkCreatePipelineCache", |raw| unsafe { raw.create_pipeline_cache(&info, None) })?;
        Ok(Self { raw, file })
    }

    /// Writes the file, if there is to be one. Failing to do so costs only time in the next process.
    pub(crate) fn save(&self) {
        let Some(file) = &self.file else { return };
        // SAFETY: the cache is this device's, and may be used from several threads.
        let data =
            self.raw.device.call("vkGetPipelineCacheData", |raw| unsafe { raw.get_pipeline_cache_data(*self.raw) });
        if let Ok(data) = data {
            replace(file, &seal(&data)).ok();
        }
    }
}

/// Replaces `file` in one step, so that another process never reads half of it.
fn replace(file: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.persist(file)?;
    Ok(())
}

/// Drivers trust a cache's contents, and may crash on damaged ones.
fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

fn seal(data: &[u8]) -> Vec<u8> {
    [&checksum(data), data].concat()
}

fn unseal(contents: &[u8]) -> Option<&[u8]> {
    let (sum, data) = contents.split_first_chunk()?;
    (contents.len() <= LARGEST_FILE_BYTES && *sum == checksum(data)).then_some(data)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_noticed() {
        let sealed = seal(b"some pipelines");
        assert_eq!(unseal(&sealed), Some(&b"some pipelines"[..]));
        for position in 0..sealed.len() {
            let mut flipped = sealed.clone();
            flipped[position] ^= 1;
            assert_eq!((unseal(&flipped), unseal(&sealed[..position])), (None, None));
        }
    }
}
