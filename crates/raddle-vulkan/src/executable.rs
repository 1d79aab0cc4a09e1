//! A script recorded into command buffers.
//!
//! Launches take their live row counts from a uniform buffer, but a copy has its length recorded. So a copy that can
//! be much shorter than its region gets a small command buffer of its own, which is recorded again when the counts
//! change. All else is recorded once, and a program for single tokens is one command buffer.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use raddle_backend::{
    ALIGNMENT, Barriers, Bindings, Executable, Fault, Memory, MemoryKind, Region, Span, Timing, Usage,
};
use raddle_gpu::{Clock, Resource, Script, Step};
use raddle_ir::Extents;

use crate::context::Context;
use crate::descriptors::Descriptors;
use crate::memory::{Slice, VulkanMemory};
use crate::pipeline::Pipeline;
use crate::record::{Barrier, CommandBuffers, Recorder, Stages};
use crate::timestamps::{Timestamps, read_clock};

/// Copying this much over PCIe takes about as long as recording and submitting another command buffer.
const TOLERATED_SLACK_BYTES: u64 = 256 << 10;

/// The row counts under which a copy has its full length.
const ALL_ROWS: Extents = Extents([u32::MAX; _]);

/// One entry of a command buffer.
#[derive(Clone, Copy)]
enum Entry {
    /// With the position of the command that it comes before, unless it lies within dispatches.
    Barrier(Barrier, Option<usize>),
    Step(Step),
    Timestamp(u32),
}

pub(crate) struct Recording {
    commands: ManuallyDrop<CommandBuffers>,
    /// The entries in each command buffer.
    pieces: Vec<Range<usize>>,
    contents: Contents,
    barriers: Vec<usize>,
    /// The row counts that the uniform buffer and the copies are set for.
    live: Option<Extents>,
    /// That buffer, if there are launches to read it.
    extents: Option<VulkanMemory>,
    /// For a device whose counter the host cannot read at will.
    clock: Option<Clock>,
    context: Arc<Context>,
}

/// What the command buffers say, and the objects that they name.
struct Contents {
    entries: Vec<Entry>,
    script: Script,
    descriptors: Descriptors,
    pipelines: Vec<Arc<Pipeline>>,
    /// The source and the destination of each transfer.
    copies: Vec<(Slice, Slice)>,
    timestamps: Option<Timestamps>,
}

impl Recording {
    /// `pipelines` has one for each of the script's launches.
    pub(crate) fn new(
        context: &Arc<Context>,
        script: Script,
        pipelines: Vec<Arc<Pipeline>>,
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Self, Fault> {
        let (device, place) = (&context.device, context.queue.place);
        let extents = (!pipelines.is_empty()).then(|| context.heaps.allocate(ALIGNMENT, Usage::Upload)).transpose()?;
        let uniform = extents.as_ref().map(VulkanMemory::slice).unwrap_or_default();
        let locate = |region: Region| VulkanMemory::locate(device, memory, region);
        let descriptors = Descriptors::new(device, &script.launches, &pipelines, |resource| match *resource {
            Resource::Extents => Ok(Slice { range: size_of::<Extents>() as u64, ..uniform }),
            Resource::Storage(region, _) => raddle_gpu::check_binding(region, &context.limits).and_then(locate),
        })?;
        let copies = script.transfers.iter().map(|transfer| {
            transfer.check_ends::<VulkanMemory>(memory)?;
            Ok((locate(transfer.from)?, locate(transfer.to)?))
        });
        let copies = copies.collect::<Result<_, Fault>>()?;
        let timestamps =
            Timestamps::new(device, place, if timing == Timing::On { script.intervals.len() + 1 } else { 0 })?;
        let needs_clock = timestamps.is_some() && !device.hardware.has_readable_clock;
        let clock = needs_clock.then(|| read_clock(device, &context.queue)).transpose()?;

        let entries = entries(&script, place.stages());
        let contents = Contents { entries, script, descriptors, pipelines, copies, timestamps };
        let pieces = contents.pieces();
        let mut commands = context.queue.command_buffers(pieces.len())?;
        let mut barriers = Vec::new();
        let mut issue = |recorder: &Recorder<'_>, barrier, position: Option<usize>| {
            if position.is_none() || !device.instance.sabotage.drops_barrier() {
                recorder.barrier(barrier);
                barriers.extend(position);
            }
        };
        for (index, piece) in pieces.iter().enumerate() {
            // SAFETY: the command buffers are not running.
            unsafe { commands.record(index, |recorder| contents.record(recorder, piece, &ALL_ROWS, &mut issue)) }?;
        }
        barriers.dedup();
        let commands = ManuallyDrop::new(commands);
        Ok(Self { commands, pieces, contents, barriers, live: None, extents, clock, context: context.clone() })
    }

    /// # Safety
    /// No submission of this recording is running.
    unsafe fn set_rows(&mut self, live: &Extents) -> Result<(), Fault> {
        self.live = None;
        if let Some(extents) = &self.extents {
            let uniform = extents.host_ptr().ok_or_else(|| Fault::Failed("the driver mapped no memory".to_owned()))?;
            // SAFETY: the memory is mapped, aligned and large enough, and the device is not reading it.
            unsafe { uniform.cast().write(live.0) };
            if extents.kind() == MemoryKind::HostNonCoherent {
                extents.flush()?;
            }
        }
        let Self { commands, pieces, contents, .. } = self;
        for (index, piece) in pieces.iter().enumerate() {
            if contents.varies(&contents.entries[piece.start]) {
                // SAFETY: the caller's promise. Such a piece holds only copies, so there is no barrier to issue.
                unsafe { commands.record(index, |recorder| contents.record(recorder, piece, live, |_, _, _| ())) }?;
            }
        }
        self.live = Some(*live);
        Ok(())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let commands = unsafe { ManuallyDrop::take(&mut self.commands) };
        // Those of a program with launches may have grown large, and come too seldom to matter.
        if self.contents.pipelines.is_empty() {
            // SAFETY: a recording is not dropped while it runs.
            unsafe { self.context.queue.recycle(commands) };
        }
    }
}

/// The script in order, with its barriers, and a timestamp at its start and after each interval. `all` are
/// the stages of its queue.
///
/// A barrier names only the stages on either side of it. Those of its neighbours overlap with them, so the barriers
/// form a chain that orders everything before one against everything after it.
fn entries(script: &Script, all: Stages) -> Vec<Entry> {
    let stages_of = |step: &Step| if matches!(step, Step::Launch(_)) { Stages::SHADER } else { Stages::TRANSFER };
    let (mut entries, mut from, mut end) = (Vec::new(), all, 0);
    for (timestamp, interval) in (1..).zip(&script.intervals) {
        for (phase, steps) in interval.phases.iter().enumerate() {
            let is_first = entries.is_empty();
            let to = steps.iter().map(stages_of).reduce(|these, those| these | those).unwrap_or(all);
            entries.push(Entry::Barrier(Barrier { from, to }, (phase == 0).then_some(end)));
            entries.extend(is_first.then_some(Entry::Timestamp(0)));
            entries.extend(steps.iter().copied().map(Entry::Step));
            from = to;
        }
        entries.push(Entry::Timestamp(timestamp));
        end = interval.commands.end;
    }
    entries.push(Entry::Barrier(Barrier { from: all, to: Stages::HOST }, Some(end)));
    entries
}

impl Contents {
    /// Whether `entry` is recorded anew when the row counts change.
    fn varies(&self, entry: &Entry) -> bool {
        let is_slack = |index: usize| self.script.transfers[index].slack() > TOLERATED_SLACK_BYTES;
        matches!(*entry, Entry::Step(Step::Transfer(index)) if is_slack(index))
    }

    fn pieces(&self) -> Vec<Range<usize>> {
        let runs = self.entries.chunk_by(|a, b| self.varies(a) == self.varies(b));
        let ranges = runs.scan(0, |end, run| Some(std::mem::replace(end, *end + run.len())..*end));
        ranges.collect()
    }

    fn record(
        &self,
        recorder: &Recorder<'_>,
        piece: &Range<usize>,
        live: &Extents,
        mut issue: impl FnMut(&Recorder<'_>, Barrier, Option<usize>),
    ) {
        for entry in &self.entries[piece.clone()] {
            match *entry {
                Entry::Barrier(barrier, position) => issue(recorder, barrier, position),
                // SAFETY: the set was written for this pipeline, and the grid chosen within the device's limits.
                Entry::Step(Step::Launch(index)) => unsafe {
                    let workgroups = self.script.launches[index].workgroups;
                    recorder.launch(&self.pipelines[index], self.descriptors.sets[index], workgroups);
                },
                // SAFETY: both regions were found within their allocations, which differ and outlive the recording.
                Entry::Step(Step::Transfer(index)) => unsafe {
                    let (from, to) = self.copies[index];
                    recorder.copy(from, to, self.script.transfers[index].bytes(live));
                },
                Entry::Timestamp(index) => {
                    if let Some(timestamps) = &self.timestamps {
                        // SAFETY: the entries have each timestamp once, and `submit` resets them.
                        unsafe { timestamps.write(recorder, index) };
                    }
                }
            }
        }
    }
}

impl Executable for Recording {
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault> {
        // What the layer says about this submission is left for the wait: an error here must mean that nothing runs.
        self.context.device.instance.log.check()?;
        if self.live != Some(*live) {
            // SAFETY: the previous submission is complete.
            unsafe { self.set_rows(live) }?;
        }
        if let Some(timestamps) = &self.contents.timestamps {
            // SAFETY: the previous submission is complete.
            unsafe { timestamps.reset() };
        }
        // SAFETY: the previous submission is complete, the value is new, and neither this recording nor its memory is
        // dropped while it runs.
        unsafe { self.context.queue.submit(&self.commands, value) }
    }

    fn barriers(&self) -> Barriers {
        Barriers::At(self.barriers.clone())
    }

    fn spans(&mut self) -> Result<Vec<Span>, Fault> {
        let Some(timestamps) = self.contents.timestamps.as_ref().filter(|_| self.live.is_some()) else {
            return Ok(Vec::new());
        };
        let clock = self.clock.map_or_else(|| read_clock(&self.context.device, &self.context.queue), Ok)?;
        Ok(clock.spans(&self.contents.script, &timestamps.read()?))
    }
}
