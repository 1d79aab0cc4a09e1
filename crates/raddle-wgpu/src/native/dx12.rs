//! DirectX 12 beneath wgpu.

use raddle_gpu::{Heap, HeapKind};
use wgpu::hal::api::Dx12;
use windows::Win32::Graphics::Dxgi::{DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL};

/// A heap's size is taken to be what Windows grants this process of it.
pub(super) fn heaps(adapter: &wgpu::Adapter) -> Option<Vec<Heap>> {
    // SAFETY: nothing is destroyed through it.
    let adapter = unsafe { adapter.as_hal::<Dx12>() }?;
    let describe = |(kind, group)| {
        let info = adapter.raw_adapter().query_video_memory_info(group).ok()?;
        Some(Heap { kind, bytes: info.Budget, budget: Some(info.Budget.saturating_sub(info.CurrentUsage)) })
    };
    let groups =
        [(HeapKind::Device, DXGI_MEMORY_SEGMENT_GROUP_LOCAL), (HeapKind::Host, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL)];
    groups.into_iter().map(describe).collect()
}
