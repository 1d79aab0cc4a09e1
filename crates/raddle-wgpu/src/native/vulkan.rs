//! Vulkan beneath wgpu, as Raddle's own Vulkan backend sees it.

use ash::{khr, vk};
use raddle_gpu::AdapterInfo;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::CreateInstanceCallbackArgs;

/// An instance that cannot make windows. With these extensions, Mesa looks for a display server whenever devices are
/// listed, and complains on standard error where there is none.
pub(super) fn instance() -> Option<wgpu::Instance> {
    let descriptor = wgpu::hal::InstanceDescriptor {
        name: "Raddle",
        flags: wgpu::InstanceFlags::empty(),
        memory_budget_thresholds: wgpu::MemoryBudgetThresholds::default(),
        backend_options: wgpu::BackendOptions::default(),
        telemetry: None,
        display: None,
    };
    let windows = [khr::wayland_surface::NAME, khr::xcb_surface::NAME, khr::xlib_surface::NAME];
    let headless = |args: CreateInstanceCallbackArgs<'_, '_, '_>| args.extensions.retain(|it| !windows.contains(it));
    // SAFETY: wgpu asks that no extension be removed, but these three are optional to it: it leaves them out itself
    // where the loader lacks them, and looks for them in this list before their only use, which is to make a surface.
    let raw = unsafe { wgpu::hal::vulkan::Instance::init_with_callback(&descriptor, Some(Box::new(headless))) }.ok()?;
    // SAFETY: the instance is new, and nothing else has it.
    Some(unsafe { wgpu::Instance::from_hal::<Vulkan>(raw) })
}

pub(super) fn describe(adapter: &wgpu::Adapter) -> Option<AdapterInfo> {
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = adapter.shared_instance();
    // SAFETY: the guard keeps the device's instance alive, and wgpu asks for Vulkan 1.3.
    unsafe { raddle_vulkan::describe(instance.entry(), instance.raw_instance(), adapter.raw_physical_device()) }
}

pub(super) fn refine(adapter: &wgpu::Adapter, info: &mut AdapterInfo) {
    // SAFETY: nothing is destroyed through it.
    let Some(raw) = (unsafe { adapter.as_hal::<Vulkan>() }) else { return };
    let features = &mut info.features;
    // Kernels count on every lane. wgpu never asks for full subgroups, and only the SPIR-V of Vulkan 1.3 implies them.
    if raw.physical_device_capabilities().properties().api_version < vk::API_VERSION_1_3 {
        (features.subgroups, features.matrices) = (None, Vec::new());
    }
    if let Some(native) = describe(adapter) {
        (features.int8_dot, features.compute_units) = (native.features.int8_dot, native.features.compute_units);
        (info.api, info.uuid) = (native.api, native.uuid);
    }
}
