//! The simulator as a backend.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use raddle_backend::{
    Backend, Barriers, Bindings, Capabilities, Command, DeviceInfo, DeviceKind, Executable, Execution, Fault, Heap,
    HostCommand, Memory, Region, Support, Tally, Timing, Usage,
};
use raddle_ir::{Extents, HomeLayout, Kernel, MatrixUse, TensorType};

use crate::faults::{Faults, raise};
use crate::memory::SimMemory;
use crate::queue::{Commands, Pace, SimQueue, pack_row};

/// What kind of device to simulate.
#[derive(Clone, Debug)]
pub struct SimOptions {
    /// The device's name.
    pub name: String,
    /// Its memory model and limits.
    pub capabilities: Capabilities,
    /// Its timing. A blocking device finishes every submission before it returns, whatever the pace.
    pub pace: Pace,
    /// The [names](raddle_ir::Op::name) of the ops that it lacks.
    pub lacks: Vec<&'static str>,
    /// What each dispatch asks for.
    pub scratch_bytes: u64,
    /// The call that fails, if any.
    pub faults: Faults,
    /// The size of its own heap, past which allocations fail. A device that runs on the host has none.
    pub heap_bytes: Option<u64>,
    /// Whether it offers a [transfer queue](Backend::transfer_queue).
    pub has_transfer_queue: bool,
}

impl SimOptions {
    /// A processor: it computes inside `submit`, in the host's memory.
    pub fn host(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            capabilities: Capabilities::HOST,
            pace: Pace::Eager,
            lacks: Vec::new(),
            scratch_bytes: 0,
            faults: Faults::default(),
            heap_bytes: None,
            has_transfer_queue: false,
        }
    }

    /// An integrated GPU: a queue that reads and writes host-visible memory in place.
    pub fn unified(name: &str) -> Self {
        let capabilities = Capabilities { execution: Execution::Queued, runs_on_host: false, ..Capabilities::HOST };
        Self { capabilities, ..Self::host(name) }
    }

    /// A discrete GPU: it reads inputs in place, and copies its results out.
    pub fn discrete(name: &str) -> Self {
        let mut options = Self::unified(name);
        options.capabilities.writes_readbacks = false;
        options
    }

    /// A GPU behind WebGPU: everything passes through staging buffers, which cannot be used while they are mapped.
    pub fn staged(name: &str) -> Self {
        let mut options = Self::discrete(name);
        (options.capabilities.reads_uploads, options.capabilities.stays_mapped) = (false, false);
        options
    }
}

/// A simulated device. Its results are those of the [`Interpreter`](crate::Interpreter), bit for bit.
pub struct Sim {
    info: DeviceInfo,
    options: SimOptions,
    queue: Arc<Mutex<SimQueue>>,
    /// It is another's transfer queue.
    only_copies: bool,
    own_heap: Tally,
    /// The host's RAM that a device without unified memory takes.
    staging_heap: Tally,
}

impl Sim {
    /// A device as `options` describe it.
    pub fn new(options: SimOptions) -> Self {
        let SimOptions { capabilities, pace, .. } = options;
        let kind = if capabilities.runs_on_host { DeviceKind::Cpu } else { DeviceKind::Software };
        let description = "reference interpreter".to_owned();
        let (name, memory_bytes) = (options.name.clone(), options.heap_bytes);
        let info = DeviceInfo { name, description, kind, memory_bytes, capabilities };
        let (queue, (own_heap, staging_heap)) = (Arc::new(Mutex::new(SimQueue::new(pace))), Default::default());
        Self { info, options, queue, only_copies: false, own_heap, staging_heap }
    }

    /// Results that kernels write in place are what marks unified memory.
    fn is_unified(&self) -> bool {
        self.info.capabilities.writes_readbacks
    }

    fn is_staging(&self, usage: Usage) -> bool {
        matches!(usage, Usage::Upload | Usage::Readback) && !self.is_unified()
    }
}

// SAFETY: dispatches go through bounds-checked rows of their operands, commands are reordered only between barriers,
// and `wait` runs or cancels everything up to its value.
unsafe impl Backend for Sim {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        let SimOptions { lacks, scratch_bytes, .. } = &self.options;
        (!self.only_copies && !lacks.contains(&kernel.op.name())).then_some(Support { scratch_bytes: *scratch_bytes })
    }

    fn home_layout(&self, ty: &TensorType, _usage: MatrixUse) -> Option<HomeLayout> {
        let layout = HomeLayout { group_rows: 1, group_bytes: ty.row_bytes().next_multiple_of(4) };
        (!self.info.capabilities.runs_on_host).then_some(layout)
    }

    fn pack(&self, _ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        pack_row(rows, group);
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        self.options.faults.check()?;
        if self.heap(usage).and_then(|heap| heap.available).is_some_and(|available| bytes > available) {
            return Err(Fault::OutOfMemory);
        }
        let charge = if self.is_staging(usage) { &self.staging_heap } else { &self.own_heap }.charge(bytes);
        Ok(Box::new(SimMemory::new(bytes, usage, &self.info.capabilities, self.options.faults.clone(), charge)))
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        let SimOptions { name, heap_bytes, capabilities, .. } = &self.options;
        let heap = if self.is_staging(usage) {
            Heap { is_host_memory: true, ..self.staging_heap.heap(format!("{name}, host side"), None) }
        } else {
            Heap { is_host_memory: self.is_unified(), ..self.own_heap.heap(name.clone(), *heap_bytes) }
        };
        (!capabilities.runs_on_host).then_some(heap)
    }

    fn transfer_queue(&self) -> Option<Box<dyn Backend>> {
        let queue = || Self {
            info: self.info.for_transfer_queue(),
            only_copies: true,
            own_heap: self.own_heap.clone(),
            staging_heap: self.staging_heap.clone(),
            ..Self::new(SimOptions { has_transfer_queue: false, ..self.options.clone() })
        };
        self.options.has_transfer_queue.then(|| Box::new(queue()) as _)
    }

    fn compile(&self, commands: &[Command], memory: Bindings<'_>, _: Timing) -> Result<Box<dyn Executable>, Fault> {
        self.options.faults.check()?;
        let mapped = RefCell::new(Vec::new());
        let address = |region: Region| {
            if self.info.capabilities.runs_on_host {
                return memory.host_ptr(region);
            }
            let own = memory.get::<SimMemory>(region.buffer)?;
            mapped.borrow_mut().push(own.is_mapped.clone());
            Ok(own.device_ptr().map_addr(|start| start.saturating_add(region.offset as usize)))
        };
        let commands =
            commands.iter().map(|command| HostCommand::resolve(command, address)).collect::<Result<_, _>>()?;
        Ok(Box::new(SimExecutable {
            commands,
            mapped: mapped.into_inner(),
            execution: self.info.capabilities.execution,
            queue: self.queue.clone(),
            faults: self.options.faults.clone(),
        }))
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        let mut queue = self.queue.lock();
        if queue.loss.is_none() {
            // A failed wait drops the work, so every later one must fail too.
            queue.loss = self.options.faults.check().err();
        }
        if let Some(fault) = queue.loss.clone() {
            queue.cancel(None);
            return Err(raise(fault));
        }
        queue.advance(value);
        Ok(())
    }
}

struct SimExecutable {
    commands: Commands,
    /// For the memory that it uses: whether the host has it mapped for the moment.
    mapped: Vec<Arc<AtomicBool>>,
    execution: Execution,
    queue: Arc<Mutex<SimQueue>>,
    faults: Faults,
}

impl Executable for SimExecutable {
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault> {
        self.faults.check().map_err(raise)?;
        if self.mapped.iter().any(|is_mapped| is_mapped.load(Ordering::Acquire)) {
            return Err(Fault::Invalid("a buffer is used while it is mapped".to_owned()));
        }
        let mut queue = self.queue.lock();
        // SAFETY: the memory outlives this executable, whose drop cancels its commands; the caller vouches for order.
        unsafe { queue.push(&self.commands, *live, value) };
        if self.execution == Execution::Blocking {
            queue.advance(value);
        }
        Ok(())
    }

    fn barriers(&self) -> Barriers {
        let inner = (0..self.commands.len()).filter(|&at| matches!(self.commands[at], HostCommand::Barrier));
        Barriers::At(std::iter::once(0).chain(inner).chain([self.commands.len()]).collect())
    }
}

impl Drop for SimExecutable {
    fn drop(&mut self) {
        self.queue.lock().cancel(Some(&self.commands));
    }
}
