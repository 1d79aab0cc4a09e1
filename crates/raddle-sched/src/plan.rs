//! The plan: which device runs what, where each byte lives, and what waits for what.

use raddle_backend::{Command, Dispatch, Region, Relay, Usage};
use raddle_ir::{Extents, Graph, HomeLayout, InputId, NodeId, TensorId};

use crate::machine::DeviceId;

raddle_ir::id_type!(
    /// A step's place in its plan.
    StepId,
    "s"
);

/// Everything about running a graph with up to some number of rows, as plain data.
///
/// Runs overlap without waiting for each other. That is sound because memory is of three sorts: constant; private
/// to one queue, which runs its steps in order; or in a ring slot, which a run has to itself. A transfer queue may
/// write to its device's arenas between two of that device's steps, since it waits for the one and the other waits
/// for it.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The graph after sharding and fusion.
    pub graph: Graph,
    /// The most rows that a run may have.
    pub capacity: Extents,
    /// The name of each device.
    pub devices: Vec<String>,
    /// What each [`BufferId`](raddle_backend::BufferId) stands for.
    pub buffers: Vec<PlannedBuffer>,
    /// Where the host writes each input: once for each device that reads it.
    pub inputs: Vec<(InputId, Region)>,
    /// The submissions, in the order in which they are queued.
    pub steps: Vec<Step>,
    /// Where the host reads each output, once every step is complete.
    pub outputs: Vec<Region>,
}

/// A buffer of a plan.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedBuffer {
    /// For messages.
    pub name: String,
    /// The device that allocates it.
    pub device: DeviceId,
    /// What it is for.
    pub usage: Usage,
    /// Its size.
    pub bytes: u64,
    /// What it holds, and so for how long.
    pub holds: Holds,
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// A weight, in this layout or else in rows. All plans of a session share it.
    Weight(TensorId, Option<HomeLayout>),
    /// A state. All plans of a session share it.
    State(TensorId),
    /// Tensors that live within one run on one queue. All runs share it, even those of other plans.
    Arena,
    /// Tensors that pass between the host and a device, or between devices. Each ring slot has its own.
    Slot,
}

/// One submission to one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The device.
    pub device: DeviceId,
    /// Earlier steps of the same run that must be complete first.
    pub waits: Vec<StepId>,
    /// What the host does after the waits.
    pub relays: Vec<Relay>,
    /// What the device does after that, and after its earlier steps.
    pub commands: Vec<Command>,
    /// The node of each dispatch among the commands, in order.
    pub nodes: Vec<NodeId>,
}

impl Step {
    pub(crate) fn on(device: DeviceId) -> Self {
        Self { device, waits: Vec::new(), relays: Vec::new(), commands: Vec::new(), nodes: Vec::new() }
    }

    /// The dispatches among the commands.
    pub fn dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.commands.iter().filter_map(|command| if let Command::Dispatch(it) = command { Some(it) } else { None })
    }
}

impl Plan {
    /// The dispatches that `device` runs.
    pub fn dispatches_on(&self, device: DeviceId) -> impl Iterator<Item = &Dispatch> {
        self.steps.iter().filter(move |step| step.device == device).flat_map(Step::dispatches)
    }

    /// The total size of `device`'s buffers of the sort that `is_counted` picks.
    pub fn bytes_on(&self, device: DeviceId, is_counted: impl Fn(Holds) -> bool) -> u64 {
        let counted = self.buffers.iter().filter(|buffer| buffer.device == device && is_counted(buffer.holds));
        counted.map(|buffer| buffer.bytes).sum()
    }
}
