//! The simulator as a backend.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use raddle_backend::{
    Backend, Barriers, Bindings, Capabilities, Command, DeviceInfo, DeviceKind, Executable, Execution, Fault,
    HostCommand, Memory, Region, Support, Timing, Usage,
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
}

impl Sim {
    /// A device as `options` describe it.
    pub fn new(options: SimOptions) -> Self {
        let SimOptions { capabilities, pace, .. } = options;
        let kind = if capabilities.runs_on_host { DeviceKind::Cpu } else { DeviceKind::Software };
        let description = "reference interpreter".to_owned();
        let info = DeviceInfo { name: options.name.clone(), description, kind, memory_bytes: None, capabilities };
        Self { info, options, queue: Arc::new(Mutex::new(SimQueue::new(pace))) }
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
        (!lacks.contains(&kernel.op.name())).then_some(Support { scratch_bytes: *scratch_bytes })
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
        Ok(Box::new(SimMemory::new(bytes, usage, &self.info.capabilities, self.options.faults.clone())))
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
