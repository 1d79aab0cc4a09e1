//! Cuts each device's nodes into steps, so that nothing waits for more than it needs.

use std::fmt;

use petgraph::Direction;
use petgraph::graph::NodeIndex;
use raddle_ir::NodeId;

use super::clock::Clock;
use super::place::Placed;
use crate::machine::{DeviceId, Machine};
use crate::plan::StepId;

/// Steps, each after those whose results it uses.
#[derive(Clone, Debug)]
pub struct Splits(pub(super) Vec<Split>);

#[derive(Clone, Debug)]
pub(super) struct Split {
    pub(super) device: DeviceId,
    pub(super) nodes: Vec<NodeId>,
    /// The steps that the flow of data alone makes complete before this one starts.
    pub(super) start: Clock,
}

/// One line for each step.
impl fmt::Display for Splits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, split)| {
            let nodes: Vec<String> = split.nodes.iter().map(NodeId::to_string).collect();
            writeln!(f, "{} on {}: {}", StepId::new(index), split.device, nodes.join(" "))
        })
    }
}

/// A step ends right after the last of its device's nodes that a node of another needs, and a new one begins at a node
/// that needs what its device has not waited for yet. So independent branches on different devices run at once.
pub fn split(placed: &Placed, machine: &Machine) -> Splits {
    let flow = placed.graph.dataflow();
    let devices = machine.ids().len();
    let mut splits: Vec<Split> = Vec::new();
    let mut step_of_node: Vec<StepId> = Vec::new();
    let mut clocks = vec![Clock::new(devices); devices];
    let mut open: Vec<Option<StepId>> = vec![None; devices];
    for (id, _, device) in placed.nodes() {
        let foreign = |direction: Direction| {
            let neighbours = flow.neighbors_directed(NodeIndex::new(id.index()), direction);
            neighbours.filter(|neighbour| placed.devices[neighbour.index()] != device)
        };
        let (clock, open) = (&mut clocks[device.index()], &mut open[device.index()]);
        for step in foreign(Direction::Incoming).map(|producer| step_of_node[producer.index()]) {
            let source = &splits[step.index()];
            if !clock.includes(source.device, step) {
                clock.wait_for(source.device, step, &source.start);
                *open = None;
            }
        }
        let step = *open.get_or_insert_with(|| {
            splits.push(Split { device, nodes: Vec::new(), start: clock.clone() });
            StepId::new(splits.len() - 1)
        });
        splits[step.index()].nodes.push(id);
        step_of_node.push(step);
        let needs_later = |user: NodeIndex| {
            let mut sources = flow.neighbors_directed(user, Direction::Incoming);
            sources.any(|source| source.index() > id.index() && placed.devices[source.index()] == device)
        };
        if !foreign(Direction::Outgoing).all(needs_later) {
            *open = None;
        }
    }
    Splits(splits)
}
