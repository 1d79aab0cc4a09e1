//! The shipped timeline, queue, guard and ring under loom, which tries their threads in every order.
//!
//! loom cannot see plain memory, so each buffer here has a cell that stands for its bytes. Kernels touch it, and so
//! does the host, through the flush and the invalidation that its guards make.
#![cfg(loom)]

use std::ptr::NonNull;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use raddle_backend::{
    Backend, Bindings, Buffer, BufferId, BufferSpec, Capabilities, Command, Device, DeviceInfo, DeviceKind, Error,
    Executable, Execution, Fault, HostMemory, Memory, MemoryKind, Program, Region, Support, Timepoint, Timing, Usage,
};
use raddle_ir::{Builder, DType, Extents, Kernel};
use raddle_sched::{DeviceId, Machine, Planner, Preferences, Session, SessionOptions};

/// One word of memory.
struct Word {
    bytes: HostMemory,
    shadow: UnsafeCell<()>,
}

// SAFETY: that the cell is never raced for is what the tests check.
unsafe impl Sync for Word {}

impl Word {
    fn read(&self) -> u32 {
        // SAFETY: the memory is alive and aligned, and loom runs one thread at a time.
        self.shadow.with(|_| unsafe { self.bytes.host_ptr().unwrap().cast().read() })
    }

    fn write(&self, value: u32) {
        // SAFETY: as in `read`.
        self.shadow.with_mut(|_| unsafe { self.bytes.host_ptr().unwrap().cast().write(value) });
    }
}

struct Handle(Arc<Word>);

// SAFETY: it owns its page of host memory.
unsafe impl Memory for Handle {
    fn kind(&self) -> MemoryKind {
        MemoryKind::HostNonCoherent
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.0.bytes.host_ptr()
    }

    fn flush(&self) -> Result<u64, Fault> {
        self.0.write(self.0.read());
        Ok(u64::MAX)
    }

    fn invalidate(&self) -> Result<u64, Fault> {
        self.0.read();
        Ok(u64::MAX)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.write(0);
    }
}

/// Every command, whatever its op, moves a word from its first operand to its last. A program of none fails.
struct Mover {
    info: DeviceInfo,
    last_value: Arc<Mutex<u64>>,
}

struct Moves(Vec<[Arc<Word>; 2]>, Arc<Mutex<u64>>);

fn mover(execution: Execution) -> Box<dyn Backend> {
    let capabilities = Capabilities { execution, ..Capabilities::HOST };
    let info = DeviceInfo {
        name: "mover".to_owned(),
        description: String::new(),
        kind: DeviceKind::Cpu,
        memory_bytes: None,
        capabilities,
    };
    Box::new(Mover { info, last_value: Arc::default() })
}

// SAFETY: it finishes inside `submit`, in order, and touches only its commands' memory.
unsafe impl Backend for Mover {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, _: &Kernel) -> Option<Support> {
        Some(Support::default())
    }

    fn allocate(&self, bytes: u64, _: Usage) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(Handle(Arc::new(Word { bytes: HostMemory::zeroed(bytes)?, shadow: UnsafeCell::new(()) }))))
    }

    fn compile(&self, commands: &[Command], memory: Bindings<'_>, _: Timing) -> Result<Box<dyn Executable>, Fault> {
        let word = |(region, _): (Region, _)| Some(memory.get::<Handle>(region.buffer).ok()?.0.clone());
        let ends = |command: &Command| Some([word(command.accesses().next()?)?, word(command.accesses().last()?)?]);
        Ok(Box::new(Moves(commands.iter().filter_map(ends).collect(), self.last_value.clone())))
    }
}

impl Executable for Moves {
    unsafe fn submit(&mut self, _: &Extents, value: u64) -> Result<(), Fault> {
        let last_value = std::mem::replace(&mut *self.1.lock().unwrap(), value);
        assert_eq!(last_value + 1, value, "submissions are out of order");
        self.0.iter().for_each(|[from, to]| to.write(from.read()));
        if self.0.is_empty() { Err(Fault::Lost("as planned".to_owned())) } else { Ok(()) }
    }
}

fn explore(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.max_branches = 10_000;
    // Planning needs more stack than loom gives its first thread.
    model.check(move || loom::thread::Builder::new().stack_size(1 << 16).spawn(scenario).unwrap().join().unwrap());
}

fn device(execution: Execution) -> Device {
    Device::new(mover(execution), None).unwrap()
}

fn words<const N: usize>(device: &Device, values: [u32; N]) -> [Buffer; N] {
    values.map(|value| {
        let buffer = device.allocate(BufferSpec { name: String::new(), bytes: 4, usage: Usage::Upload }).unwrap();
        buffer.write_bytes(0, &value.to_le_bytes()).map(|()| buffer).unwrap()
    })
}

fn value(buffer: &Buffer) -> u32 {
    bytemuck::pod_read_unaligned(&buffer.read(0..4).unwrap())
}

fn copy(device: &Device, from: &Buffer, to: &Buffer) -> Program {
    let region = |index| Region { buffer: BufferId::new(index), offset: 0, bytes: 4 };
    let command = Command::Copy { name: String::new(), ty: None, from: region(0), to: region(1) };
    device.compile("copy", &[], &[command], &[from.clone(), to.clone()], Timing::Off).unwrap()
}

fn submit(device: &Device, program: &mut Program, wait: Option<&Timepoint>) -> Result<Timepoint, Error> {
    // SAFETY: each test passes the wait that its programs need.
    unsafe { device.submit(program, Extents::ONES, wait) }
}

/// Submits copies that each wait for the one before. Dropping their programs waits for them.
fn copy_in_turn<'a, const N: usize>(turns: [(&'a Device, &Buffer, &Buffer); N]) -> [(&'a Device, Program); N] {
    let mut turns = turns.map(|(device, from, to)| (device, copy(device, from, to)));
    turns.iter_mut().fold(None, |last, (device, program)| Some(submit(device, program, last.as_ref()).unwrap()));
    turns
}

#[test]
fn timeline_orders_one_queue_after_another() {
    explore(2, || {
        let (first, second) = (device(Execution::Blocking), device(Execution::Queued));
        let [a, b, c] = words(&first, [7, 0, 0]);
        let (mut there, mut on) = (copy(&first, &a, &b), copy(&second, &b, &c));
        let arrived = submit(&first, &mut there, None).unwrap();
        submit(&second, &mut on, Some(&arrived)).unwrap().wait().unwrap();
        assert_eq!(value(&c), 7);
    });
}

fn fail_ahead_of(execution: Execution) {
    let (first, second) = (device(Execution::Blocking), device(execution));
    let [a, b] = words(&second, [7, 0]);
    let (mut failing, mut dependent) = (first.compile("", &[], &[], &[], Timing::Off).unwrap(), copy(&second, &a, &b));
    let never = submit(&first, &mut failing, None).unwrap();
    let error = submit(&second, &mut dependent, Some(&never)).unwrap().wait().unwrap_err();
    assert_eq!(error.fault, Fault::Lost("as planned".to_owned()));
}

#[test]
fn timeline_failure_wakes_every_waiter() {
    explore(2, || fail_ahead_of(Execution::Blocking));
    explore(2, || fail_ahead_of(Execution::Queued));
}

/// The GPU's job is handed over by the processor's thread, which then waits for it while the host waits for more.
#[test]
fn queues_take_turns() {
    explore(2, || {
        let (cpu, gpu) = (device(Execution::Blocking), device(Execution::Queued));
        let [a, b, c, d, e] = words(&cpu, [7, 0, 0, 0, 0]);
        let _running = copy_in_turn([(&cpu, &a, &b), (&gpu, &b, &c), (&cpu, &c, &d), (&gpu, &d, &e)]);
        assert_eq!(value(&e), 7);
    });
}

/// The second device's feeder sleeps for the first's first job, and the host for its second, which waits for that feeder.
#[test]
fn timeline_wakes_the_earlier_of_two_waiters() {
    explore(2, || {
        let (first, second) = (device(Execution::Blocking), device(Execution::Blocking));
        let [a, b, c, d] = words(&first, [7, 0, 0, 0]);
        let _running = copy_in_turn([(&first, &a, &b), (&second, &b, &c), (&first, &c, &d)]);
        assert_eq!(value(&d), 7);
    });
}

#[test]
fn shutdown_waits_for_a_job_that_was_left_to_another_thread() {
    explore(2, || {
        let (cpu, gpu) = (device(Execution::Blocking), device(Execution::Queued));
        let [a, b, c] = words(&cpu, [7, 0, 0]);
        let (mut there, mut on) = (copy(&cpu, &a, &b), copy(&gpu, &b, &c));
        let arrived = submit(&cpu, &mut there, None).unwrap();
        submit(&gpu, &mut on, Some(&arrived)).unwrap();
        drop(gpu);
        assert_eq!(value(&c), 7);
    });
}

#[test]
fn queue_lets_no_submission_overtake_a_waiting_one() {
    explore(2, || {
        let (other, queue) = (device(Execution::Queued), device(Execution::Queued));
        let [a, b, c, d] = words(&queue, [7, 0, 0, 0]);
        let mut programs = [copy(&other, &a, &b), copy(&queue, &b, &c), copy(&queue, &c, &d)];
        let arrived = submit(&other, &mut programs[0], None).unwrap();
        submit(&queue, &mut programs[1], Some(&arrived)).unwrap();
        submit(&queue, &mut programs[2], None).unwrap();
        assert_eq!(value(&d), 7);
    });
}

#[test]
fn guard_waits_for_the_work_that_it_conflicts_with() {
    explore(3, || {
        let device = device(Execution::Blocking);
        let [input, output] = words(&device, [1, 0]);
        let mut program = copy(&device, &input, &output);
        submit(&device, &mut program, None).unwrap();
        input.write_bytes(0, &2u32.to_le_bytes()).unwrap();
        assert_eq!(value(&output), 1);
        submit(&device, &mut program, None).unwrap();
        assert_eq!(value(&output), 2);
    });
}

#[test]
fn guard_and_submission_on_two_threads_exclude_each_other() {
    explore(3, || {
        let device = device(Execution::Blocking);
        let [input, output] = words(&device, [1, 0]);
        let mut program = copy(&device, &input, &output);
        let writer = loom::thread::spawn(move || input.write_bytes(0, &2u32.to_le_bytes()).is_ok());
        let was_submitted = submit(&device, &mut program, None).is_ok();
        assert!(writer.join().unwrap() || was_submitted, "both were refused");
    });
}

#[test]
fn shutdown_frees_nothing_in_use_and_loses_no_work() {
    explore(3, || {
        let device = device(Execution::Blocking);
        let [input, output] = words(&device, [1, 0]);
        let mut program = copy(&device, &input, &output);
        submit(&device, &mut program, None).unwrap();
        drop((device, input));
        assert_eq!(value(&output), 1);
    });
}

#[test]
fn shutdown_of_a_program_waits_for_its_run() {
    explore(3, || {
        let device = device(Execution::Blocking);
        let [input, output] = words(&device, [1, 0]);
        let mut program = copy(&device, &input, &output);
        submit(&device, &mut program, None).unwrap();
        drop(program);
        let mut bytes = [0; 4];
        // SAFETY: dropping the program has waited for its run.
        unsafe { output.raw().unwrap().read(0, &mut bytes) }.unwrap();
        assert_eq!(u32::from_le_bytes(bytes), 1);
    });
}

/// One run more than there are slots, of a word through a node on each device. Only the last ones can be read.
fn ring(devices: usize, slots: usize) {
    let g = Builder::new();
    let (input, mut x) = g.input("x", DType::F32, 1, 1);
    for _ in 0..devices {
        g.stage("stage");
        x = x.relu();
    }
    let output = g.output(x);
    let machine = Machine::with_observer((0..devices).map(|_| mover(Execution::Blocking)).collect(), None).unwrap();
    let preferences = Preferences((0..devices).map(DeviceId::new).collect());
    let planner = Planner::new(&g.finish().unwrap(), &machine, &preferences, Extents::ONES).unwrap();
    let mut session = Session::new(planner, SessionOptions { slots, ..SessionOptions::default() }).unwrap();
    let class = session.prepare(Extents::ONES).unwrap();
    let runs = (0..=slots).map(|index| {
        let mut run = session.begin(class, Extents::ONES).unwrap();
        run.set(input, &[index as f32]).and_then(|()| run.submit()).unwrap()
    });
    for (index, ticket) in runs.collect::<Vec<_>>().into_iter().enumerate().skip(1) {
        assert_eq!(*session.read(ticket, output).unwrap(), [index as f32]);
    }
}

#[test]
fn ring_keeps_overlapping_runs_apart() {
    explore(2, || ring(1, 2));
}

#[test]
fn ring_reuses_a_slot_only_when_every_device_has_left_it() {
    explore(1, || ring(2, 1));
}
