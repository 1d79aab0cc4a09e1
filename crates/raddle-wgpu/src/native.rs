//! What wgpu does not tell, asked of the native API beneath it.

use raddle_gpu::Heap;

/// The adapter's heaps with their budgets at this moment, or none if its API does not tell.
pub(crate) fn heaps(adapter: &wgpu::Adapter) -> Vec<Heap> {
    match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => vulkan_heaps(adapter),
        _ => None,
    }
    .unwrap_or_default()
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan_heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    const VULKAN_1_1: u32 = 1 << 22 | 1 << 12;
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = adapter.shared_instance();
    // SAFETY: the device is this instance's, which the guard keeps alive, and which is newer than Vulkan 1.0.
    let heaps = || unsafe { raddle_vulkan::heaps_of(instance.raw_instance(), adapter.raw_physical_device()) };
    (instance.instance_api_version() >= VULKAN_1_1).then(heaps)
}
