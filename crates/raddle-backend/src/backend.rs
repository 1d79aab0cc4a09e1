//! The traits that a backend implements.

use std::ops::Range;
use std::time::Instant;

use raddle_ir::{Blob, Extents, HomeLayout, Kernel, MatrixUse, TensorType};

use crate::command::Command;
use crate::error::Fault;
use crate::heap::Heap;
use crate::memory::{Memory, Usage};
use crate::program::Bindings;

/// One queue of one device, through one API.
///
/// # Safety
/// Everything above relies on these promises:
/// - A dispatch touches only what its kernel [declares](Kernel::access) and its scratch, whatever the indices are.
/// - Every [`Command::Barrier`] is honoured, and a submission starts as if after one.
/// - Once [`wait`](Self::wait) has returned for a submission, with or without an error, the submission touches no
///   memory any more, and the host and other devices can see its writes.
/// - [`Capabilities`] are true.
pub unsafe trait Backend: Send + Sync + 'static {
    /// What the device is and what it can do.
    fn info(&self) -> &DeviceInfo;

    /// Whether the backend can run `kernel`. The caller checks the binding limit. Support for a kernel must imply
    /// support for the same plain op with fewer rows.
    fn support(&self, kernel: &Kernel) -> Option<Support>;

    /// The layout in which the backend wants a weight of type `ty`, or `None` for rows as the file has them.
    fn home_layout(&self, _ty: &TensorType, _usage: MatrixUse) -> Option<HomeLayout> {
        None
    }

    /// Packs one group of a weight of type `ty` into its home layout, without loss. `rows` holds whole rows as the
    /// file has them, fewer than a full group only at the end. All of `group` must be written; it may be uncached
    /// memory that is slow to read. Called from several threads at once.
    fn pack(&self, _ty: &TensorType, _rows: &[u8], _group: &mut [u8]) {}

    /// Memory that holds `blob`, a weight of type `ty` for [`MatrixUse::MatMul`], with room for its home layout, if the
    /// backend can put off packing it. Kernels are given it as packed, and only read it. Until it is
    /// [settled](Self::settle) the backend reads the blob instead, with the same results. The host cannot map it.
    fn defer(&self, _ty: &TensorType, _blob: &Blob) -> Result<Option<Box<dyn Memory>>, Fault> {
        Ok(None)
    }

    /// Packs these [deferred](Self::defer) weights, and releases their blobs on the way. It is called from any thread,
    /// also while submissions use them.
    fn settle(&self, _weights: &[&dyn Memory]) -> Result<(), Fault> {
        Ok(())
    }

    /// Allocates `bytes`, a multiple of [`ALIGNMENT`](crate::ALIGNMENT).
    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault>;

    /// Memory over the very bytes of `blob`, which kernels only read, if the device can use them where they lie. Not
    /// asked of a backend that [runs on the host](Capabilities::runs_on_host).
    fn import(&self, _blob: &Blob) -> Option<Box<dyn Memory>> {
        None
    }

    /// The pool that large buffers for `usage` come from, as it is now, or `None` for the process's ordinary memory.
    fn heap(&self, _usage: Usage) -> Option<Heap> {
        None
    }

    /// Another queue of the same device, if it has one, whose copies can run while this one computes. It has a
    /// timeline of its own, supports no kernel, and reaches this backend's buffers as this one does.
    fn transfer_queue(&self) -> Option<Box<dyn Backend>> {
        None
    }

    /// Prepares `commands` to be run many times. All dispatches are supported and have the same capacity, all
    /// regions are in bounds, and the memory outlives the executable.
    fn compile(&self, commands: &[Command], memory: Bindings<'_>, timing: Timing)
    -> Result<Box<dyn Executable>, Fault>;

    /// Sleeps until the submission that signals `value`, which has been made, is complete. Called from any thread.
    /// An [`Execution::Blocking`] backend has nothing to do here.
    fn wait(&self, _value: u64) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether the submission that signals `value`, which has been made, is known to be incomplete. It must not block.
    /// A processor that waits for this device polls it briefly, which spares a wake-up; [`wait`](Self::wait) follows
    /// in any case.
    fn is_running(&self, _value: u64) -> bool {
        false
    }
}

/// Compiled commands. It is dropped only when no submission of it is running.
pub trait Executable: Send {
    /// Runs the commands with `live` rows, and then signals `value`. Must not allocate in the steady state.
    ///
    /// # Safety
    /// `live` fits the kernels' capacity. This executable's previous submission is complete. No other submission to
    /// the same backend is being made, and `value` is one more than the last one's. Nothing outside this queue
    /// accesses the commands' memory in a conflicting way until the submission is complete.
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault>;

    /// The barriers that a submission really contains, for the sanitizer. Note them where they are issued, rather
    /// than deriving them from the commands.
    fn barriers(&self) -> Barriers {
        Barriers::Everywhere
    }

    /// When the commands of the last submission, which is complete, ran by the device's own clock. Empty unless it
    /// was compiled with [`Timing::On`] by a backend that can tell.
    fn spans(&mut self) -> Result<Vec<Span>, Fault> {
        Ok(Vec::new())
    }
}

/// What a device is and what it can do.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// What users call it: `cpu`, `vulkan:0`.
    pub name: String,
    /// The product and driver.
    pub description: String,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// The size of its memory, if known.
    pub memory_bytes: Option<u64>,
    /// What the scheduler may ask of it.
    pub capabilities: Capabilities,
}

impl DeviceInfo {
    /// What this device's [transfer queue](Backend::transfer_queue) says about itself.
    #[must_use]
    pub fn for_transfer_queue(&self) -> Self {
        Self { name: format!("{}/transfer", self.name), ..self.clone() }
    }
}

/// A sort of hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A GPU with its own memory.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// A GPU emulated on the processor.
    Software,
}

/// What the scheduler may ask of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether `submit` returns before the work is done.
    pub execution: Execution,
    /// The largest operand or scratch. Larger weights and KV pools are split.
    pub binding_limit: u64,
    /// The largest buffer; at least the binding limit.
    pub allocation_limit: u64,
    /// Kernels should read [`Usage::Upload`] buffers in place. If not, these are only a source of copies.
    pub reads_uploads: bool,
    /// Kernels should write and read [`Usage::Readback`] buffers in place. If not, these are only a target of copies.
    pub writes_readbacks: bool,
    /// Its upload and readback buffers have a [`Memory::host_ptr`].
    pub stays_mapped: bool,
    /// Its upload and readback buffers need no flush or invalidation.
    pub coherent: bool,
    /// Commands run on the host's processor, and may use any memory that has a [`Memory::host_ptr`]: other devices'
    /// upload and readback buffers, and weights where they lie in their file (aligned only to 4, and not padded).
    pub runs_on_host: bool,
}

impl Capabilities {
    /// A backend that computes on the host's processor, in the host's memory, inside `submit`.
    pub const HOST: Self = Self {
        execution: Execution::Blocking,
        binding_limit: u64::MAX,
        allocation_limit: u64::MAX,
        reads_uploads: true,
        writes_readbacks: true,
        stays_mapped: true,
        coherent: true,
        runs_on_host: true,
    };
}

/// When [`Executable::submit`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// When the work is complete. It is always called on the device's own thread.
    Blocking,
    /// At once; [`Backend::wait`] tells when the work is complete. It is called on any thread, and may hold up the
    /// host or another device's queue meanwhile.
    Queued,
}

/// What a supported kernel needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Support {
    /// Working memory on the device, which the plan provides for each dispatch.
    pub scratch_bytes: u64,
}

/// The barriers in a submission.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Barriers {
    /// Each command is complete and visible before the next one starts.
    Everywhere,
    /// Just before the commands at these positions, ascending. Position 0 orders the submission after earlier ones,
    /// and the position past the last command makes its writes visible to the host and to other devices.
    At(Vec<usize>),
}

/// Whether an executable measures its [`Span`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Timing {
    /// It does not, and pays nothing.
    #[default]
    Off,
    /// It does.
    On,
}

/// When some commands ran, on the host's time scale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Their positions.
    pub commands: Range<usize>,
    /// From the first one's start to the last one's end.
    pub time: Range<Instant>,
}
