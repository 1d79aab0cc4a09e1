//! Listing physical devices.

use std::sync::Arc;

use ash::vk;
use raddle_gpu::{AdapterInfo, Options, Unavailable};

use crate::backend::Vulkan;
use crate::instance::Instance;
use crate::survey::{Hardware, survey};
use crate::validation::Validation;

/// The devices that Vulkan drivers offer, of which there is at least one. The one at index `N` is `vulkan:N`.
///
/// Usable devices come first: discrete GPUs, then integrated ones, then software rasterizers. If there is no real GPU
/// among them, [`why_no_gpu`](crate::why_no_gpu) finds the reason.
pub fn adapters() -> Result<Vec<Adapter>, Unavailable> {
    list(Validation::from_environment())
}

pub(crate) fn list(validation: Validation) -> Result<Vec<Adapter>, Unavailable> {
    let instance = Arc::new(Instance::new(validation)?);
    // SAFETY: the instance is alive.
    let devices =
        instance.call("vkEnumeratePhysicalDevices", || match unsafe { instance.raw.enumerate_physical_devices() } {
            // This is how the loader says that none of its drivers found any hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Ok(Vec::new()),
            devices => devices,
        })?;
    let describe = |device| {
        // SAFETY: the device is this instance's, which is alive and has Vulkan 1.2.
        unsafe { survey(instance.entry, &instance.raw, device) }.map(|(info, hardware)| Adapter {
            instance: instance.clone(),
            info,
            hardware,
        })
    };
    let mut adapters = devices.into_iter().map(describe).collect::<Result<Vec<_>, _>>()?;
    adapters.sort_by_cached_key(|adapter| raddle_gpu::rank(&adapter.info));
    for (index, adapter) in adapters.iter_mut().enumerate() {
        adapter.info.name = format!("vulkan:{index}");
    }
    if adapters.is_empty() { Err(raddle_gpu::diagnose()) } else { Ok(adapters) }
}

/// A device that a Vulkan driver offers.
#[derive(Clone)]
pub struct Adapter {
    pub(crate) instance: Arc<Instance>,
    pub(crate) info: AdapterInfo,
    pub(crate) hardware: Hardware,
}

impl Adapter {
    /// What it is and what it has, or why it cannot be used.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// Opens it with all that it has, but for what the [environment](Options::from_environment) turns off.
    pub fn open(&self) -> Result<Vulkan, Unavailable> {
        self.open_with(&Options::from_environment(&self.info)?)
    }

    /// Opens it as `options` say.
    pub fn open_with(&self, options: &Options) -> Result<Vulkan, Unavailable> {
        Vulkan::open(self, options)
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Adapter").field(&self.info).finish()
    }
}
