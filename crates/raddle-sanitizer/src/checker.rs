//! Takes each event: keeps track of buffers, and has each access checked against the history of its bytes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use raddle_backend::{Address, BufferKey, Contents, Event, HostAccess, MemoryKind, Usage};
use raddle_ir::Mode;

use crate::access::{Access, Site};
use crate::clocks::{Clock, Clocks};
use crate::imports::Watch;
use crate::report::{Hazard, Report, Summary};
use crate::rules::{Effect, examine, record};
use crate::shadow::{Cell, Shadow, Words};
use crate::wording::Finding;

const MAX_REPORTS: usize = 1000;

/// How many freed buffers keep their names for reports.
const MAX_TOMBSTONES: usize = 256;

/// The largest write whose words are remembered in case they are indices: a page table of 512 full contexts.
const MAX_WORDS_BYTES: usize = 4 << 20;

pub(crate) struct Tracked {
    /// Its name and device.
    pub(crate) title: String,
    pub(crate) address: Address,
    pub(crate) bytes: u64,
    pub(crate) kind: MemoryKind,
    pub(crate) usage: Usage,
    pub(crate) contents: Contents,
}

impl Tracked {
    /// The physical offsets of `range`, as far as it lies in the buffer.
    pub(crate) fn locate(&self, range: &Range<u64>) -> Range<u64> {
        self.address.offset + range.start.min(self.bytes)..self.address.offset + range.end.min(self.bytes)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.locate(&(0..u64::MAX)), other.locate(&(0..u64::MAX)));
        self.address.space == other.address.space && own.start < others.end && others.start < own.end
    }

    /// Whether a backend allocated it. Other buffers are views of memory that the caller may share as it likes.
    fn is_allocated(&self) -> bool {
        matches!(self.contents, Contents::Undefined | Contents::Zeros)
    }
}

#[derive(Default)]
pub(crate) struct Checker {
    pub(crate) clocks: Clocks,
    pub(crate) buffers: BTreeMap<BufferKey, Tracked>,
    pub(crate) shadow: Shadow,
    pub(crate) watches: Vec<Watch>,
    pub(crate) reports: Vec<Report>,
    pub(crate) counts: Summary,
    pub(crate) tombstones: VecDeque<(BufferKey, String)>,
}

impl Checker {
    pub(crate) fn summary(&self) -> Summary {
        let completions: usize = self.clocks.lanes.iter().map(|lane| lane.completions.len()).sum();
        Summary { records: self.shadow.len() + self.buffers.len() + self.watches.len() + completions, ..self.counts }
    }

    pub(crate) fn observe(&mut self, event: &Event<'_>) {
        let start = Instant::now();
        self.check(event);
        self.counts.time += start.elapsed();
    }

    fn check(&mut self, event: &Event<'_>) {
        match *event {
            Event::Opened { queue, info } => self.clocks.open(queue, info),
            Event::Closed { queue } => self.clocks.close(queue),
            Event::Allocated { buffer, queue, spec, kind, address, contents } => {
                let device = self.clocks.device(queue).map_or("", |device| &self.clocks.lanes[device].name);
                let title = format!("buffer {:?} on {device} ({kind:?})", spec.name);
                self.allocate(buffer, Tracked { title, address, bytes: spec.bytes, kind, usage: spec.usage, contents });
            }
            Event::Freed { buffer } => self.free(buffer),
            Event::Guarded(ref access) => self.host_access(access, Site::Guard(access.caller)),
            Event::Unguarded(ref access) => self.host_access(access, Site::Raw(access.caller)),
            Event::LeftStale { buffer, ref range, mode } => {
                let (hazard, duty) = match mode {
                    Mode::Write => (Hazard::MissingFlush, "flush"),
                    Mode::Read => (Hazard::MissingInvalidate, "invalidate"),
                };
                let (access, missing) =
                    (format!("the backend was asked to {duty} all of it"), format!("a {duty} of these bytes"));
                self.add(Report {
                    access,
                    missing,
                    ..self.blank(
                        hazard,
                        buffer,
                        range.clone(),
                        "implement Memory::flush and Memory::invalidate in the backend",
                    )
                });
            }
            Event::Submitted(ref submission) => self.submit(submission),
            Event::HostWaited { queue, value } => {
                self.clocks.host_waited(queue, value);
                self.check_watches();
            }
            Event::PageOwners { table, owners } => {
                let words = self.words(table, 0..4 * owners.len() as u64);
                words.map(|words| words.owners.set(owners.to_vec()));
            }
        }
    }

    fn allocate(&mut self, key: BufferKey, buffer: Tracked) {
        self.counts.buffers += 1;
        let twin = self
            .buffers
            .values()
            .find(|other| other.overlaps(&buffer) && other.is_allocated() && buffer.is_allocated());
        let earlier = twin.map(|twin| format!("allocation of {}, which is still alive", twin.title));
        let fresh = Cell { is_defined: buffer.contents != Contents::Undefined, ..Cell::default() };
        let bytes = buffer.bytes;
        self.shadow.cover(buffer.address.space, buffer.locate(&(0..bytes)), &fresh);
        self.buffers.insert(key, buffer);
        if earlier.is_some() {
            let blank = self.blank(Hazard::Alias, key, 0..bytes, "fix the backend's allocator, or its Memory::address");
            self.add(Report {
                access: "allocation".to_owned(),
                earlier,
                missing: "memory of its own".to_owned(),
                ..blank
            });
        }
    }

    fn free(&mut self, key: BufferKey) {
        let access = Access { epoch: self.clocks.host_action(), mode: Mode::Write, buffer: key, site: Site::Free };
        self.touch(&access, &self.clocks.host.clone(), 0..u64::MAX, &Effect::Free);
        self.watches.retain(|watch| watch.access.buffer != key);
        let Some(freed) = self.buffers.remove(&key) else { return };
        let mut shared: Vec<Range<u64>> = self
            .buffers
            .values()
            .filter(|other| other.overlaps(&freed))
            .map(|other| other.locate(&(0..u64::MAX)))
            .collect();
        shared.sort_unstable_by_key(|range| range.start);
        let Range { mut start, end } = freed.locate(&(0..u64::MAX));
        for kept in shared.into_iter().chain(std::iter::once(end..end)) {
            self.shadow.uncover(freed.address.space, start..kept.start.max(start));
            start = start.max(kept.end);
        }
        self.tombstones.truncate(MAX_TOMBSTONES - 1);
        self.tombstones.push_front((key, freed.title));
    }

    fn host_access(&mut self, host: &HostAccess<'_>, site: Site) {
        self.counts.host_accesses += 1;
        let is_guarded = matches!(site, Site::Guard(_));
        let access = Access { epoch: self.clocks.host_action(), mode: host.mode, buffer: host.buffer, site };
        let Some(buffer) = self.buffers.get(&host.buffer) else {
            return self
                .report(&access, Finding { hazard: Hazard::UseAfterFree, range: host.range.clone(), earlier: None });
        };
        let (clock, publishes) = (self.clocks.host.clone(), is_guarded && buffer.kind == MemoryKind::HostNonCoherent);
        let publish = |checker: &mut Self, host_writes: bool| {
            if publishes {
                checker.touch(
                    &Access { mode: Mode::Read, ..access.clone() },
                    &clock,
                    0..u64::MAX,
                    &Effect::Publish { host_writes },
                );
            }
        };
        if host.mode == Mode::Read {
            publish(self, false);
            self.touch(&access, &clock, host.range.clone(), &Effect::Read);
        } else {
            let is_kept = (1..=MAX_WORDS_BYTES).contains(&host.written.len());
            let values = || host.written.chunks_exact(4).map(bytemuck::pod_read_unaligned).collect();
            let words = is_kept.then(|| Arc::new(Words { values: values(), owners: Default::default() }));
            self.touch(&access, &clock, host.range.clone(), &Effect::Write(words));
            publish(self, true);
        }
    }

    /// The words in `range` of a buffer, if they are known.
    pub(crate) fn words(&mut self, key: BufferKey, range: Range<u64>) -> Option<Arc<Words>> {
        let buffer = self.buffers.get(&key)?;
        self.shadow.words(buffer.address.space, buffer.locate(&range))
    }

    /// Checks an access to `range` of its buffer by an actor who knows `clock`, and records it.
    pub(crate) fn touch(&mut self, access: &Access, clock: &Clock, range: Range<u64>, effect: &Effect) {
        let Some(buffer) = self.buffers.get(&access.buffer) else { return };
        self.counts.accesses += 1;
        let (physical, clocks) = (buffer.locate(&range), &self.clocks);
        let (base, start) = (buffer.address.offset, physical.start);
        let mut finding = None;
        self.shadow.visit(buffer.address.space, physical.clone(), |bytes, cell| {
            if let (None, Some((hazard, earlier))) = (&finding, examine(cell, access, clock, effect, buffer, clocks)) {
                finding =
                    Some(Finding { hazard, range: bytes.start - base..bytes.end - base, earlier: earlier.cloned() });
            }
            record(cell, access, effect, start, buffer, clocks);
        });
        if !self.watches.is_empty() || buffer.contents == Contents::Imported {
            self.update_watches(access, physical, effect);
        }
        if let Some(finding) = finding {
            self.report(access, finding);
        }
    }

    pub(crate) fn add(&mut self, report: Report) {
        self.counts.hazards += 1;
        if self.reports.len() < MAX_REPORTS {
            self.reports.push(report);
        }
    }
}
