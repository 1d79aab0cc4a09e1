//! Runs the passes in order.

use std::collections::HashMap;

use raddle_ir::{Extents, Graph, StageId, TensorId};

use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::passes::{Placed, Sharded, assign_memory, fuse, insert_copies, insert_syncs, place, shard, split};
use crate::plan::Plan;
use crate::verify::verify;

/// The device on which each stage should run. Stages past the end of the list prefer the machine's first device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preferences(pub Vec<DeviceId>);

impl Preferences {
    pub(crate) fn of(&self, stage: StageId) -> DeviceId {
        self.0.get(stage.index()).copied().unwrap_or(DeviceId::new(0))
    }
}

/// A graph placed on a machine, ready to be planned for any size class. It allocates nothing on any device.
///
/// Placement is done once, so that all the plans agree on where weights and states live.
pub struct Planner {
    pub(crate) machine: Machine,
    pub(crate) placed: Placed,
    /// The slabs of each state that was split.
    pub(crate) slabs: HashMap<TensorId, Vec<TensorId>>,
    limit: Extents,
}

impl Planner {
    /// Places `graph` so that it can run with up to `limit` rows.
    pub fn new(graph: &Graph, machine: &Machine, preferences: &Preferences, limit: Extents) -> Result<Self, Error> {
        if let Some(unknown) = preferences.0.iter().find(|device| device.index() >= machine.ids().len()) {
            return Err(Error::Usage(format!("a stage prefers {unknown}, which the machine does not have")));
        }
        check_capacity(limit, limit)?;
        let Sharded { graph, slabs } = shard(graph, machine, preferences)?;
        Ok(Self { placed: place(graph, machine, preferences, limit)?, machine: machine.clone(), slabs, limit })
    }

    /// The verified plan for runs of up to `capacity` rows.
    pub fn plan(&self, capacity: Extents) -> Result<Plan, Error> {
        check_capacity(capacity, self.limit)?;
        let machine = &self.machine;
        let fused = fuse(&self.placed, machine, capacity)?;
        let splits = split(&fused, machine);
        let schedule = insert_copies(fused, &splits, machine, capacity)?;
        let plan = insert_syncs(assign_memory(schedule, machine));
        verify(&plan, machine)?;
        Ok(plan)
    }

    /// The machine.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Where each node runs.
    pub fn placement(&self) -> &Placed {
        &self.placed
    }
}

fn check_capacity(capacity: Extents, limit: Extents) -> Result<(), Error> {
    let problem = || format!("the capacities {:?} must be at least 1 and at most {:?}", capacity.0, limit.0);
    if capacity.fit(&limit) { Ok(()) } else { Err(Error::Usage(problem())) }
}
