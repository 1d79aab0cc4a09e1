//! Turns a submission into accesses, ordered by the waits and barriers that were really issued.

use std::ops::Range;
use std::sync::Arc;

use raddle_backend::{Barriers, BufferKey, Command, Dispatch, Region, Relay, Submission, Usage};
use raddle_ir::{DType, Mode, Reach, TensorType};
use smallvec::SmallVec;

use crate::access::{Access, Run, Site};
use crate::checker::Checker;
use crate::clocks::{Actor, Clock, Completion, Epoch};
use crate::pages::misused_page;
use crate::rules::Effect;
use crate::shadow::Words;
use crate::wording::Finding;

/// A relay or a command.
struct Action<'a> {
    submission: &'a Submission<'a>,
    run: &'a Arc<Run>,
    position: usize,
    epoch: Epoch,
    clock: &'a Clock,
}

impl Action<'_> {
    fn key(&self, region: Region) -> BufferKey {
        self.submission.buffers[region.buffer.index()].key()
    }

    fn access(&self, region: Region, operand: usize, mode: Mode) -> Access {
        let site = Site::Work { run: self.run.clone(), position: self.position, operand };
        Access { epoch: self.epoch, mode, buffer: self.key(region), site }
    }
}

impl Checker {
    pub(crate) fn submit(&mut self, submission: &Submission<'_>) {
        let Submission { timepoint, waits, work, caller, .. } = *submission;
        let (queue, value) = timepoint.position();
        let Some(device) = self.clocks.device(queue) else { return };
        let run = &Arc::new(Run { work: work.clone(), value, caller });
        self.counts.submissions += 1;

        let lane = &self.clocks.lanes[device];
        let (mut relay_clock, mut queue_clock, mut tick) = (lane.relay.clone(), lane.queue.clone(), lane.ticks);
        relay_clock.join(&self.clocks.host);
        for (queue, value) in waits.iter().map(|wait| wait.position()) {
            self.clocks.completion(queue, value).inspect(|completion| relay_clock.join(completion));
        }
        let earlier = Epoch { actor: Actor::Queue(device), tick };
        for (position, relay) in work.relays.iter().enumerate() {
            tick += 1;
            let epoch = Epoch { actor: Actor::Relay(device), tick };
            self.relay(relay, &Action { submission, run, position, epoch, clock: &relay_clock });
            relay_clock.advance(epoch);
        }

        queue_clock.join(&relay_clock);
        let has_barrier = |position: usize| match &work.barriers {
            Barriers::Everywhere => true,
            Barriers::At(positions) => positions.binary_search(&position).is_ok(),
        };
        let mut epoch = earlier;
        for (position, command) in work.commands.iter().enumerate() {
            if has_barrier(position) {
                queue_clock.advance(epoch);
            }
            tick += 1;
            epoch.tick = tick;
            self.command(command, &Action { submission, run, position, epoch, clock: &queue_clock });
        }

        let end = Epoch { tick: tick + 1, ..epoch };
        let mut clock = queue_clock.clone();
        clock.advance(end);
        if has_barrier(work.commands.len()) {
            clock.show(device, end.tick);
        }
        let lane = &mut self.clocks.lanes[device];
        // A submission's completion implies that of the one before it.
        lane.completions.back().inspect(|previous| clock.join(&previous.clock));
        lane.completions.push_back(Completion { value, end, clock });
        (lane.relay, lane.queue, lane.ticks) = (relay_clock, queue_clock, end.tick);
    }

    fn relay(&mut self, relay: &Relay, action: &Action<'_>) {
        let host_writes = match *relay {
            Relay::Copy { ty, from, to, .. } => return self.copy(Some(ty), from, to, action),
            Relay::Flush(_) => true,
            Relay::Invalidate(_) => false,
        };
        for (region, mode) in relay.accesses() {
            self.touch(&action.access(region, 0, mode), action.clock, region.range(), &Effect::Publish { host_writes });
        }
    }

    fn command(&mut self, command: &Command, action: &Action<'_>) {
        match command {
            Command::Dispatch(dispatch) => self.dispatch(dispatch, action),
            Command::Copy { ty, from, to, .. } => self.copy(*ty, *from, *to, action),
            Command::Barrier => {}
        }
    }

    fn copy(&mut self, ty: Option<TensorType>, from: Region, to: Region, action: &Action<'_>) {
        self.counts.commands += 1;
        let bytes = ty.map_or(from.bytes, |ty| ty.bytes(&action.submission.live));
        let (source, target) = (Region { bytes, ..from }.range(), Region { bytes, ..to }.range());
        self.touch(&action.access(from, 0, Mode::Read), action.clock, source.clone(), &Effect::Read);
        let words = ty.filter(|ty| ty.dtype == DType::U32).and_then(|_| self.words(action.key(from), source));
        self.touch(&action.access(to, 1, Mode::Write), action.clock, target, &Effect::Write(words));
    }

    fn dispatch(&mut self, dispatch: &Dispatch, action: &Action<'_>) {
        self.counts.commands += 1;
        let (Dispatch { kernel, regions, scratch, .. }, live) = (dispatch, &action.submission.live);
        let live_range =
            |position: usize| Region { bytes: kernel.operands[position].bytes(live), ..regions[position] }.range();
        for (position, &region) in regions.iter().enumerate() {
            let declared = kernel.access(position);
            let access = action.access(region, position, declared.mode);
            let effect = if declared.mode == Mode::Write { Effect::Write(None) } else { Effect::Read };
            // Weights never change, so knowing which of their rows are read would only cost memory.
            let is_constant = self.buffers.get(&access.buffer).is_some_and(|buffer| buffer.usage == Usage::Weights);
            if declared.reach == Reach::All || is_constant {
                self.touch(&access, action.clock, live_range(position), &effect);
                continue;
            }

            let indices = (0..kernel.inputs).map(|input| {
                let is_index = kernel.operands[input].ty.dtype == DType::U32;
                is_index.then(|| self.words(action.key(regions[input]), live_range(input))).flatten()
            });
            let indices: SmallVec<[Option<Arc<Words>>; 6]> = indices.collect();
            let row_bytes =
                kernel.operands[position].bytes(live) / u64::from(kernel.operands[position].ty.rows.count(live));
            let bytes = |rows: Range<u32>| {
                region.offset + u64::from(rows.start) * row_bytes..region.offset + u64::from(rows.end) * row_bytes
            };
            let Some(rows) = kernel.footprint(position, live, |input| Some(&indices[input].as_ref()?.values)) else {
                self.touch(&access, action.clock, live_range(position), &effect);
                continue;
            };
            for run in rows.chunk_by(|&(row, mode), &next| (row + 1, mode) == next) {
                let (first, mode) = run[0];
                let effect = if mode == declared.mode { &effect } else { &Effect::Read };
                self.touch(
                    &action.access(region, position, mode),
                    action.clock,
                    bytes(first..first + run.len() as u32),
                    effect,
                );
            }
            if let (Reach::Paged { pages, paging }, Mode::Write) = (declared.reach, declared.mode)
                && let [Some(table), Some(sequences), Some(positions), ..] = &indices[pages..]
                && let first = paging.first_page
                && let pool = (first..first.saturating_add(kernel.operands[position].ty.rows.count(live)))
                && let Some((hazard, page)) =
                    misused_page(table, kernel.operands[pages].ty.cols as usize, sequences, positions, &paging, pool)
            {
                let row = page - first;
                self.report(&access, Finding { hazard, range: bytes(row..row + 1), earlier: None });
            }
        }
        if let Some(region) = *scratch {
            self.touch(
                &action.access(region, regions.len(), Mode::Write),
                action.clock,
                region.range(),
                &Effect::Write(None),
            );
        }
    }
}
