//! Replays plans.

mod background;
mod load;
mod residents;
mod ring;
mod run;
mod staging;
mod trace;

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use raddle_backend::{ReadGuard, Timing};
use raddle_ir::{Extents, OutputId, StateId};

use self::background::Background;
use self::load::Backlog;
pub use self::load::{Packing, Progress};
use self::residents::Residents;
use self::ring::{Ring, Slot};
pub use self::run::{Element, Run};
pub(crate) use self::staging::copy;
pub use self::trace::{Trace, TraceEvent};
use crate::error::Error;
use crate::plan::Plan;
use crate::planner::Planner;

raddle_ir::id_type!(
    /// A size class that a session has [prepared](Session::prepare).
    ClassId,
    "class "
);

/// How a session runs.
#[derive(Clone, Copy, Debug)]
pub struct SessionOptions {
    /// The slots in each size class's ring, which is how many of its runs can be under way at once.
    pub slots: usize,
    /// Whether to record a [`Trace`].
    pub timing: Timing,
    /// When weights are put into their home layouts.
    pub packing: Packing,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { slots: 2, timing: Timing::Off, packing: Packing::AtLoad }
    }
}

/// A graph that is loaded on its devices. Runs take effect in the order in which they are submitted.
pub struct Session {
    backgrounds: Vec<Background>,
    backlog: Backlog,
    has_begun: bool,
    rings: Vec<Ring>,
    residents: Arc<Residents>,
    planner: Arc<Planner>,
    options: SessionOptions,
    trace: Option<Trace>,
}

/// A run that was submitted. Its outputs can be read until its ring slot is submitted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    class: ClassId,
    slot: usize,
    /// Unique in the process, so that no other run or session accepts the ticket.
    serial: u64,
    live: Extents,
}

impl Ticket {
    fn new(class: ClassId, slot: usize, live: Extents) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { class, slot, serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed), live }
    }
}

/// The live rows of an output, read in place. While it lives, the session cannot start a run.
pub struct Output<'s>(ReadGuard<'s>);

impl Deref for Output<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Session {
    /// Loads the weights and allocates the states.
    pub fn new(planner: Planner, options: SessionOptions) -> Result<Self, Error> {
        Self::load(planner, options, &mut |_| {})
    }

    /// Like [`new`](Self::new), and tells `progress` of each buffer before it is allocated.
    pub fn load(planner: Planner, options: SessionOptions, progress: &mut dyn FnMut(Progress)) -> Result<Self, Error> {
        if options.slots == 0 {
            return Err(Error::Usage("a ring needs at least one slot".to_owned()));
        }
        let trace = (options.timing == Timing::On).then(Trace::default);
        let (residents, backlog) = load::load(&planner, options.packing, progress)?;
        let (residents, planner, backgrounds, rings) = (Arc::new(residents), Arc::new(planner), Vec::new(), Vec::new());
        Ok(Self { backgrounds, backlog, has_begun: false, rings, residents, planner, options, trace })
    }

    /// Has another thread use the time until the first run for any [deferred](Packing::Deferred) packing. Once that run
    /// has begun, the packing waits for the second as usual, so as not to get ahead of it.
    pub fn pack_in_background(&mut self) {
        if !self.has_begun {
            self.backlog.start();
        }
    }

    /// Finishes any [deferred](Packing::Deferred) packing, so that the runs from here on have their full speed.
    pub fn pack(&mut self) -> Result<(), Error> {
        self.backlog.finish()
    }

    /// The size class for runs of up to `capacity` rows. The first call for a capacity plans, verifies, allocates
    /// and compiles; later ones only look it up.
    pub fn prepare(&mut self, capacity: Extents) -> Result<ClassId, Error> {
        if let Some(class) = self.class(capacity) {
            return Ok(class);
        }
        match self.backgrounds.iter().find_map(|background| background.take(capacity)) {
            Some(ring) => Ok(self.add(ring)),
            // SAFETY: the planner verifies what it returns.
            None => unsafe { self.install(self.planner.plan(capacity)?) },
        }
    }

    /// Starts a thread that does the work of [`prepare`](Self::prepare) for each of `capacities` that is new, in turn.
    /// Runs go on meanwhile, and `prepare` never waits for a class other than its own.
    pub fn prepare_in_background(&mut self, capacities: &[Extents]) {
        let is_ordered = |capacity| self.backgrounds.iter().any(|background| background.has(capacity));
        let new = Vec::from_iter(capacities.iter().copied().filter(|&it| self.class(it).is_none() && !is_ordered(it)));
        if new.is_empty() {
            return;
        }
        let (planner, residents, options) = (self.planner.clone(), self.residents.clone(), self.options);
        let make = move |capacity| Ring::new(planner.plan(capacity)?, planner.machine(), &residents, options);
        self.backgrounds.push(Background::start(new, make));
    }

    /// Makes a size class of a plan that was changed by hand, without verifying it.
    ///
    /// # Safety
    /// The plan's graph, weights and states are those of this session's [`planner`](Self::planner), and it would pass
    /// [`verify`](crate::verify).
    pub unsafe fn install(&mut self, plan: Plan) -> Result<ClassId, Error> {
        Ok(self.add(Ring::new(plan, self.planner.machine(), &self.residents, self.options)?))
    }

    /// The planner that the session was made from.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The plan of every size class so far, in the order of their ids.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.rings.iter().map(|ring| &ring.plan)
    }

    /// Begins a run with `live` rows in the class's next ring slot. It does not wait for earlier runs.
    pub fn begin(&mut self, class: ClassId, live: Extents) -> Result<Run<'_>, Error> {
        let ring =
            self.rings.get_mut(class.index()).ok_or_else(|| Error::Usage(format!("this session has no {class}")))?;
        if !live.fit(&ring.plan.capacity) {
            let capacity = ring.plan.capacity.0;
            return Err(Error::Usage(format!(
                "the row counts {:?} must be at least 1 and at most {capacity:?}",
                live.0
            )));
        }
        if std::mem::replace(&mut self.has_begun, true) {
            self.backlog.start();
        }
        Ok(Run::new(Ticket::new(class, ring.next, live), ring, self.planner.machine(), self.trace.as_mut()))
    }

    /// Sleeps until a run is complete, and gives one of its outputs.
    #[track_caller]
    pub fn read(&self, ticket: Ticket, output: OutputId) -> Result<Output<'_>, Error> {
        let (plan, slot) = self.slot(ticket)?;
        let region =
            plan.outputs.get(output.index()).ok_or_else(|| Error::Usage(format!("the graph has no {output}")))?;
        slot.wait()?;
        let bytes = plan.graph[plan.graph.outputs()[output.index()]].ty.bytes(&ticket.live);
        Ok(Output(slot.buffers[region.buffer.index()].read(region.offset..region.offset + bytes)?))
    }

    /// Sleeps until every run so far is complete.
    pub fn drain(&self) -> Result<(), Error> {
        self.rings.iter().flat_map(|ring| &ring.slots).try_for_each(Slot::wait)
    }

    /// The bytes of some rows of a state, as the runs so far leave them. The order within a KV page is its backend's.
    pub fn snapshot(&self, state: StateId, rows: Range<u32>) -> Result<Vec<u8>, Error> {
        self.residents.snapshot(&self.planner, state, rows)
    }

    /// Puts a [`snapshot`](Self::snapshot) back, from row `first` on, after the runs so far and before later ones.
    pub fn restore(&mut self, state: StateId, first: u32, snapshot: &[u8]) -> Result<(), Error> {
        self.residents.restore(&self.planner, state, first, snapshot)
    }

    /// Waits for every run, and gives what has been recorded since the last call. It is empty under [`Timing::Off`].
    pub fn take_trace(&mut self) -> Result<Trace, Error> {
        let Some(trace) = &mut self.trace else { return Ok(Trace::default()) };
        for Ring { plan, slots, .. } in &mut self.rings {
            slots.iter_mut().try_for_each(|slot| trace.collect(plan, slot))?;
        }
        Ok(std::mem::take(trace))
    }

    fn class(&self, capacity: Extents) -> Option<ClassId> {
        self.rings.iter().position(|ring| ring.plan.capacity == capacity).map(ClassId::new)
    }

    fn add(&mut self, ring: Ring) -> ClassId {
        self.rings.push(ring);
        ClassId::new(self.rings.len() - 1)
    }

    fn slot(&self, ticket: Ticket) -> Result<(&Plan, &Slot), Error> {
        let found =
            self.rings.get(ticket.class.index()).and_then(|ring| Some((&ring.plan, ring.slots.get(ticket.slot)?)));
        found.filter(|(_, slot)| slot.ticket == Some(ticket)).ok_or_else(|| {
            let slots = self.options.slots;
            Error::Usage(format!(
                "the run's slot has been reused: read outputs within {slots} runs of their size class"
            ))
        })
    }
}
