//! Vulkan beneath wgpu, as Raddle's own Vulkan backend sees it.

use ash::{khr, vk};
use raddle_backend::Fault;
use raddle_gpu::AdapterInfo;
use wgpu::hal::Instance as _;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::{CreateDeviceCallbackArgs, CreateInstanceCallbackArgs};

use super::failed;

/// The adapters of a Vulkan instance that cannot make windows, under the flags of `front`. With those extensions, Mesa
/// looks for a display server whenever devices are listed, and complains on standard error where there is none.
pub(super) fn adapters(front: &wgpu::Instance) -> Vec<wgpu::Adapter> {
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
    let raw = unsafe { wgpu::hal::vulkan::Instance::init_with_callback(&descriptor, Some(Box::new(headless))) };
    // SAFETY: no surface is named, and each adapter keeps its native instance alive.
    let exposed = raw.map(|raw| unsafe { raw.enumerate_adapters(None) }).unwrap_or_default();
    // SAFETY: wgpu wants an adapter of its own native instance so that surfaces suit it, and this backend makes none.
    exposed.into_iter().map(|adapter| unsafe { front.create_adapter_from_hal::<Vulkan>(adapter) }).collect()
}

/// Opens the device with a queue that has no graphics, if it is Vulkan's and has one. wgpu would take the queue that
/// draws the desktop, on which prompts are also 16% slower (8B on an H200).
pub(super) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Option<Result<(wgpu::Device, wgpu::Queue), Fault>> {
    // SAFETY: nothing is destroyed through it.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = raw.shared_instance().raw_instance();
    // SAFETY: the guard keeps the device's instance alive.
    let families = unsafe { instance.get_physical_device_queue_family_properties(raw.raw_physical_device()) };
    // wgpu judges timestamps by the first family.
    let suits = |family: &vk::QueueFamilyProperties| {
        family.queue_flags & (vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS) == vk::QueueFlags::COMPUTE
            && family.timestamp_valid_bits == families[0].timestamp_valid_bits
    };
    let family = families.iter().position(suits)? as u32;
    let choose = |args: CreateDeviceCallbackArgs<'_, '_, '_>| args.queue_create_infos[0].queue_family_index = family;
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
    // SAFETY: the adapter has all that is asked for, and this backend only computes and copies, which the queue can.
    let opened =
        unsafe { raw.open_with_callback(*required_features, required_limits, memory_hints, Some(Box::new(choose))) };
    // SAFETY: the device is this adapter's, and has the descriptor's features.
    Some(
        opened.map_err(failed).and_then(|it| unsafe { adapter.create_device_from_hal(it, descriptor) }.map_err(failed)),
    )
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
