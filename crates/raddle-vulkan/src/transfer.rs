//! A device's second queue as a [`Backend`] that only copies.
//!
//! No semaphore joins the two queues: the host waits for one before it submits to the other. The signal that it waits
//! for makes the first queue's writes available, and `vkQueueSubmit` makes all available writes visible to the device
//! ("Availability, Visibility, and Domain Operations" in the specification). Buffers are shared by both families, so
//! neither hands anything over.

use std::sync::Arc;

use raddle_backend::{Backend, Bindings, Command, DeviceInfo, Executable, Fault, Heap, Memory, Support, Timing, Usage};
use raddle_gpu::Script;
use raddle_ir::Kernel;

use crate::context::Context;
use crate::queue::Queue;

pub(crate) struct TransferQueue {
    info: DeviceInfo,
    context: Arc<Context>,
}

impl TransferQueue {
    /// `None` if the device has no second queue, or no memory for its timeline: the first can copy as well.
    pub(crate) fn new(info: &DeviceInfo, Context { heaps, limits, device, .. }: &Context) -> Option<Self> {
        let queue = Queue::new(device, device.hardware.transfer?).ok()?;
        let context = Context { queue, heaps: heaps.clone(), limits: *limits, device: device.clone() };
        Some(Self { info: info.for_transfer_queue(), context: Arc::new(context) })
    }
}

// SAFETY: it runs no dispatch, and records barriers and waits as the device's first queue does.
unsafe impl Backend for TransferQueue {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, _kernel: &Kernel) -> Option<Support> {
        None
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        self.context.allocate(bytes, usage)
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        Some(self.context.heaps.pool(usage))
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        self.context.record(Script::new(&self.context.device.features, commands)?, Vec::new(), memory, timing)
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        self.context.wait(value)
    }
}
