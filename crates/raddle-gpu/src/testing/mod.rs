//! What the tests of both backends need: a way to skip without a driver, small programs, and a trigger for faults.

mod chain;
mod countdown;

use std::io::Write;
use std::sync::Once;
use std::time::{Duration, Instant};

use raddle_backend::{Buffer, BufferId, BufferSpec, Command, Device, Error, Program, Region, Timing, Usage};
use raddle_ir::{DType, ExtentId, Extents, TensorType};

pub use self::chain::Chain;
pub use self::countdown::Countdown;
use crate::diagnosis::Unavailable;

/// What was `found`, or else `None` after saying, once in a process, that the tests of `api` are skipped.
///
/// # Panics
/// If nothing was found and the variable `CI` is set, or if there is a driver and it failed.
pub fn found_or_skip<T>(api: &str, found: Result<T, Unavailable>) -> Option<T> {
    static NOTICE: Once = Once::new();
    let why = match found {
        Ok(found) => return Some(found),
        Err(Unavailable::Failed(fault)) => panic!("{api} failed: {fault}"),
        Err(why) => why,
    };
    let advice = "They need no GPU: Debian's mesa-vulkan-drivers has a driver that runs on the processor.";
    assert!(std::env::var_os("CI").is_none(), "the tests on {api} may not be skipped in CI, but {why}. {advice}");
    // The test harness captures `eprintln!`, but not the stream itself.
    NOTICE.call_once(|| drop(writeln!(std::io::stderr(), "SKIPPED: the tests on {api}, because {why}. {advice}")));
    None
}

/// Allocates a buffer that is named after its usage.
pub fn allocate(device: &Device, bytes: u64, usage: Usage) -> Result<Buffer, Error> {
    device.allocate(BufferSpec { name: format!("{usage:?}"), bytes, usage })
}

/// A copy between the starts of two buffers.
pub fn copy(from: usize, to: usize, bytes: u64, ty: Option<TensorType>) -> Command {
    let region = |buffer| Region { buffer: BufferId::new(buffer), offset: 0, bytes };
    Command::Copy { name: "rows".to_owned(), ty, from: region(from), to: region(to) }
}

/// A program of two copies: the live rows of an upload buffer go into a state, all of which is then read back.
pub struct RoundTrip {
    /// The program.
    pub program: Program,
    buffers: [Buffer; 3],
    device: Device,
}

impl RoundTrip {
    /// The most rows in a run.
    pub const ROWS: u32 = 256;
    /// The size of a row.
    pub const ROW_BYTES: usize = 4096;
    const BYTES: u64 = Self::ROWS as u64 * Self::ROW_BYTES as u64;
    const ROW_COUNT: ExtentId = ExtentId::new(0);

    /// Allocates and compiles it.
    pub fn new(device: &Device, timing: Timing) -> Result<Self, Error> {
        let allocate = |usage| allocate(device, Self::BYTES, usage);
        let buffers = [allocate(Usage::Upload)?, allocate(Usage::State)?, allocate(Usage::Readback)?];
        let ty = TensorType::new(DType::F32, Self::ROW_COUNT, Self::ROW_BYTES as u32 / 4);
        let commands = [copy(0, 1, Self::BYTES, Some(ty)), Command::Barrier, copy(1, 2, Self::BYTES, None)];
        let program = device.compile("round trip", &[], &commands, &buffers, timing)?;
        Ok(Self { program, buffers, device: device.clone() })
    }

    /// Sends `rows` rows full of `byte`, and gives every row that the state holds afterwards.
    pub fn run(&mut self, byte: u8, rows: u32) -> Result<Vec<u8>, Error> {
        self.buffers[0].write_bytes(0, &vec![byte; Self::BYTES as usize])?;
        // SAFETY: a barrier orders the two copies, and no other device is involved.
        unsafe { self.device.submit(&mut self.program, Extents::ONES.with(Self::ROW_COUNT, rows), []) }?;
        Ok(self.buffers[2].read(0..Self::BYTES)?.to_vec())
    }
}

/// Asserts that `device` copies only the live rows, and that its state starts as zeros even in memory used before.
pub fn assert_copies_live_rows(device: &Device) {
    let _keeps_the_block = allocate(device, 256, Usage::State).unwrap();
    RoundTrip::new(device, Timing::Off).unwrap().run(0xff, RoundTrip::ROWS).unwrap();
    let mut trip = RoundTrip::new(device, Timing::Off).unwrap();
    let mut expected = vec![0; RoundTrip::BYTES as usize];
    for (byte, rows) in [(1, 3), (2, RoundTrip::ROWS), (3, 1), (4, 1), (5, 100)] {
        expected[..rows as usize * RoundTrip::ROW_BYTES].fill(byte);
        assert!(trip.run(byte, rows).unwrap() == expected, "wrong contents after {rows} rows of {byte}");
    }
}

/// Asserts that `device` gives a span for each interval, in order and on the host's time scale.
pub fn assert_times_intervals(device: &Device) {
    let mut trip = RoundTrip::new(device, Timing::On).unwrap();
    for _ in 0..2 {
        let before = Instant::now();
        trip.run(1, RoundTrip::ROWS).unwrap();
        let (after, spans) = (Instant::now(), trip.program.spans().unwrap());
        assert_eq!(spans.iter().map(|span| span.commands.clone()).collect::<Vec<_>>(), [0..1, 2..3]);
        let (first, second) = (&spans[0].time, &spans[1].time);
        assert!(first.start < first.end && first.end <= second.start && second.start < second.end, "{spans:?}");
        // Reading the two clocks may be interrupted, so this shows only that they have the same origin.
        let allowance = Duration::from_secs(5);
        assert!(before < first.start + allowance && second.end < after + allowance, "{spans:?}");
    }
}

/// Asserts that `device` refuses to compile a copy between two ids of one buffer, and works afterwards.
pub fn assert_refuses_copy_onto_itself(device: &Device) {
    let buffer = allocate(device, 256, Usage::Work).unwrap();
    let outcome = device.compile("in place", &[], &[copy(0, 1, 256, None)], &[buffer.clone(), buffer], Timing::Off);
    let error = outcome.err().expect("the copy was accepted");
    assert!(error.to_string().contains("must lie in different buffers"), "{error}");
    assert_eq!(RoundTrip::new(device, Timing::Off).unwrap().run(7, 1).unwrap()[0], 7);
}

/// Asserts that `device` counts what it holds of a pool, now and at the peak, with little slack.
pub fn assert_counts_memory(device: &Device) {
    const MIB: u64 = 1 << 20;
    let heap = || device.heap(Usage::Weights).expect("a GPU has a heap");
    // The matrices and norms of the layers of a small model.
    let sizes = [9 * MIB / 4, 9 * MIB / 16, 105 * MIB / 128, 9 * MIB / 4, 9 * MIB, 7 * MIB, 8192].repeat(16);
    let (before, asked) = (heap().allocated, sizes.iter().sum::<u64>());
    let buffers: Vec<_> = sizes.into_iter().map(|bytes| allocate(device, bytes, Usage::Weights).unwrap()).collect();
    let held = heap().allocated - before;
    assert!((asked..asked + 48 * MIB).contains(&held), "{held} bytes are held for {asked}");
    drop(buffers);
    let after = heap();
    assert!(after.peak >= asked && after.size >= Some(asked) && after.available <= after.size, "{after:?}");
}
