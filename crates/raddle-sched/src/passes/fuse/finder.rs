//! The questions about a graph's neighbourhoods that every fusion asks.

use raddle_ir::{BinaryOp, Graph, NodeId, Op, Origin, TensorId, View};

use crate::passes::place::Placed;

/// Finds offers. A fused node reads its inputs later than its members did, so none of them may be a state.
pub(super) struct Finder<'a> {
    pub(super) graph: &'a Graph,
    placed: &'a Placed,
    producers: Vec<Option<NodeId>>,
    consumers: Vec<Vec<NodeId>>,
    is_output: Vec<bool>,
    is_taken: Vec<bool>,
}

/// An [`Op::RmsNorm`] by a weight.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub(super) node: NodeId,
    pub(super) input: View,
    pub(super) weight: View,
    pub(super) eps: f32,
}

impl<'a> Finder<'a> {
    pub(super) fn new(placed: &'a Placed) -> Self {
        let graph = &placed.graph;
        let mut is_output = vec![false; graph.tensors().len()];
        graph.outputs().iter().for_each(|output| is_output[output.index()] = true);
        let (producers, consumers) = (graph.producers(), graph.consumers());
        Self { graph, placed, producers, consumers, is_output, is_taken: vec![false; placed.devices.len()] }
    }

    pub(super) fn take(&mut self, node: NodeId) {
        self.is_taken[node.index()] = true;
    }

    pub(super) fn is_taken(&self, node: NodeId) -> bool {
        self.is_taken[node.index()]
    }

    pub(super) fn consumers(&self, tensor: TensorId) -> &[NodeId] {
        &self.consumers[tensor.index()]
    }

    /// The nodes that use `node`'s result, unless the host does too.
    pub(super) fn users(&self, node: NodeId) -> Option<&[NodeId]> {
        self.graph[node].result.filter(|result| !self.is_output[result.index()]).map(|result| self.consumers(result))
    }

    /// Whether `user` has the result of `node` as its first input and as no other.
    pub(super) fn reads_only_first(&self, user: NodeId, node: NodeId) -> bool {
        let is_result = |input: &View| Some(input.tensor) == self.graph[node].result;
        self.graph[user].inputs.iter().rposition(is_result) == Some(0)
    }

    /// The node that gives `value`, if that is all of its tensor and the node is free to join `beside`.
    pub(super) fn source(&self, value: View, beside: NodeId) -> Option<NodeId> {
        let node = self.producers[value.tensor.index()]?;
        (value == self.graph.view(value.tensor) && self.is_free(node, beside)).then_some(node)
    }

    /// The norm over groups of `cols` that gives `value`.
    pub(super) fn norm(&self, value: View, cols: u32, beside: NodeId) -> Option<Norm> {
        let node = self.source(value, beside)?;
        let (&Op::RmsNorm { eps }, &[input, weight]) = (&self.graph[node].op, &self.graph[node].inputs[..]) else {
            return None;
        };
        let suits = weight.cols == cols && self.is_weight(weight) && !self.graph.is_state(input.tensor);
        suits.then_some(Norm { node, input, weight, eps })
    }

    pub(super) fn is_free(&self, node: NodeId, beside: NodeId) -> bool {
        !self.is_taken[node.index()] && self.placed.devices[node.index()] == self.placed.devices[beside.index()]
    }

    pub(super) fn is_weight(&self, view: View) -> bool {
        matches!(self.graph[view.tensor].origin, Origin::Weight(_))
    }

    pub(super) fn stays_local(&self, tensor: TensorId, beside: NodeId) -> bool {
        let device = |node: &NodeId| self.placed.devices[node.index()];
        !self.is_output[tensor.index()]
            && self.consumers[tensor.index()].iter().all(|user| device(user) == device(&beside))
    }

    pub(super) fn result(&self, node: NodeId) -> Option<View> {
        self.graph[node].result.map(|result| self.graph.view(result))
    }

    /// The only use of `value`, if that takes all of it and is free to join `beside`.
    pub(super) fn only_use(&self, value: View, beside: NodeId) -> Option<NodeId> {
        let &[user] = &self.consumers[value.tensor.index()][..] else { return None };
        let is_whole = self.graph[user].inputs.contains(&value);
        (is_whole && !self.is_output[value.tensor.index()] && self.is_free(user, beside)).then_some(user)
    }

    /// The node that alone uses `value` in `function`, without broadcasting it, and its other operand.
    pub(super) fn only_binary_use(&self, value: View, function: BinaryOp, beside: NodeId) -> Option<(NodeId, View)> {
        let user = self.only_use(value, beside).filter(|&user| self.graph[user].op == Op::Binary(function))?;
        let other = self.graph[user].inputs.iter().copied().find(|&input| input != value)?;
        (self.graph.view_type(self.result(user)?) == self.graph.view_type(value)).then_some((user, other))
    }
}
