//! One queue of a device, with the device's memory: what a backend shares with its executables.

use std::sync::Arc;

use raddle_backend::{ALIGNMENT, Bindings, Executable, Fault, Memory, Timing, Usage};
use raddle_gpu::{Limits, Script};

use crate::device::Device;
use crate::executable::Recording;
use crate::memory::Heaps;
use crate::pipeline::Pipeline;
use crate::queue::Queue;

pub(crate) struct Context {
    pub(crate) queue: Queue,
    pub(crate) heaps: Arc<Heaps>,
    pub(crate) limits: Limits,
    pub(crate) device: Arc<Device>,
}

impl Context {
    pub(crate) fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        if bytes > self.limits.allocation {
            return Err(Fault::OutOfMemory);
        }
        let memory = self.heaps.allocate(bytes.max(1).next_multiple_of(ALIGNMENT), usage)?;
        if usage == Usage::State {
            // SAFETY: an allocation is aligned and not empty, and this one outlives the job.
            self.queue.run_now(|recorder| unsafe { recorder.zero(memory.slice()) })?;
        }
        self.validated(Box::new(memory) as _)
    }

    /// `pipelines` has one for each of the script's launches.
    pub(crate) fn record(
        self: &Arc<Self>,
        script: Script,
        pipelines: Vec<Arc<Pipeline>>,
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        self.validated(Box::new(Recording::new(self, script, pipelines, memory, timing)?) as _)
    }

    pub(crate) fn wait(&self, value: u64) -> Result<(), Fault> {
        self.validated(self.queue.wait(value)?)
    }

    /// `result`, unless the validation layer has objected to anything so far.
    pub(crate) fn validated<T>(&self, result: T) -> Result<T, Fault> {
        self.device.instance.log.check().map(|()| result)
    }
}
