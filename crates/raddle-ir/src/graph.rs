//! The graph: tensors, and nodes in an order in which they may run. It is valid by construction.

use std::ops::Index;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use raddle_quant::DType;

use crate::access::{Mode, Reach};
use crate::blob::Blob;
use crate::id_type;
use crate::op::Op;
use crate::tensor::{Extents, Rows, TensorId, TensorType, View};

id_type!(
    /// A node of a graph.
    NodeId,
    "n"
);
id_type!(
    /// A run of nodes that is placed as one, such as a layer.
    StageId,
    "stage "
);
id_type!(
    /// A tensor that the host reads after a run.
    OutputId,
    "output "
);

/// A tensor that the host writes for each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputId(pub TensorId);

/// A tensor that lasts from run to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub TensorId);

/// Where a tensor's contents come from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The host, in every run.
    Input,
    /// These constant bytes, row after row.
    Weight(Blob),
    /// The last version that the previous run left; zeros before the first run.
    State,
    /// A node's result.
    Result,
    /// A node's update in place of this state, whose memory it shares.
    Version(StateId),
}

/// A tensor of a graph.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// For messages; need not be unique.
    pub name: String,
    /// Its type and shape.
    pub ty: TensorType,
    /// Where its contents come from.
    pub origin: Origin,
}

/// One use of an op.
#[derive(Clone, Debug)]
pub struct Node {
    /// For messages: the stage's name, the op and a number.
    pub name: String,
    /// What it computes.
    pub op: Op,
    /// What it reads or updates, in the op's order.
    pub inputs: Vec<View>,
    /// The tensor that it computes.
    pub result: Option<TensorId>,
    /// The new version of the state that it updates.
    pub version: Option<TensorId>,
    /// The stage that it belongs to.
    pub stage: StageId,
}

/// The first mistake made while building a graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct GraphError {
    /// The node or tensor.
    pub place: String,
    /// What was expected and what was found.
    pub problem: String,
}

/// A compute graph. Make one with a [`Builder`](crate::Builder).
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) extents: Vec<String>,
    pub(crate) stages: Vec<String>,
    pub(crate) tensors: Vec<TensorInfo>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<TensorId>,
    /// By tensor: whether it exists after the last node, and no later version has replaced it.
    pub(crate) is_usable: Vec<bool>,
}

impl Graph {
    /// The names of the run-time row counts.
    pub fn extents(&self) -> &[String] {
        &self.extents
    }

    /// The names of the stages.
    pub fn stages(&self) -> &[String] {
        &self.stages
    }

    /// Every tensor, used or not.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (TensorId, &TensorInfo)> {
        self.tensors.iter().enumerate().map(|(index, info)| (TensorId::new(index), info))
    }

    /// Every node, after those that it depends on.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (NodeId, &Node)> + DoubleEndedIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId::new(index), node))
    }

    /// The tensor behind each [`OutputId`]. All are results of nodes.
    pub fn outputs(&self) -> &[TensorId] {
        &self.outputs
    }

    /// All of `tensor`.
    pub fn view(&self, tensor: TensorId) -> View {
        View { tensor, first_col: 0, cols: self[tensor].ty.cols }
    }

    /// The type of what `view` shows.
    pub fn view_type(&self, view: View) -> TensorType {
        TensorType { cols: view.cols, ..self[view.tensor].ty }
    }

    /// The tensor that owns `tensor`'s memory: the state behind a version, and otherwise itself.
    pub fn storage(&self, tensor: TensorId) -> TensorId {
        if let Origin::Version(state) = self[tensor].origin { state.0 } else { tensor }
    }

    /// Whether `tensor` is a state or a version of one.
    pub fn is_state(&self, tensor: TensorId) -> bool {
        matches!(self[tensor].origin, Origin::State | Origin::Version(_))
    }

    /// By tensor, the node that computes it.
    pub fn producers(&self) -> Vec<Option<NodeId>> {
        let mut producers = vec![None; self.tensors.len()];
        for (id, node) in self.nodes() {
            node.result.iter().chain(&node.version).for_each(|tensor| producers[tensor.index()] = Some(id));
        }
        producers
    }

    /// By tensor, the nodes that have it as an input, in order and once for each time.
    pub fn consumers(&self) -> Vec<Vec<NodeId>> {
        let mut consumers = vec![Vec::new(); self.tensors.len()];
        for (id, node) in self.nodes() {
            node.inputs.iter().for_each(|input| consumers[input.tensor.index()].push(id));
        }
        consumers
    }

    /// The flow of data: an edge, weighted with its tensor, from each producer to each consumer. A node's index there
    /// is its index here.
    pub fn dataflow(&self) -> DiGraph<NodeId, TensorId> {
        let producers = self.producers();
        let mut flow = DiGraph::with_capacity(self.nodes.len(), 2 * self.nodes.len());
        for (id, node) in self.nodes() {
            let consumer = flow.add_node(id);
            for input in &node.inputs {
                if let Some(producer) = producers[input.tensor.index()] {
                    flow.add_edge(NodeIndex::new(producer.index()), consumer, input.tensor);
                }
            }
        }
        flow
    }

    /// The same graph with the stages `names`, each node in the one that `stage_of` gives.
    ///
    /// # Panics
    /// If that stage has no name.
    #[must_use]
    pub fn restaged(&self, names: Vec<String>, stage_of: impl Fn(NodeId) -> StageId) -> Self {
        let mut graph = Self { stages: names, ..self.clone() };
        for (index, node) in graph.nodes.iter_mut().enumerate() {
            node.stage = stage_of(NodeId::new(index));
            assert!(node.stage.index() < graph.stages.len(), "{} has no name", node.stage);
        }
        graph
    }

    pub(crate) fn view_types(&self, views: &[View]) -> Vec<TensorType> {
        views.iter().map(|&view| self.view_type(view)).collect()
    }

    /// Adds an input, a weight or a state.
    pub(crate) fn declare(&mut self, name: &str, ty: TensorType, origin: Origin) -> Result<TensorId, GraphError> {
        let problem = match (&origin, ty.rows) {
            (_, Rows::Extent(extent)) if extent.index() >= self.extents.len() => {
                format!("{extent} is not an extent of this graph")
            }
            (Origin::Result | Origin::Version(_), _) | (Origin::Weight(_) | Origin::State, Rows::Extent(_)) => {
                "only inputs, and weights and states with fixed rows, can be declared".to_owned()
            }
            _ if ty.cols == 0 || ty.rows == Rows::Fixed(0) => format!("{ty} is empty"),
            _ if !(ty.cols as usize).is_multiple_of(ty.dtype.block_len()) => {
                format!("the rows of {ty} are not whole blocks of {}", ty.dtype.block_len())
            }
            (Origin::Input, _) if !matches!(ty.dtype, DType::F32 | DType::U32) => {
                format!("an input must be F32 or U32, but is {ty}")
            }
            (Origin::Weight(blob), _) if blob.len() as u64 != ty.bytes(&Extents::ONES) => {
                format!("{ty} takes {} bytes, but {} were given", ty.bytes(&Extents::ONES), blob.len())
            }
            _ => return Ok(self.add_tensor(name.to_owned(), ty, origin)),
        };
        Err(GraphError { place: name.to_owned(), problem })
    }

    fn add_tensor(&mut self, name: String, ty: TensorType, origin: Origin) -> TensorId {
        self.tensors.push(TensorInfo { name, ty, origin });
        self.is_usable.push(true);
        TensorId::new(self.tensors.len() - 1)
    }

    /// Checks a node and appends it.
    pub(crate) fn push(
        &mut self,
        name: String,
        op: Op,
        inputs: Vec<View>,
        stage: StageId,
    ) -> Result<&Node, GraphError> {
        let (result, updated) = self.admit(&name, &op, &inputs)?;
        let result = result.map(|ty| self.add_tensor(name.clone(), ty, Origin::Result));
        let version = updated
            .map(|state| self.add_tensor(self[state].name.clone(), self[state].ty, Origin::Version(StateId(state))));
        self.nodes.push(Node { name, op, inputs, result, version, stage });
        Ok(&self.nodes[self.nodes.len() - 1])
    }

    /// Checks a node that is about to be appended, and spends the version that it updates. Gives the type of its
    /// result and the state that it updates.
    pub(crate) fn admit(
        &mut self,
        name: &str,
        op: &Op,
        inputs: &[View],
    ) -> Result<(Option<TensorType>, Option<TensorId>), GraphError> {
        let checked = (0..inputs.len())
            .try_for_each(|position| self.check_input(op, inputs, position))
            .and_then(|()| op.result_type(&self.view_types(inputs)));
        let result = checked.map_err(|problem| {
            let names: Vec<&str> = inputs.iter().map(|input| self[input.tensor].name.as_str()).collect();
            GraphError { place: format!("{name}({})", names.join(", ")), problem }
        })?;
        let updated = inputs.iter().enumerate().find(|&(position, _)| op.input_access(position).mode == Mode::Write);
        let updated = updated.map(|(_, old)| {
            self.is_usable[old.tensor.index()] = false;
            self.storage(old.tensor)
        });
        Ok((result, updated))
    }

    fn check_input(&self, op: &Op, inputs: &[View], position: usize) -> Result<(), String> {
        let (view, access) = (inputs[position], op.input_access(position));
        let TensorInfo { name, ty, .. } = &self[view.tensor];
        let is_whole = view == self.view(view.tensor);
        let is_pool = self.is_state(view.tensor) && ty.dtype != DType::F32;
        let uses = inputs.iter().filter(|input| input.tensor == view.tensor);
        Err(if view.cols == 0 || view.first_col.saturating_add(view.cols) > ty.cols {
            format!("{} columns from column {} are not a part of {name}, which is {ty}", view.cols, view.first_col)
        } else if !is_whole && ty.dtype != DType::F32 {
            format!("only F32 tensors have views, but {name} is {ty}")
        } else if !self.is_usable[view.tensor.index()] {
            format!("{name} has been overwritten, or is never computed: after an update, use the version that it gave")
        } else if is_pool != matches!(access.reach, Reach::Paged { .. }) {
            format!("only a KV pool has pages, and they are all that it offers, but {name} is used otherwise")
        } else if access.mode == Mode::Write && !(self.is_state(view.tensor) && is_whole && uses.count() == 1) {
            format!("{name} is written in place, so it must be a whole state that is no other input of the node")
        } else {
            return Ok(());
        })
    }

    /// Makes `view` an output, through a copy unless it is all of a node's result.
    pub(crate) fn add_output(&mut self, view: View, stage: StageId) -> Result<OutputId, GraphError> {
        let mut tensor = view.tensor;
        if view != self.view(tensor)
            || !matches!(self[tensor].origin, Origin::Result)
            || !self.is_usable[tensor.index()]
        {
            let name = format!("{}/output.{}", self.stages[stage.index()], self.outputs.len());
            tensor = self.push(name, Op::Concat, vec![view], stage)?.result.unwrap_or(tensor);
        }
        self.outputs.push(tensor);
        Ok(OutputId::new(self.outputs.len() - 1))
    }

    /// Drops the nodes that neither an output nor a state depends on.
    pub(crate) fn prune(&mut self) {
        let (flow, producers) = (self.dataflow(), self.producers());
        let updates = self.nodes().filter(|(_, node)| node.version.is_some()).map(|(id, _)| id);
        let roots = self.outputs.iter().filter_map(|output| producers[output.index()]).chain(updates);
        let mut search = Dfs::empty(Reversed(&flow));
        search.stack.extend(roots.map(|id| NodeIndex::new(id.index())));
        while search.next(Reversed(&flow)).is_some() {}
        let mut needed = (0..).map(|index| search.discovered.contains(index));
        self.nodes.retain(|_| needed.next() == Some(true));
    }
}

impl Index<TensorId> for Graph {
    type Output = TensorInfo;

    fn index(&self, tensor: TensorId) -> &TensorInfo {
        &self.tensors[tensor.index()]
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node.index()]
    }
}
