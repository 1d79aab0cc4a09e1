//! What wgpu does not tell or get right, asked of the native API beneath it.

#[cfg(windows)]
mod dx12;
#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use raddle_backend::Fault;
use raddle_gpu::{AdapterInfo, Heap};

/// The adapters of every native API of this system.
pub(crate) fn adapters() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::METAL | wgpu::Backends::DX12,
        // Left to itself, a debug build would load the native API's validation, whose messages nobody hears.
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let lists = [
        #[cfg(not(target_vendor = "apple"))]
        vulkan::adapters(&instance),
        pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY)),
    ];
    lists.into_iter().flatten().collect()
}

/// Opens `adapter` as `descriptor` says, which asks for no more than it has.
pub(crate) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), Fault> {
    #[cfg(not(target_vendor = "apple"))]
    if let Some(opened) = vulkan::open(adapter, descriptor) {
        return opened;
    }
    pollster::block_on(adapter.request_device(descriptor)).map_err(failed)
}

fn failed(error: impl std::error::Error) -> Fault {
    Fault::Failed(error.to_string())
}

/// Corrects and completes what wgpu says about `adapter`.
pub(crate) fn refine(adapter: &wgpu::Adapter, info: &mut AdapterInfo) {
    info.heaps = heaps(adapter);
    #[cfg(target_vendor = "apple")]
    metal::refine(adapter, &mut info.features);
    #[cfg(not(target_vendor = "apple"))]
    vulkan::refine(adapter, info);
}

/// The adapter's heaps with their budgets at this moment, or none if its API does not tell.
pub(crate) fn heaps(adapter: &wgpu::Adapter) -> Vec<Heap> {
    match adapter.get_info().backend {
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dx12::heaps(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal::heaps(adapter),
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => vulkan::describe(adapter).map(|info| info.heaps),
        _ => None,
    }
    .unwrap_or_default()
}
