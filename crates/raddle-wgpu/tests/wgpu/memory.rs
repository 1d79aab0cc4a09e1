//! Mapping, copies and timestamps.

use raddle_backend::{MemoryKind, Timing, Usage};
use raddle_gpu::testing::{RoundTrip, allocate, assert_copies_live_rows, assert_counts_memory, assert_times_intervals};
use raddle_wgpu::{Options, testing};

use crate::open;

#[test]
fn only_live_rows_are_copied_on_every_memory_path() {
    [Options::default(), Options::minimal()]
        .iter()
        .filter_map(open)
        .for_each(|device| assert_copies_live_rows(&device));
}

#[test]
fn each_interval_has_a_span_within_the_run() {
    let Some(device) = open(&Options::default()) else { return };
    assert_times_intervals(&device);
}

#[test]
fn kernels_use_mapped_buffers_only_where_memory_is_unified() {
    let Some(adapter) = testing::adapter() else { return };
    for (options, in_place) in [(Options::default(), adapter.info().has_unified_memory()), (Options::minimal(), false)]
    {
        let device = open(&options).unwrap();
        let capabilities = device.info().capabilities;
        assert_eq!((capabilities.reads_uploads, capabilities.writes_readbacks), (in_place, in_place));
        assert_eq!(allocate(&device, 256, Usage::Weights).unwrap().kind() != MemoryKind::DeviceLocal, in_place);
    }
}

#[test]
fn an_upload_buffer_keeps_its_contents_between_guards() {
    let Some(device) = open(&Options::minimal()) else { return };
    let buffer = allocate(&device, 256, Usage::Upload).unwrap();
    buffer.write_bytes(0, &[1, 2]).unwrap();
    buffer.write_bytes(2, &[3]).unwrap();
    assert_eq!(*buffer.read(0..4).unwrap(), [1, 2, 3, 0]);
}

#[test]
fn threads_map_and_wait_at_the_same_time() {
    let Some(device) = open(&Options::default()) else { return };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut trip = RoundTrip::new(&device, Timing::Off).unwrap();
                (1..=20).for_each(|byte| assert_eq!(trip.run(byte, 1).unwrap()[0], byte));
            });
        }
    });
}

#[test]
fn held_memory_is_counted_and_has_little_slack() {
    let Some(device) = open(&Options::default()) else { return };
    assert_counts_memory(&device);
}
