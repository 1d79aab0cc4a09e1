//! Metal beneath wgpu.

use objc2_metal::{MTLDevice, MTLGPUFamily};
use raddle_gpu::{Features, Heap, HeapKind, Subgroups};
use wgpu::hal::api::Metal;

/// The width of a SIMD group on Apple's own GPUs. Each pipeline is checked against it.
const APPLE_LANES: u32 = 32;

pub(super) fn heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<Metal>() }?;
    let (bytes, used) =
        (adapter.raw_device().recommendedMaxWorkingSetSize(), adapter.raw_device().currentAllocatedSize());
    Some(vec![Heap { kind: HeapKind::Device, bytes, budget: Some(bytes.saturating_sub(used as u64)) }])
}

/// wgpu gives every Metal device the same range of subgroup sizes, and kernels need to know the one.
pub(super) fn refine(adapter: &wgpu::Adapter, features: &mut Features) {
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<Metal>() };
    if adapter.is_some_and(|adapter| adapter.raw_device().supportsFamily(MTLGPUFamily::Apple7)) {
        features.subgroups =
            features.subgroups.and(Some(Subgroups { min: APPLE_LANES, max: APPLE_LANES, selectable: false }));
    }
}
