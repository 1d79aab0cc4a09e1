//! Each hazard, planted beside its cure. The devices are late simulators, which have no threads of their own, so what
//! is a race by ordering harms nothing here.

use std::ptr::NonNull;
use std::sync::Arc;

use raddle_backend::{
    Backend, Bindings, Buffer, BufferId, BufferSpec, Command, Device, DeviceInfo, Dispatch, Executable, Fault,
    HostMemory, Memory, MemoryKind, PageOwner, Program, Region, Support, Timepoint, Timing, Usage,
};
use raddle_ir::{Builder, DType, Extents, Graph, Kernel, TokenPlaces};
use raddle_sanitizer::{Hazard, Sanitizer};
use raddle_sim::{Pace, Sim, SimOptions};

const BYTES: u64 = 64;
const DATA: [u8; BYTES as usize] = [1; _];

#[derive(Default)]
struct Rig(Arc<Sanitizer>);

impl Rig {
    fn open(&self, backend: impl Backend) -> Device {
        Device::new(Box::new(backend), Some(self.0.clone())).unwrap()
    }

    /// A device that reaches all host memory.
    fn late(&self, name: &str) -> Device {
        let mut options = SimOptions { pace: Pace::Late, ..SimOptions::unified(name) };
        options.capabilities.runs_on_host = true;
        self.open(Sim::new(options))
    }

    fn hazards(&self) -> Vec<Hazard> {
        let mut hazards: Vec<Hazard> = self.0.take_reports().iter().map(|report| report.hazard).collect();
        hazards.dedup();
        hazards
    }
}

fn allocate(device: &Device, name: &str, bytes: u64, usage: Usage) -> Buffer {
    device.allocate(BufferSpec { name: name.to_owned(), bytes, usage }).unwrap()
}

fn filled(device: &Device, name: &str) -> Buffer {
    let buffer = allocate(device, name, BYTES, Usage::Upload);
    buffer.write_bytes(0, &DATA).unwrap();
    buffer
}

fn copy(from: usize, to: usize) -> Command {
    let whole = |buffer| Region { buffer: BufferId::new(buffer), offset: 0, bytes: BYTES };
    Command::Copy { name: "data".to_owned(), ty: None, from: whole(from), to: whole(to) }
}

fn run(device: &Device, commands: &[Command], buffers: &[Buffer], waits: &[&Timepoint]) -> (Program, Timepoint) {
    let mut program = device.compile("test", &[], commands, buffers, Timing::Off).unwrap();
    // SAFETY: often not upheld, on purpose; see the note at the top.
    let timepoint = unsafe { device.submit(&mut program, Extents::ONES, waits.iter().copied()) }.unwrap();
    (program, timepoint)
}

/// Pairs of copies among four buffers, and what is wrong if nothing orders them.
fn conflicts() -> [(Command, Command, Hazard); 3] {
    [
        (copy(0, 1), copy(2, 0), Hazard::WriteAfterRead),
        (copy(0, 1), copy(1, 2), Hazard::ReadAfterWrite),
        (copy(0, 1), copy(2, 1), Hazard::WriteAfterWrite),
    ]
}

#[test]
fn dispatches_in_one_queue_need_a_barrier() {
    for (first, second, hazard) in conflicts() {
        let rig = Rig::default();
        let device = rig.late("gpu");
        let buffers = ["a", "b", "c"].map(|name| filled(&device, name));
        run(&device, &[first.clone(), Command::Barrier, second.clone()], &buffers, &[]);
        assert_eq!(rig.hazards(), []);
        run(&device, &[first, second], &buffers, &[]);
        assert_eq!(rig.hazards(), [hazard]);
    }
}

#[test]
fn queues_need_a_wait_however_lucky_the_timing() {
    for (first, second, hazard) in conflicts() {
        for is_ordered in [true, false] {
            let rig = Rig::default();
            // The first device is eager: its work is long over when the second begins.
            let mut eager = SimOptions::unified("first");
            eager.capabilities.runs_on_host = true;
            let (a, b) = (rig.open(Sim::new(eager)), rig.late("second"));
            let buffers = ["a", "b", "c"].map(|name| filled(&a, name));
            let (_first, done) = run(&a, std::slice::from_ref(&first), &buffers, &[]);
            run(&b, std::slice::from_ref(&second), &buffers, &[&done][..usize::from(is_ordered)]);
            assert_eq!(rig.hazards(), Vec::from_iter((!is_ordered).then_some(hazard)));
        }
    }
}

#[test]
fn the_host_races_only_around_its_guards() {
    let rig = Rig::default();
    let device = rig.late("gpu");
    let buffers = ["tokens", "result"].map(|name| filled(&device, name));
    let [tokens, result] = buffers.each_ref().map(|buffer| buffer.raw().unwrap());
    let start = || run(&device, &[copy(0, 1)], &buffers, &[]);
    // SAFETY: not upheld, on purpose; see the note at the top.
    let races: [(&dyn Fn(), Hazard); 3] = unsafe {
        [
            (&|| tokens.write(8, &[0; 4]).unwrap(), Hazard::WriteAfterRead),
            (&|| result.read(0, &mut [0; 4]).unwrap(), Hazard::ReadAfterWrite),
            (&|| result.write(0, &[0; 4]).unwrap(), Hazard::WriteAfterWrite),
        ]
    };
    for (race, hazard) in races {
        let (_running, done) = start();
        race();
        assert_eq!(rig.hazards(), [hazard]);
        done.wait().unwrap();
        race();
        assert_eq!(rig.hazards(), []);
    }
    let _running = start();
    buffers[0].write_bytes(0, &DATA).unwrap();
    assert_eq!(rig.hazards(), []);
}

#[test]
fn a_report_names_both_sides_the_edge_and_the_remedy() {
    let rig = Rig::default();
    let device = rig.late("gpu");
    let buffers = ["tokens", "result"].map(|name| filled(&device, name));
    let _running = run(&device, &[copy(0, 1)], &buffers, &[]);
    // SAFETY: not upheld, on purpose; see the note at the top.
    let (_, line) = (unsafe { buffers[0].raw().unwrap().write(8, &[0; 4]) }, line!());
    let report = rig.0.take_reports()[0].to_string();
    let parts = [
        "WARNING: RaddleSanitizer: write-after-read",
        "bytes 8..12 of buffer \"tokens\" on gpu",
        &format!("write by the host, with no guard, at {}:{line}:", file!()),
        "Previous: read by a copy on gpu, in submission 1 (test), queued at ",
        "Missing:  a wait by the host for submission 1 of gpu",
        "Remedy:   go through a guard",
    ];
    parts.iter().for_each(|part| assert!(report.contains(part), "{part:?} is not in\n{report}"));
}

#[test]
fn work_on_a_guarded_buffer_is_refused() {
    let rig = Rig::default();
    let device = rig.late("gpu");
    let buffers = ["from", "to"].map(|name| filled(&device, name));
    let mut program = device.compile("test", &[], &[copy(0, 1)], &buffers, Timing::Off).unwrap();
    // SAFETY: it is one command on one device.
    let mut submit =
        || unsafe { device.submit(&mut program, Extents::ONES, []) }.map(drop).map_err(|error| error.fault);
    let guard = buffers[0].write(0..4).unwrap();
    assert_eq!(submit(), Err(Fault::Guarded("from".to_owned())));
    drop(guard);
    let guards = buffers.each_ref().map(|buffer| buffer.read(0..4).unwrap());
    assert_eq!(submit(), Err(Fault::Guarded("to".to_owned())));
    let [_reading_the_source, target] = guards;
    drop(target);
    assert_eq!(submit(), Ok(()));
    assert_eq!(rig.hazards(), []);
}

#[test]
fn two_handles_on_the_same_bytes_collide() {
    let (rig, mut memory) = (Rig::default(), [7u32; 32]);
    let (device, start) = (rig.late("gpu"), NonNull::from(&mut memory).cast::<u8>());
    // SAFETY: the array outlives both, which overlap on purpose in their second and first halves.
    let [a, b] =
        [0, 32].map(|at| unsafe { device.import("view", NonNull::slice_from_raw_parts(start.add(at), 64)) }.unwrap());
    let _running = run(&device, &[copy(0, 1)], &[a, filled(&device, "result")], &[]);
    b.write_bytes(32, &[0; 32]).unwrap();
    assert_eq!(rig.hazards(), []);
    b.write_bytes(0, &[0; 4]).unwrap();
    let reports = rig.0.take_reports();
    assert_eq!(reports[0].hazard, Hazard::WriteAfterRead);
    assert!(reports[0].to_string().contains("through the alias buffer \"view\""));
}

#[test]
fn a_write_behind_the_guard_is_noticed() {
    for is_early in [true, false] {
        let (rig, mut memory) = (Rig::default(), [7u32; 16]);
        let (device, start) = (rig.late("gpu"), NonNull::from(&mut memory).cast::<u8>());
        // SAFETY: the array outlives the buffer.
        let imported = unsafe { device.import("mine", NonNull::slice_from_raw_parts(start, 64)) }.unwrap();
        let (_running, done) = run(&device, &[copy(0, 1)], &[imported, filled(&device, "result")], &[]);
        if !is_early {
            done.wait().unwrap();
        }
        // SAFETY: the byte is within the array; see the note at the top.
        unsafe { start.add(63).write(9) };
        done.wait().unwrap();
        assert_eq!(rig.hazards(), Vec::from_iter(is_early.then_some(Hazard::WriteBehindGuard)));
    }
}

#[test]
fn freed_memory_must_be_idle_and_stay_unused() {
    let rig = Rig::default();
    let device = rig.late("gpu");
    let buffers = || ["from", "to"].map(|name| filled(&device, name));
    drop(run(&device, &[copy(0, 1)], &buffers(), &[]));
    assert_eq!(rig.hazards(), []);

    let (program, _) = run(&device, &[copy(0, 1)], &buffers(), &[]);
    // SAFETY: not upheld, on purpose. The simulator cancels what it has not run.
    unsafe { program.drop_without_waiting() };
    assert_eq!(rig.hazards(), [Hazard::FreeInUse]);

    let dangling = filled(&device, "gone").raw().unwrap();
    // SAFETY: a raw handle refuses to touch a buffer that is gone.
    assert!(unsafe { dangling.write(0, &DATA) }.is_err());
    let reports = rig.0.take_reports();
    assert!(reports[0].hazard == Hazard::UseAfterFree && reports[0].buffer.contains("gone"));
}

#[test]
fn only_what_was_written_may_be_read() {
    let rig = Rig::default();
    let device = rig.late("gpu");
    let buffers = [Usage::Upload, Usage::State, Usage::Readback].map(|usage| allocate(&device, "it", BYTES, usage));
    run(&device, &[copy(1, 2)], &buffers, &[]);
    buffers[0].write_bytes(0, &DATA[..60]).unwrap();
    assert_eq!(rig.hazards(), []);
    run(&device, &[copy(0, 2)], &buffers, &[]);
    let reports = rig.0.take_reports();
    assert_eq!((reports[0].hazard, &reports[0].range), (Hazard::NeverWritten, &(60..64)));
}

#[test]
fn non_coherent_memory_needs_flushing_and_invalidating() {
    let (rig, mut options) = (Rig::default(), SimOptions::unified("gpu"));
    options.capabilities.coherent = false;
    let device = rig.open(Sim::new(options));
    let buffers = [filled(&device, "from"), allocate(&device, "to", BYTES, Usage::Readback)];
    let [from, to] = buffers.each_ref().map(|buffer| buffer.raw().unwrap());
    run(&device, &[copy(0, 1)], &buffers, &[]);
    assert_eq!((&*buffers[1].read(0..BYTES).unwrap(), rig.hazards()), (&DATA[..], vec![]));

    // SAFETY: the device is idle.
    unsafe { from.write(0, &[2; 4]) }.unwrap();
    run(&device, &[copy(0, 1)], &buffers, &[]);
    assert_eq!(rig.hazards(), [Hazard::MissingFlush]);
    // SAFETY: the device is idle.
    unsafe { to.read(0, &mut [0; 4]) }.unwrap();
    assert_eq!(rig.hazards(), [Hazard::MissingInvalidate]);
}

/// A backend that hands out the same bytes every time, calls them non-coherent, and never flushes.
struct Careless(Sim, Arc<HostMemory>);

struct SameBytes(Arc<HostMemory>);

// SAFETY: not upheld, on purpose; nothing holds two references at once.
unsafe impl Memory for SameBytes {
    fn kind(&self) -> MemoryKind {
        MemoryKind::HostNonCoherent
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.0.host_ptr()
    }
}

// SAFETY: it runs nothing.
unsafe impl Backend for Careless {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn support(&self, _: &Kernel) -> Option<Support> {
        None
    }

    fn allocate(&self, _: u64, _: Usage) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(SameBytes(self.1.clone())))
    }

    fn compile(&self, _: &[Command], _: Bindings<'_>, _: Timing) -> Result<Box<dyn Executable>, Fault> {
        Err(Fault::OutOfMemory)
    }
}

#[test]
fn a_careless_backend_is_caught() {
    let rig = Rig::default();
    let device = rig.open(Careless(Sim::new(SimOptions::unified("gpu")), Arc::new(HostMemory::zeroed(256).unwrap())));
    let _first = filled(&device, "first");
    assert_eq!(rig.hazards(), [Hazard::MissingInvalidate, Hazard::MissingFlush]);
    let _second = allocate(&device, "second", BYTES, Usage::Work);
    assert_eq!(rig.hazards(), [Hazard::Alias]);
}

/// A graph that writes two tokens into a pool of four pages, through a table of two sequences of two pages.
fn kv_write() -> Graph {
    let g = Builder::new();
    let pool = g.kv_pool("pool", 4, 1, 2);
    let [keys, values] = ["keys", "values"].map(|name| g.input(name, DType::F32, 2, 2).1);
    let [pages, sequences, positions] =
        [("pages", 2), ("sequences", 1), ("positions", 1)].map(|(name, cols)| g.input(name, DType::U32, 2, cols).1);
    pool.write(keys, values, TokenPlaces { pages, sequences, positions });
    g.finish().unwrap()
}

#[test]
fn a_sequence_writes_only_its_own_pages() {
    use PageOwner::{Other, Own, Shared};
    // Both sequences write their second page.
    let cases = [
        ([0, 1, 2, 3], Some([Own; 4]), None),
        ([0, 1, 0, 3], Some([Shared, Own, Shared, Own]), None),
        ([0, 1, 0, 3], None, None),
        ([0, 1, 2, 3], Some([Own, Own, Own, Other]), Some(Hazard::ForeignPage)),
        ([0, 1, 2, 3], Some([Own, Shared, Own, Own]), Some(Hazard::SharedPage)),
        ([0, u32::MAX, 2, 3], Some([Own, Other, Own, Other]), Some(Hazard::ForeignPage)),
        ([0, 1, 1, 3], None, Some(Hazard::SharedPage)),
    ];
    let graph = kv_write();
    let (_, node) = graph.nodes().next().unwrap();
    let kernel = graph.kernel(node, Extents::ONES, |_| None);
    for (table, owners, hazard) in cases {
        let rig = Rig::default();
        let device = rig.late("gpu");
        let mut buffers = vec![allocate(&device, "pool", kernel.operands[0].bytes(&Extents::ONES), Usage::State)];
        for words in [&[0u32; 4][..], &[0; 4], &table, &[0, 1], &[64, 70]] {
            buffers.push(allocate(&device, "input", size_of_val(words) as u64, Usage::Upload));
            buffers[buffers.len() - 1].write_bytes(0, bytemuck::cast_slice(words)).unwrap();
        }
        owners.inspect(|owners| buffers[3].declare_page_owners(|| owners.to_vec()));
        let regions =
            (0..6).map(|at| Region { buffer: BufferId::new(at), offset: 0, bytes: buffers[at].spec().bytes }).collect();
        let tensors = graph.operands(node).map(|tensor| graph[tensor].name.clone()).collect();
        let dispatch = Dispatch { name: node.name.clone(), kernel: kernel.clone(), regions, tensors, scratch: None };
        run(&device, &[Command::Dispatch(dispatch)], &buffers, &[]);
        assert_eq!(rig.hazards(), Vec::from_iter(hazard), "{table:?}, {owners:?}");
    }
}
