//! Offers each backend its matmuls joined with what surrounds them.

use raddle_ir::{
    BinaryOp, Epilogue, Extents, Fusion, Graph, NodeId, Op, Origin, Rewriter, Rows, SegmentKind, TensorId, View,
};

use super::place::Placed;
use crate::error::Error;
use crate::machine::Machine;

/// Replaces groups of nodes on one device with [`Op::FusedMatMul`], wherever the backend accepts.
pub fn fuse(placed: &Placed, machine: &Machine, capacity: Extents) -> Result<Placed, Error> {
    let graph = &placed.graph;
    let mut is_output = vec![false; graph.tensors().len()];
    graph.outputs().iter().for_each(|output| is_output[output.index()] = true);
    let (producers, consumers) = (graph.producers(), graph.consumers());
    let mut finder =
        Finder { placed, graph, producers, consumers, is_output, is_taken: vec![false; placed.devices.len()] };

    let mut anchored: Vec<Option<Group>> = vec![None; placed.devices.len()];
    for (id, _, device) in placed.nodes() {
        let is_accepted = |group: &Group| {
            let (op, inputs) = group.op_and_inputs();
            let kernel = graph.trial_kernel(op, &inputs, capacity, |tensor| placed.home(tensor, device));
            kernel.is_some_and(|kernel| machine.support(device, &kernel).is_some())
        };
        if let Some(group) = finder.offers(id).into_iter().find(is_accepted) {
            group.members().for_each(|member| finder.is_taken[member.index()] = true);
            anchored[group.anchor().index()] = Some(group.clone());
        }
    }

    let (mut rewriter, mut devices) = (Rewriter::new(graph), Vec::new());
    for (id, _, device) in placed.nodes() {
        if let Some(group) = &anchored[id.index()] {
            let (op, inputs) = group.op_and_inputs();
            let (result, mut first_col) = (rewriter.push(&graph[group.segments[0].matmul], op, &inputs)?, 0);
            for old in group.results() {
                rewriter.replace(old.tensor, result.columns(first_col, old.cols));
                first_col += old.cols;
            }
        } else if finder.is_taken[id.index()] {
            continue;
        } else {
            rewriter.keep(id)?;
        }
        devices.push(device);
    }
    let fused = Placed { graph: rewriter.finish()?, devices, homes: placed.homes.clone() };
    // Results that now lie side by side reach their consumers as views, which those were not asked about.
    let is_runnable =
        fused.nodes().all(|(id, _, device)| machine.support(device, &fused.kernel(id, capacity)).is_some());
    Ok(if is_runnable { fused } else { placed.clone() })
}

/// A matmul by a weight, and the bias that follows it.
#[derive(Clone, Copy)]
struct Segment {
    matmul: NodeId,
    matrix: View,
    bias: Option<(NodeId, View)>,
    result: View,
}

#[derive(Clone, Copy)]
struct Norm {
    node: NodeId,
    input: View,
    weight: View,
    eps: f32,
}

/// What follows the segments.
#[derive(Clone)]
struct Ending {
    epilogue: Epilogue,
    nodes: Vec<NodeId>,
    residual: Option<View>,
    result: View,
}

/// Nodes that could become one.
#[derive(Clone)]
struct Group {
    x: View,
    norm: Option<Norm>,
    segments: Vec<Segment>,
    ending: Option<Ending>,
}

impl Group {
    fn members(&self) -> impl Iterator<Item = NodeId> {
        let segments = self.segments.iter().flat_map(|segment| [Some(segment.matmul), segment.bias.map(|bias| bias.0)]);
        let ending = self.ending.iter().flat_map(|ending| ending.nodes.iter().copied());
        segments.chain([self.norm.map(|norm| norm.node)]).flatten().chain(ending)
    }

    /// The member whose place the fused node takes: there its inputs exist, and nothing has used its results yet.
    fn anchor(&self) -> NodeId {
        self.ending.as_ref().and_then(|ending| ending.nodes.last().copied()).unwrap_or(self.segments[0].matmul)
    }

    /// The old results that lie side by side in the new one.
    fn results(&self) -> Vec<View> {
        let segments = || self.segments.iter().map(|segment| segment.result).collect();
        self.ending.as_ref().map_or_else(segments, |ending| vec![ending.result])
    }

    fn op_and_inputs(&self) -> (Op, Vec<View>) {
        let mut inputs = self.norm.map_or(vec![self.x], |norm| vec![norm.input, norm.weight]);
        for segment in &self.segments {
            inputs.push(segment.matrix);
            inputs.extend(segment.bias.map(|bias| bias.1));
        }
        inputs.extend(self.ending.as_ref().and_then(|ending| ending.residual));
        let kind = |segment: &Segment| if segment.bias.is_some() { SegmentKind::Biased } else { SegmentKind::Plain };
        let fusion = Fusion {
            norm: self.norm.map(|norm| norm.eps),
            segments: self.segments.iter().map(kind).collect(),
            epilogue: self.ending.as_ref().map_or(Epilogue::None, |ending| ending.epilogue),
        };
        (Op::FusedMatMul(fusion), inputs)
    }
}

/// Finds groups. A fused node reads its inputs later than its members did, so none of them may be a state.
struct Finder<'a> {
    placed: &'a Placed,
    graph: &'a Graph,
    producers: Vec<Option<NodeId>>,
    consumers: Vec<Vec<NodeId>>,
    is_output: Vec<bool>,
    is_taken: Vec<bool>,
}

impl Finder<'_> {
    /// The groups whose first matmul is `node`, the best first.
    fn offers(&self, node: NodeId) -> Vec<Group> {
        let Some(first) = self.segment(node, node) else { return Vec::new() };
        let x = self.graph[node].inputs[0];
        let others =
            self.consumers[x.tensor.index()].iter().filter(|&&other| other > node && self.graph[other].inputs[0] == x);
        let mut siblings: Vec<Segment> = others.filter_map(|&other| self.segment(other, node)).collect();
        siblings.dedup_by_key(|sibling| sibling.matmul);

        let gate = |(a, b): (Segment, Segment)| Some((vec![a, b], Some(self.gate(a, b)?)));
        let mut shapes =
            Vec::from_iter(siblings.iter().flat_map(|&other| [(first, other), (other, first)]).find_map(gate));
        siblings.insert(0, first);
        if siblings.len() > 1 && siblings.iter().all(|segment| self.stays_local(segment.result.tensor, node)) {
            shapes.push((siblings, None));
        }
        shapes.extend(self.residual(first).map(|ending| (vec![first], Some(ending))));
        shapes.push((vec![first], None));

        let with_and_without_norm = |(segments, ending): (Vec<Segment>, Option<Ending>)| {
            let bare = Group { x, norm: None, segments, ending };
            self.norm(&bare).map(|norm| Group { norm: Some(norm), ..bare.clone() }).into_iter().chain([bare])
        };
        shapes.into_iter().flat_map(with_and_without_norm).filter(|group| group.members().count() > 1).collect()
    }

    fn is_free(&self, node: NodeId, beside: NodeId) -> bool {
        !self.is_taken[node.index()] && self.placed.devices[node.index()] == self.placed.devices[beside.index()]
    }

    fn is_weight(&self, view: View) -> bool {
        matches!(self.graph[view.tensor].origin, Origin::Weight(_))
    }

    fn stays_local(&self, tensor: TensorId, beside: NodeId) -> bool {
        let device = |node: &NodeId| self.placed.devices[node.index()];
        !self.is_output[tensor.index()]
            && self.consumers[tensor.index()].iter().all(|user| device(user) == device(&beside))
    }

    fn result(&self, node: NodeId) -> Option<View> {
        self.graph[node].result.map(|result| self.graph.view(result))
    }

    /// The only use of `value`, if that takes all of it and is free to join `beside`.
    fn only_use(&self, value: View, beside: NodeId) -> Option<NodeId> {
        let &[user] = &self.consumers[value.tensor.index()][..] else { return None };
        let is_whole = self.graph[user].inputs.contains(&value);
        (is_whole && !self.is_output[value.tensor.index()] && self.is_free(user, beside)).then_some(user)
    }

    /// The node that alone uses `value` in `function`, without broadcasting it, and its other operand.
    fn only_binary_use(&self, value: View, function: BinaryOp, beside: NodeId) -> Option<(NodeId, View)> {
        let user = self.only_use(value, beside).filter(|&user| self.graph[user].op == Op::Binary(function))?;
        let other = self.graph[user].inputs.iter().copied().find(|&input| input != value)?;
        (self.graph.view_type(self.result(user)?) == self.graph.view_type(value)).then_some((user, other))
    }

    fn segment(&self, matmul: NodeId, beside: NodeId) -> Option<Segment> {
        let (Op::MatMul, &[x, matrix]) = (&self.graph[matmul].op, &self.graph[matmul].inputs[..]) else { return None };
        (self.is_free(matmul, beside) && self.is_weight(matrix) && !self.graph.is_state(x.tensor)).then_some(())?;
        let is_bias =
            |&(_, other): &(NodeId, View)| self.is_weight(other) && self.graph[other.tensor].ty.rows == Rows::Fixed(1);
        let bias = self.only_binary_use(self.result(matmul)?, BinaryOp::Add, matmul).filter(is_bias);
        Some(Segment { matmul, matrix, bias, result: self.result(bias.map_or(matmul, |bias| bias.0))? })
    }

    fn gate(&self, gate: Segment, up: Segment) -> Option<Ending> {
        let activation = self.only_use(gate.result, gate.matmul)?;
        let function = self.graph[activation].op.activation()?;
        let (product, other) = self.only_binary_use(self.result(activation)?, BinaryOp::Mul, gate.matmul)?;
        (other == up.result && self.only_use(other, gate.matmul).is_some()).then_some(())?;
        let (epilogue, nodes) = (Epilogue::Gate(function), vec![activation, product]);
        Some(Ending { epilogue, nodes, residual: None, result: self.result(product)? })
    }

    fn residual(&self, segment: Segment) -> Option<Ending> {
        let (sum, residual) = self.only_binary_use(segment.result, BinaryOp::Add, segment.matmul)?;
        let ending = Ending {
            epilogue: Epilogue::Residual,
            nodes: vec![sum],
            residual: Some(residual),
            result: self.result(sum)?,
        };
        (!self.graph.is_state(residual.tensor)).then_some(ending)
    }

    /// The norm over whole rows that gives the group's input, if nothing else uses its result.
    fn norm(&self, group: &Group) -> Option<Norm> {
        let node =
            self.producers[group.x.tensor.index()].filter(|&node| self.is_free(node, group.segments[0].matmul))?;
        let (&Op::RmsNorm { eps }, &[input, weight]) = (&self.graph[node].op, &self.graph[node].inputs[..]) else {
            return None;
        };
        let is_private = self.consumers[group.x.tensor.index()].len() == group.segments.len()
            && !self.is_output[group.x.tensor.index()];
        let is_whole = self.result(node) == Some(group.x) && weight.cols == input.cols;
        (is_private && is_whole && self.is_weight(weight) && !self.graph.is_state(input.tensor)).then_some(Norm {
            node,
            input,
            weight,
            eps,
        })
    }
}
