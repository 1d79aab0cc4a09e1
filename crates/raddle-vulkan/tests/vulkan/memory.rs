//! Allocation, copies and timestamps.

use raddle_backend::{Backend, Fault, MemoryKind, Timing, Usage};
use raddle_gpu::testing::{
    allocate, assert_copies_live_rows, assert_counts_memory, assert_refuses_copy_onto_itself, assert_times_intervals,
    copy,
};
use raddle_ir::Extents;
use raddle_vulkan::{Limits, MemoryPath, Options, testing};

use crate::open;

#[test]
fn only_live_rows_are_copied_on_every_memory_path() {
    let Some(adapter) = testing::adapter() else { return };
    for memory in [MemoryPath::Native, MemoryPath::Staged, MemoryPath::NonCoherent] {
        assert_copies_live_rows(&open(&adapter, &Options { memory, ..Options::default() }).unwrap());
    }
}

#[test]
fn options_decide_what_the_host_can_map() {
    let Some(adapter) = testing::adapter() else { return };
    let kinds = |memory| {
        let vulkan = adapter.open_with(&Options { memory, ..Options::default() }).unwrap();
        let kinds =
            [Usage::Weights, Usage::Work, Usage::Upload].map(|usage| vulkan.allocate(256, usage).unwrap().kind());
        (kinds, vulkan.info().capabilities)
    };
    let (staged, capabilities) = kinds(MemoryPath::Staged);
    assert_eq!(staged, [MemoryKind::DeviceLocal, MemoryKind::DeviceLocal, MemoryKind::HostCoherent]);
    assert!(!capabilities.writes_readbacks);
    let (distrusted, capabilities) = kinds(MemoryPath::NonCoherent);
    assert_eq!((distrusted[2], capabilities.coherent), (MemoryKind::HostNonCoherent, false));
    let ([weights, ..], _) = kinds(MemoryPath::Native);
    assert_eq!(weights != MemoryKind::DeviceLocal, adapter.info().has_unified_memory());
}

#[test]
fn live_allocations_have_disjoint_addresses() {
    let Some(adapter) = testing::adapter() else { return };
    let vulkan = adapter.open().unwrap();
    let mut live = Vec::new();
    for step in 0..200u64 {
        let bytes = if step % 50 == 0 { 9 << 20 } else { 256 * (1 + step * step % 4001) };
        let usage = [Usage::Weights, Usage::Work, Usage::Upload, Usage::Readback][step as usize % 4];
        live.push((vulkan.allocate(bytes, usage).unwrap(), bytes));
        if step % 3 == 0 {
            live.swap_remove(step as usize * 7 % live.len());
        }
    }
    live.sort_by_key(|(memory, _)| memory.address());
    for [(first, bytes), (second, _)] in live.array_windows() {
        let (first, second) = (first.address(), second.address());
        assert!(first.space != second.space || first.offset + bytes <= second.offset, "{first:?} and {second:?}");
    }
}

#[test]
fn limits_are_lowered_aligned_and_enforced() {
    let Some(adapter) = testing::adapter() else { return };
    let limits = Some(Limits { binding: 1000, allocation: 5000 });
    let vulkan = adapter.open_with(&Options { limits, ..Options::default() }).unwrap();
    let capabilities = vulkan.info().capabilities;
    assert_eq!((capabilities.binding_limit, capabilities.allocation_limit), (768, 4864));
    assert_eq!(vulkan.allocate(5120, Usage::Work).err(), Some(Fault::OutOfMemory));
}

#[test]
fn each_interval_has_a_span_within_the_run() {
    let Some(adapter) = testing::adapter() else { return };
    assert_times_intervals(&open(&adapter, &Options::default()).unwrap());
}

#[test]
fn a_copy_onto_itself_is_refused() {
    let Some(adapter) = testing::adapter() else { return };
    assert_refuses_copy_onto_itself(&open(&adapter, &Options::default()).unwrap());
}

#[test]
fn held_memory_is_counted_and_has_little_slack() {
    let Some(adapter) = testing::adapter() else { return };
    let device = open(&adapter, &Options::default()).unwrap();
    assert_counts_memory(&device);
    assert_eq!(device.heap(Usage::Weights).unwrap().allocated, 0);
}

#[test]
fn what_the_transfer_queue_copies_the_first_queue_reads() {
    let Some(adapter) = testing::adapter().map(testing::with_transfer_queue) else { return };
    let device = open(&adapter, &Options::default()).unwrap();
    let transfer = device.transfer_queue().unwrap().unwrap();
    let buffers = [Usage::Readback, Usage::Work, Usage::Readback].map(|usage| allocate(&device, 4096, usage).unwrap());
    let mut stream = transfer.compile("stream", &[], &[copy(0, 1, 4096, None)], &buffers, Timing::On).unwrap();
    let mut fetch = device.compile("fetch", &[], &[copy(1, 2, 4096, None)], &buffers, Timing::Off).unwrap();
    for byte in 1..4 {
        buffers[0].write_bytes(0, &[byte; 4096]).unwrap();
        // SAFETY: each copy waits for the other's last run.
        unsafe {
            let streamed = transfer.submit(&mut stream, Extents::ONES, fetch.last_run()).unwrap();
            device.submit(&mut fetch, Extents::ONES, [&streamed]).unwrap();
        }
        assert_eq!(*buffers[2].read(0..4096).unwrap(), [byte; 4096]);
    }
    assert_copies_live_rows(&transfer);
}
