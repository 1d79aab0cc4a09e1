//! A backend as the scheduler uses it.

use std::panic::Location;
use std::ptr::NonNull;
use std::sync::Arc;

use raddle_ir::{Blob, Extents, MatrixUse, TensorType};

use crate::backend::{Backend, DeviceInfo, Timing};
use crate::buffer::{Buffer, BufferSpec};
use crate::command::{Command, Relay};
use crate::error::{Error, Fault};
use crate::event::{Contents, Event, Observer, Submission};
use crate::heap::Heap;
use crate::host::HostMemory;
use crate::memory::{ALIGNMENT, Usage};
use crate::program::Program;
use crate::queue::{Job, Queue};
use crate::timeline::{Timeline, Timepoint};

/// An asynchronous queue with a timeline, and its memory. Clones share it.
#[derive(Clone)]
pub struct Device {
    timeline: Arc<Timeline>,
    queue: Arc<Queue>,
}

impl Device {
    /// Takes charge of `backend`. Devices that share memory or wait for each other must share their observer.
    pub fn new(backend: Box<dyn Backend>, observer: Option<Arc<dyn Observer>>) -> Result<Self, Error> {
        let timeline = Arc::new(Timeline::new(backend, observer));
        timeline.emit(|| Event::Opened { queue: timeline.key, info: timeline.backend.info() });
        Ok(Self { queue: Arc::new(Queue::new(timeline.clone())?), timeline })
    }

    /// What the device is and what it can do.
    pub fn info(&self) -> &DeviceInfo {
        self.timeline.backend.info()
    }

    /// The backend, for questions about kernels and layouts.
    pub fn backend(&self) -> &dyn Backend {
        &*self.timeline.backend
    }

    /// The pool that large buffers for `usage` come from, as it is now, or `None` for the process's ordinary memory.
    pub fn heap(&self, usage: Usage) -> Option<Heap> {
        self.backend().heap(usage)
    }

    /// Opens the device's [transfer queue](Backend::transfer_queue), if it has one, under the same observer.
    pub fn transfer_queue(&self) -> Result<Option<Self>, Error> {
        self.backend().transfer_queue().map(|queue| Self::new(queue, self.timeline.observer.clone())).transpose()
    }

    /// Allocates a buffer.
    pub fn allocate(&self, spec: BufferSpec) -> Result<Buffer, Error> {
        let limit = self.info().capabilities.allocation_limit;
        let memory = match spec.bytes.max(1).checked_next_multiple_of(ALIGNMENT) {
            Some(bytes) if bytes <= limit => self.backend().allocate(bytes, spec.usage),
            _ => Err(Fault::Invalid(format!("it allows at most {limit} bytes in one buffer"))),
        };
        let memory = memory.map_err(|fault| self.refusal(&spec, fault))?;
        let contents = if spec.usage == Usage::State { Contents::Zeros } else { Contents::Undefined };
        Ok(Buffer::new(&self.timeline, memory, spec, contents))
    }

    /// A read-only buffer over `blob` itself, if this device can [import](Backend::import) it, or runs on the host and
    /// the bytes are aligned to 4.
    pub fn share(&self, name: &str, blob: &Blob) -> Option<Buffer> {
        let memory = if self.info().capabilities.runs_on_host {
            Box::new(HostMemory::shared(blob)?)
        } else {
            self.backend().import(blob)?
        };
        let spec = BufferSpec { name: name.to_owned(), bytes: blob.bytes().len() as u64, usage: Usage::Weights };
        Some(Buffer::new(&self.timeline, memory, spec, Contents::Constant))
    }

    /// A read-only buffer with `blob`, a matrix of type `ty`, in its home layout, if this device can
    /// [put off](Backend::defer) packing it. Programs can use it at once.
    pub fn defer(&self, name: &str, ty: &TensorType, blob: &Blob) -> Result<Option<Buffer>, Error> {
        let Some(home) = self.backend().home_layout(ty, MatrixUse::MatMul) else { return Ok(None) };
        let bytes = home.bytes(ty.rows.count(&Extents::ONES));
        let spec = BufferSpec { name: name.to_owned(), bytes, usage: Usage::Weights };
        let memory = self.backend().defer(ty, blob).map_err(|fault| self.refusal(&spec, fault))?;
        Ok(memory.map(|memory| Buffer::new(&self.timeline, memory, spec, Contents::Constant)))
    }

    /// Packs [deferred](Self::defer) buffers, which changes nothing but the speed of the programs that use them. Those
    /// may be running.
    pub fn settle(&self, buffers: &[Buffer]) -> Result<(), Error> {
        let weights = Vec::from_iter(buffers.iter().map(|buffer| &*buffer.0.memory));
        self.backend().settle(&weights).map_err(|fault| self.timeline.error("packing weights", fault))
    }

    fn refusal(&self, BufferSpec { name, bytes, .. }: &BufferSpec, fault: Fault) -> Error {
        self.timeline.error(format!("allocating {:.1} MiB for {name}", *bytes as f64 / f64::from(1 << 20)), fault)
    }

    /// A buffer over memory that the caller owns, if this device runs on the host.
    ///
    /// # Safety
    /// The memory is initialised and aligned to 4. It stays valid, and is touched only through this buffer, until the
    /// buffer and every program compiled with it have been dropped.
    pub unsafe fn import(&self, name: &str, memory: NonNull<[u8]>) -> Option<Buffer> {
        let spec = BufferSpec { name: name.to_owned(), bytes: memory.len() as u64, usage: Usage::Upload };
        let buffer = || Buffer::new(&self.timeline, Box::new(HostMemory::foreign(memory)), spec, Contents::Imported);
        self.info().capabilities.runs_on_host.then(buffer)
    }

    /// Compiles `commands`, which follow `relays` in each run. Their [`BufferId`](crate::BufferId)s index `buffers`.
    pub fn compile(
        &self,
        name: &str,
        relays: &[Relay],
        commands: &[Command],
        buffers: &[Buffer],
        timing: Timing,
    ) -> Result<Program, Error> {
        Program::compile(&self.timeline, name, relays, commands, buffers, timing)
            .map_err(|fault| self.timeline.error(format!("compiling {name}"), fault))
    }

    /// Queues a run of `program` with `live` rows, to start after `waits` and after the device's earlier work.
    ///
    /// It waits for no work but the program's own previous run, though it may hand this one to the backend itself. It
    /// fails if a guard holds one of the buffers, or if the device has failed.
    ///
    /// # Safety
    /// Each kernel is one that a [`Graph`](raddle_ir::Graph) has given. Any two accesses that conflict are ordered:
    /// within the program by a barrier, and against other devices' submissions by waits.
    #[track_caller]
    pub unsafe fn submit<'a>(
        &self,
        program: &mut Program,
        live: Extents,
        waits: impl IntoIterator<Item = &'a Timepoint>,
    ) -> Result<Timepoint, Error> {
        let (compiled, caller) = (&program.compiled, Location::caller());
        let error = |fault| self.timeline.error(format!("submitting {}", compiled.work.name), fault);
        if !Arc::ptr_eq(&compiled.timeline, &self.timeline) {
            return Err(error(Fault::Invalid("it was compiled for another device".to_owned())));
        }
        if !live.fit(&compiled.capacity) {
            let problem = format!("row counts {:?} are not between 1 and {:?}", live.0, compiled.capacity.0);
            return Err(error(Fault::Invalid(problem)));
        }
        program.last_run.as_ref().map_or(Ok(()), Timepoint::wait)?;
        self.timeline.failure().map_or(Ok(()), Err)?;

        let uses = compiled.uses.iter().map(|&(buffer, mode)| (&compiled.buffers[buffer.index()].0, mode));
        for (reserved, (allocation, mode)) in uses.clone().enumerate() {
            if allocation.tracker.reserve(mode).is_err() {
                uses.take(reserved).for_each(|(allocation, mode)| allocation.tracker.settle(mode, None));
                return Err(error(Fault::Guarded(allocation.spec.name.clone())));
            }
        }
        let job = Job { program: compiled.clone(), live, waits: waits.into_iter().cloned().collect() };
        let timepoint = self.queue.push(job, |job, timepoint| {
            self.timeline.emit(|| {
                Event::Submitted(Submission {
                    timepoint,
                    waits: &job.waits,
                    live,
                    work: &compiled.work,
                    buffers: &compiled.buffers,
                    caller,
                })
            });
        });
        uses.for_each(|(allocation, mode)| allocation.tracker.settle(mode, Some(&timepoint)));
        Ok(program.last_run.insert(timepoint).clone())
    }
}
