//! Allocation, copies and timestamps.

use std::time::Instant;

use raddle_backend::{Backend, Fault, MemoryKind, Timing, Usage};
use raddle_vulkan::{Limits, MemoryPath, Options, testing};

use crate::relay::{ROW_BYTES, ROWS, Relay, allocate, open};

#[test]
fn only_live_rows_are_copied_on_every_memory_path() {
    let Some(adapter) = testing::adapter() else { return };
    for memory in [MemoryPath::Native, MemoryPath::Staged, MemoryPath::NonCoherent] {
        let device = open(&adapter, &Options { memory, ..Options::default() }).unwrap();
        let mut relay = Relay::new(&device, Timing::Off).unwrap();
        let mut expected = vec![0; ROWS as usize * ROW_BYTES];
        for (byte, rows) in [(1, 3), (2, ROWS), (3, 1), (4, 1), (5, 100)] {
            expected[..rows as usize * ROW_BYTES].fill(byte);
            assert!(relay.run(byte, rows).unwrap() == expected, "{rows} rows by {memory:?}");
        }
    }
}

#[test]
fn state_starts_as_zeros_in_memory_that_was_used_before() {
    let Some(adapter) = testing::adapter() else { return };
    let device = open(&adapter, &Options::default()).unwrap();
    let _keeps_the_block = allocate(&device, 256, Usage::State).unwrap();
    Relay::new(&device, Timing::Off).unwrap().run(0xff, ROWS).unwrap();
    let rows = Relay::new(&device, Timing::Off).unwrap().run(1, 1).unwrap();
    assert!(rows[ROW_BYTES..].iter().all(|&byte| byte == 0));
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
    let mut relay = Relay::new(&open(&adapter, &Options::default()).unwrap(), Timing::On).unwrap();
    for _ in 0..2 {
        let before = Instant::now();
        relay.run(1, ROWS).unwrap();
        let (after, spans) = (Instant::now(), relay.program.spans().unwrap());
        assert_eq!(spans.iter().map(|span| span.commands.clone()).collect::<Vec<_>>(), [0..1, 2..3]);
        let (first, second) = (&spans[0].time, &spans[1].time);
        assert!(first.start < first.end && first.end <= second.start && second.start < second.end, "{spans:?}");
        // Reading the two clocks may be interrupted, so this only shows that they have the same origin.
        let allowance = std::time::Duration::from_secs(5);
        assert!(before < first.start + allowance && second.end < after + allowance, "{spans:?}");
    }
}
