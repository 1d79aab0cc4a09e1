//! Compiled commands, together with the buffers that they use.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use raddle_ir::{Extents, Mode};

use crate::backend::{Backend, Executable, Span, Timing};
use crate::buffer::Buffer;
use crate::command::{BufferId, Command, Dispatch, Region, Relay};
use crate::error::{Error, Fault};
use crate::event::Work;
use crate::memory::{ALIGNMENT, Memory};
use crate::sync::Mutex;
use crate::timeline::{Timeline, Timepoint};

/// The memory behind each [`BufferId`] of the commands that a backend is compiling.
#[derive(Clone, Copy)]
pub struct Bindings<'a>(&'a [Buffer]);

impl<'a> Bindings<'a> {
    /// The memory as the backend's own type. It may be that of another queue of the same device.
    pub fn get<M: Memory>(&self, buffer: BufferId) -> Result<&'a M, Fault> {
        let memory: &dyn Any = &*self.0[buffer.index()].0.memory;
        memory.downcast_ref().ok_or_else(|| self.unreachable(buffer))
    }

    /// The address of a region whose memory has a lasting mapping.
    pub fn host_ptr(&self, region: Region) -> Result<NonNull<u8>, Fault> {
        let start = self.0[region.buffer.index()].0.memory.host_ptr().ok_or_else(|| self.unreachable(region.buffer))?;
        Ok(start.map_addr(|address| address.saturating_add(region.offset as usize)))
    }

    fn unreachable(&self, buffer: BufferId) -> Fault {
        Fault::Invalid(format!("this device cannot reach {}", self.0[buffer.index()].spec().name))
    }
}

/// Work that a [`Device`](crate::Device) can run again and again. Dropping it waits for its last run.
pub struct Program {
    pub(crate) compiled: Arc<Compiled>,
    pub(crate) last_run: Option<Timepoint>,
}

pub(crate) struct Compiled {
    // First, so that it is dropped before the buffers that it refers to.
    pub(crate) runner: Mutex<Runner>,
    pub(crate) work: Arc<Work>,
    pub(crate) buffers: Vec<Buffer>,
    /// Each buffer that is used and that a guard could conflict over, and the mode to track it in.
    pub(crate) uses: Vec<(BufferId, Mode)>,
    pub(crate) capacity: Extents,
    pub(crate) timeline: Arc<Timeline>,
    timing: Timing,
}

pub(crate) struct Runner {
    executable: Box<dyn Executable>,
    /// When the last run of a blocking backend began and ended.
    blocked: Option<Span>,
}

impl Program {
    pub(crate) fn compile(
        timeline: &Arc<Timeline>,
        name: &str,
        relays: &[Relay],
        commands: &[Command],
        buffers: &[Buffer],
        timing: Timing,
    ) -> Result<Self, Fault> {
        let capacity = check_commands(&*timeline.backend, commands)?;
        let allocation = |id: BufferId| {
            buffers
                .get(id.index())
                .map(|buffer| &buffer.0)
                .ok_or_else(|| Fault::Invalid(format!("there is no buffer {id}")))
        };
        let mut uses = BTreeMap::new();
        let relayed =
            relays.iter().flat_map(|relay| relay.accesses().map(|it| (it, matches!(relay, Relay::Copy { .. }))));
        for ((region, mode), is_ranged) in
            relayed.chain(commands.iter().flat_map(Command::accesses).map(|it| (it, true)))
        {
            let allocation = allocation(region.buffer)?;
            allocation.check_range(&if is_ranged { region.range() } else { 0..0 }, mode)?;
            let tracked = uses.entry(region.buffer).or_insert(Mode::Read);
            if allocation.tracked_mode(mode) == Mode::Write {
                *tracked = Mode::Write;
            }
        }
        let executable = timeline.backend.compile(commands, Bindings(buffers), timing)?;
        let (relays, commands, barriers) = (relays.to_vec(), commands.to_vec(), executable.barriers());
        let compiled = Compiled {
            runner: Mutex::new(Runner { executable, blocked: None }),
            buffers: buffers.to_vec(),
            uses: uses.into_iter().filter(|(id, _)| buffers[id.index()].0.needs_tracking()).collect(),
            capacity,
            timeline: timeline.clone(),
            timing,
            work: Arc::new(Work { name: name.to_owned(), relays, commands, barriers }),
        };
        Ok(Self { compiled: Arc::new(compiled), last_run: None })
    }

    /// The timepoint of its latest submission.
    pub fn last_run(&self) -> Option<&Timepoint> {
        self.last_run.as_ref()
    }

    /// Waits for the latest submission, and tells when its commands ran. Empty unless the program was compiled with
    /// [`Timing::On`].
    pub fn spans(&self) -> Result<Vec<Span>, Error> {
        let Some(last_run) = &self.last_run else { return Ok(Vec::new()) };
        last_run.wait()?;
        let mut runner = self.compiled.runner.lock();
        let spans = runner.executable.spans().map_err(|fault| last_run.timeline.error("reading timestamps", fault))?;
        Ok(if spans.is_empty() { runner.blocked.iter().cloned().collect() } else { spans })
    }

    /// Drops the program without waiting for its latest submission.
    ///
    /// # Safety
    /// That submission is known by other means to be complete.
    pub unsafe fn drop_without_waiting(mut self) {
        self.last_run = None;
    }
}

/// Checks what [`Backend::compile`] is promised about each command, and gives the dispatches' common capacity.
fn check_commands(backend: &dyn Backend, commands: &[Command]) -> Result<Extents, Fault> {
    let mut capacity = None;
    for command in commands {
        let (name, problem) = match command {
            Command::Dispatch(Dispatch { name, kernel, regions, scratch, .. }) => {
                let holds =
                    |region: &Region, bytes: u64| region.offset.is_multiple_of(ALIGNMENT) && region.bytes >= bytes;
                let is_bound = regions.len() == kernel.operands.len()
                    && regions
                        .iter()
                        .zip(&kernel.operands)
                        .all(|(region, it)| holds(region, it.bytes(&kernel.capacity)));
                let has_scratch = |bytes: u64| scratch.map_or(bytes == 0, |region| holds(&region, bytes));
                match backend.support(kernel) {
                    None => (name, "is not supported"),
                    Some(support) if !is_bound || !has_scratch(support.scratch_bytes) => {
                        (name, "lacks aligned room for its operands or scratch")
                    }
                    _ if *capacity.get_or_insert(kernel.capacity) != kernel.capacity => {
                        (name, "differs from the others in capacity")
                    }
                    _ => continue,
                }
            }
            Command::Copy { name, from, to, .. } => {
                let is_aligned = [from.offset, to.offset, from.bytes].iter().all(|number| number.is_multiple_of(4));
                if is_aligned && from.bytes == to.bytes && from.buffer != to.buffer {
                    continue;
                }
                (name, "must be copied in whole words, between regions of one length in two buffers")
            }
            Command::Barrier => continue,
        };
        return Err(Fault::Invalid(format!("{name} {problem}")));
    }
    Ok(capacity.unwrap_or(Extents([u32::MAX; _])))
}

impl Drop for Program {
    fn drop(&mut self) {
        // A failed device has stopped touching memory too, and the error is reported to those who want its results.
        self.last_run.as_ref().map(Timepoint::wait);
    }
}

impl Compiled {
    /// Does the host's part of a submission, then gives it to the backend.
    ///
    /// # Safety
    /// As for [`Executable::submit`], and the same holds for the memory of the relays.
    pub(crate) unsafe fn run(&self, live: &Extents, value: u64) -> Result<(), Fault> {
        let allocation = |buffer: BufferId| &self.buffers[buffer.index()].0;
        for relay in &self.work.relays {
            match *relay {
                Relay::Invalidate(buffer) => allocation(buffer).synchronize(Mode::Read)?,
                Relay::Flush(buffer) => allocation(buffer).synchronize(Mode::Write)?,
                // SAFETY: the caller excludes conflicting accesses, and both regions were checked to be in bounds.
                Relay::Copy { ty, from, to, .. } => unsafe {
                    let source = allocation(from.buffer).map(Mode::Read)?;
                    let target = allocation(to.buffer).map(Mode::Write)?;
                    let bytes = ty.bytes(live).min(from.bytes).min(to.bytes) as usize;
                    source.start.add(from.offset as usize).copy_to(target.start.add(to.offset as usize), bytes);
                },
            }
        }
        let start = (self.timeline.is_blocking() && self.timing == Timing::On).then(Instant::now);
        let mut runner = self.runner.lock();
        // SAFETY: the caller's promise is the one that `submit` asks for.
        unsafe { runner.executable.submit(live, value) }?;
        runner.blocked = start.map(|start| Span { commands: 0..self.work.commands.len(), time: start..Instant::now() });
        Ok(())
    }
}
