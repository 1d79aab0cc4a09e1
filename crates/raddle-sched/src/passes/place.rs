//! Gives each node a device, and each weight its layout there.

use std::collections::HashMap;
use std::fmt;

use petgraph::unionfind::UnionFind;
use raddle_ir::{Extents, Graph, HomeLayout, Kernel, MatrixUse, Node, NodeId, Op, TensorId};

use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::planner::Preferences;
use crate::seat::Seat;

/// A graph with a device for every node.
#[derive(Clone, Debug)]
pub struct Placed {
    /// The graph.
    pub graph: Graph,
    /// The device of each node.
    pub devices: Vec<DeviceId>,
    /// The weights that have a home layout on a device.
    pub homes: HashMap<(TensorId, DeviceId), HomeLayout>,
    /// The matrices that lie, in the file's layout, in host memory from which this GPU copies them.
    pub pinned: HashMap<TensorId, DeviceId>,
}

impl Placed {
    /// Each node with its device.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node, DeviceId)> {
        self.graph.nodes().zip(&self.devices).map(|((id, node), &device)| (id, node, device))
    }

    pub(crate) fn home(&self, tensor: TensorId, device: DeviceId) -> Option<HomeLayout> {
        self.homes.get(&(tensor, device)).copied()
    }

    pub(crate) fn kernel(&self, node: NodeId, capacity: Extents) -> Kernel {
        self.graph.kernel(&self.graph[node], capacity, |tensor| self.home(tensor, self.devices[node.index()]))
    }
}

/// One line for each node.
impl fmt::Display for Placed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes().try_for_each(|(_, node, device)| writeln!(f, "{device} {} = {}", node.name, node.op))
    }
}

/// Puts each node on the device that its stage prefers, or else on the first one that can run it with `limit` rows.
///
/// A state never leaves its device, so the nodes that share one move together.
pub fn place(graph: Graph, machine: &Machine, preferences: &Preferences, limit: Extents) -> Result<Placed, Error> {
    let seats = preferences.seats(&graph);
    place_on(graph, machine, &seats, Seat::device, limit)
}

/// The placement for small runs and, if any stage is streamed, that for large ones.
pub(crate) fn place_seated(
    graph: Graph,
    machine: &Machine,
    seats: &[Seat],
    limit: Extents,
) -> Result<(Placed, Option<Placed>), Error> {
    let mut local = place_on(graph, machine, seats, Seat::device, limit)?;
    if seats.iter().all(|seat| seat.device() == seat.large_run_device()) {
        return Ok((local, None));
    }
    let mut streaming = place_on(local.graph.clone(), machine, seats, Seat::large_run_device, limit)?;
    let (graph, uses) = (&local.graph, local.graph.matrix_uses());
    // A matrix is pinned if all its nodes move from the host to one GPU. Any other is loaded where it is used.
    let mut gpus: HashMap<TensorId, Option<DeviceId>> = HashMap::new();
    for ((_, node, small), &large) in local.nodes().zip(&streaming.devices) {
        let moves = seats[node.stage.index()] == Seat::Streamed { host: small, gpu: large };
        for tensor in graph.operands(node) {
            if graph.is_state(tensor) && small != large {
                return Err(Error::Usage(format!("{} has a state, so its weights cannot be streamed", node.name)));
            }
            let is_words = graph[tensor].ty.bytes(&limit).is_multiple_of(4);
            let gpu = (moves && is_words && uses[tensor.index()].is_some()).then_some(large);
            let known = gpus.entry(tensor).or_insert(gpu);
            *known = known.filter(|_| *known == gpu);
        }
    }
    local.pinned = gpus.into_iter().filter_map(|(tensor, gpu)| Some((tensor, gpu?))).collect();
    local.homes.extend(&streaming.homes);
    (streaming.homes, streaming.pinned) = (local.homes.clone(), local.pinned.clone());
    Ok((local, Some(streaming)))
}

fn place_on(
    graph: Graph,
    machine: &Machine,
    seats: &[Seat],
    preferred: fn(Seat) -> DeviceId,
    limit: Extents,
) -> Result<Placed, Error> {
    let uses = graph.matrix_uses();
    let home =
        |tensor: TensorId, device: DeviceId, usage| machine[device].backend().home_layout(&graph[tensor].ty, usage);
    let keeps_rows = |node: &Node, device: DeviceId| {
        let seat = seats[node.stage.index()];
        !matches!(seat, Seat::Loaded(_)) && [seat.device(), seat.large_run_device()].contains(&device)
    };
    let runs = |node: NodeId, device: DeviceId| {
        let usage = |tensor: TensorId| uses[tensor.index()].filter(|_| !keeps_rows(&graph[node], device));
        let kernel = graph.kernel(&graph[node], limit, |tensor| home(tensor, device, usage(tensor)?));
        machine.support(device, &kernel).is_some()
    };
    let mut devices = vec![DeviceId::new(0); graph.nodes().len()];
    for group in groups(&graph) {
        let seat = seats[graph[group[0]].stage.index()];
        let mut candidates = [preferred(seat), seat.device()].into_iter().chain(machine.ids());
        let device = candidates.find(|&device| group.iter().all(|&node| runs(node, device))).ok_or_else(|| {
            let culprit = group.iter().find(|&&node| !runs(node, preferred(seat))).unwrap_or(&group[0]);
            unsupported(&graph, *culprit, machine, machine.ids())
        })?;
        group.iter().for_each(|node| devices[node.index()] = device);
    }

    // A tied embedding is only a table on a device that does not also multiply by it.
    let mut local_uses = HashMap::new();
    for ((_, node), &device) in graph.nodes().zip(&devices).filter(|&((_, node), &device)| !keeps_rows(node, device)) {
        for input in node.inputs.iter().filter(|input| uses[input.tensor.index()].is_some()) {
            let usage = local_uses.entry((input.tensor, device)).or_insert(MatrixUse::Table);
            if !matches!(node.op, Op::GetRows { .. }) {
                *usage = MatrixUse::MatMul;
            }
        }
    }
    let homes = local_uses.into_iter().filter_map(|(key, usage)| Some((key, home(key.0, key.1, usage)?))).collect();
    Ok(Placed { graph, devices, homes, pinned: HashMap::new() })
}

/// The sets of nodes that must be on one device, each in order, by their first nodes.
fn groups(graph: &Graph) -> Vec<Vec<NodeId>> {
    let mut sets = UnionFind::new(graph.nodes().len());
    let mut first_users = HashMap::new();
    for (id, node) in graph.nodes() {
        for state in graph.operands(node).filter(|&tensor| graph.is_state(tensor)) {
            sets.union(id.index(), *first_users.entry(state).or_insert(id.index()));
        }
    }
    let mut groups = vec![Vec::new(); graph.nodes().len()];
    graph.nodes().for_each(|(id, _)| groups[sets.find_mut(id.index())].push(id));
    groups.retain(|group| !group.is_empty());
    groups.sort_unstable_by_key(|group| group[0]);
    groups
}

pub(super) fn unsupported(
    graph: &Graph,
    node: NodeId,
    machine: &Machine,
    tried: impl Iterator<Item = DeviceId>,
) -> Error {
    let types: Vec<String> = graph[node].inputs.iter().map(|&input| graph.view_type(input).to_string()).collect();
    let devices: Vec<&str> = tried.map(|device| machine[device].info().name.as_str()).collect();
    Error::Unsupported { node: format!("{}({})", graph[node].name, types.join(", ")), devices: devices.join(" or ") }
}
