//! Runs the passes in order.

use std::collections::HashMap;
use std::panic::resume_unwind;

use raddle_ir::{Extents, Graph, MatrixUse, StageId, TensorId};

use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::passes::{
    Placed, Sharded, assign_memory, cut, fuse, insert_copies, insert_syncs, place_seated, prefetch, shard, split,
};
use crate::plan::Plan;
use crate::seat::Seat;
use crate::verify::verify;

/// The device on which each stage should run. Stages past the end of the list prefer the machine's first device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preferences(pub Vec<DeviceId>);

impl Preferences {
    pub(crate) fn of(&self, stage: StageId) -> DeviceId {
        self.0.get(stage.index()).copied().unwrap_or(DeviceId::new(0))
    }

    pub(crate) fn seats(&self, graph: &Graph) -> Vec<Seat> {
        (0..graph.stages().len()).map(|stage| Seat::Loaded(self.of(StageId::new(stage)))).collect()
    }
}

/// A graph placed on a machine, ready to be planned for any size class. It allocates nothing on any device.
///
/// Placement is done once, so that all the plans agree on where weights and states live.
pub struct Planner {
    pub(crate) machine: Machine,
    pub(crate) seats: Vec<Seat>,
    pub(crate) placed: Placed,
    /// The placement in which the GPUs compute the [`Seat::Streamed`] stages, if there are any.
    pub(crate) streaming: Option<Placed>,
    /// [`Graph::matrix_uses`] of the placed graph.
    pub(crate) uses: Vec<Option<MatrixUse>>,
    /// The slabs of each state that was split.
    pub(crate) slabs: HashMap<TensorId, Vec<TensorId>>,
    pub(crate) expected: Vec<Plan>,
    limit: Extents,
}

impl Planner {
    /// Places `graph` so that it can run with up to `limit` rows. [`fit`](crate::fit) chooses the devices for you.
    pub fn new(graph: &Graph, machine: &Machine, preferences: &Preferences, limit: Extents) -> Result<Self, Error> {
        if let Some(unknown) = preferences.0.iter().find(|device| device.index() >= machine.ids().len()) {
            return Err(Error::Usage(format!("a stage prefers {unknown}, which the machine does not have")));
        }
        Self::seated(graph, machine, preferences.seats(graph), limit)
    }

    /// Like [`new`](Self::new), with a seat for each stage. If one is streamed, the planner's
    /// [machine](Self::machine) has that GPU's transfer queue as a further device.
    pub fn seated(graph: &Graph, machine: &Machine, seats: Vec<Seat>, limit: Extents) -> Result<Self, Error> {
        if seats.len() != graph.stages().len() {
            return Err(Error::Usage(format!("{} stages cannot have {} seats", graph.stages().len(), seats.len())));
        } else if let Some(seat) = seats.iter().find(|seat| !seat.exists_in(machine)) {
            return Err(Error::Usage(format!("the machine has no seat {seat:?}")));
        }
        check_capacity(limit, limit)?;
        let strictest = Preferences(seats.iter().map(|seat| seat.large_run_device()).collect());
        let Sharded { graph, slabs } = shard(graph, machine, &strictest)?;
        let (placed, streaming) = place_seated(graph, machine, &seats, limit)?;
        let machine = machine.with_transfer_queues(&Vec::from_iter(placed.pinned.values().copied()))?;
        let uses = placed.graph.matrix_uses();
        Ok(Self { machine, seats, placed, streaming, uses, slabs, expected: Vec::new(), limit })
    }

    /// Plans now for each capacity that a session will prepare. These plans then share their arenas, and count in
    /// the [`footprint`](Self::footprint).
    pub fn expect(&mut self, capacities: &[Extents]) -> Result<(), Error> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let plan_all = |share: &[Extents]| Vec::from_iter(share.iter().map(|&capacity| self.quickest(capacity)));
        self.expected = std::thread::scope(|scope| {
            let shares = capacities.chunks(capacities.len().div_ceil(threads).max(1));
            let threads = Vec::from_iter(shares.map(|share| scope.spawn(move || plan_all(share))));
            let plans = threads.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            plans.collect::<Result<_, _>>()
        })?;
        Ok(())
    }

    /// The verified plan for runs of up to `capacity` rows. It streams weights if the cost model favours that.
    pub fn plan(&self, capacity: Extents) -> Result<Plan, Error> {
        let expected = self.expected.iter().find(|plan| plan.capacity == capacity);
        let plan = expected.cloned().map_or_else(|| self.quickest(capacity), Ok)?;
        verify(&plan, &self.machine)?;
        Ok(plan)
    }

    fn quickest(&self, capacity: Extents) -> Result<Plan, Error> {
        check_capacity(capacity, self.limit)?;
        let plan = self.schedule(&self.placed, capacity)?;
        let Some(streaming) = &self.streaming else { return Ok(plan) };
        let streamed = self.schedule(streaming, capacity)?;
        // States stay where they are in both, so the context does not decide.
        let seconds = |plan: &Plan| self.forecast(plan, &capacity, 1).seconds();
        Ok(if seconds(&streamed) < seconds(&plan) { streamed } else { plan })
    }

    fn schedule(&self, placed: &Placed, capacity: Extents) -> Result<Plan, Error> {
        let machine = &self.machine;
        let fused = fuse(placed, machine, capacity)?;
        let splits = split(&fused, machine);
        let schedule = prefetch(insert_copies(fused, &splits, machine, capacity)?, machine);
        Ok(insert_syncs(cut(assign_memory(schedule, machine), machine)))
    }

    /// The machine.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The seat of each stage.
    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    /// Where each node runs, unless its weights are streamed.
    pub fn placement(&self) -> &Placed {
        &self.placed
    }
}

fn check_capacity(capacity: Extents, limit: Extents) -> Result<(), Error> {
    let problem = || format!("the capacities {:?} must be at least 1 and at most {:?}", capacity.0, limit.0);
    if capacity.fit(&limit) { Ok(()) } else { Err(Error::Usage(problem())) }
}
