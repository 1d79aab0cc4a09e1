//! Joins matmuls and mixtures of experts with their norm, biases, gate, activation or residual.

use raddle_ir::{BinaryOp, Epilogue, Fusion, Mixture, NodeId, Op, Rows, SegmentKind, View};

use super::Offer;
use super::finder::{Finder, Norm};

/// A matmul by a weight, and the bias that follows it.
#[derive(Clone, Copy)]
struct Segment {
    matmul: NodeId,
    matrix: View,
    bias: Option<(NodeId, View)>,
    result: View,
}

/// What follows the segments.
#[derive(Clone)]
struct Ending {
    epilogue: Epilogue,
    nodes: Vec<NodeId>,
    /// The residual or the factor.
    operand: Option<View>,
    result: View,
}

fn offer(x: View, norm: Option<Norm>, segments: &[Segment], ending: Option<&Ending>) -> Offer {
    let (mut inputs, mut members) = (norm.map_or(vec![x], |norm| vec![norm.input, norm.weight]), Vec::new());
    for segment in segments {
        members.push(segment.matmul);
        members.extend(segment.bias.map(|bias| bias.0));
        inputs.push(segment.matrix);
        inputs.extend(segment.bias.map(|bias| bias.1));
    }
    members.extend(ending.iter().flat_map(|ending| &ending.nodes));
    inputs.extend(ending.and_then(|ending| ending.operand));
    let kind = |segment: &Segment| if segment.bias.is_some() { SegmentKind::Biased } else { SegmentKind::Plain };
    let fusion = Fusion {
        norm: norm.map(|norm| norm.eps),
        segments: segments.iter().map(kind).collect(),
        epilogue: ending.map_or(Epilogue::None, |ending| ending.epilogue),
    };
    let side_by_side = || segments.iter().map(|segment| segment.result).collect();
    Offer {
        op: Op::FusedMatMul(fusion),
        inputs,
        members,
        anchor: ending.and_then(|ending| ending.nodes.last().copied()).unwrap_or(segments[0].matmul),
        results: ending.map_or_else(side_by_side, |ending| vec![ending.result]),
        norm: norm.map(|norm| norm.node),
    }
}

impl Finder<'_> {
    /// The offers whose first matmul is `node`, the best first.
    pub(super) fn matmul_offers(&self, node: NodeId) -> Vec<Offer> {
        let Some(first) = self.segment(node, node) else { return Vec::new() };
        let x = self.graph[node].inputs[0];
        let others = self.consumers(x.tensor).iter().filter(|&&other| other > node && self.graph[other].inputs[0] == x);
        let mut siblings: Vec<Segment> = others.filter_map(|&other| self.segment(other, node)).collect();
        siblings.dedup_by_key(|sibling| sibling.matmul);

        let gate = |(a, b): (Segment, Segment)| Some((vec![a, b], Some(self.gate(a, b)?)));
        let mut shapes =
            Vec::from_iter(siblings.iter().flat_map(|&other| [(first, other), (other, first)]).find_map(gate));
        siblings.insert(0, first);
        if siblings.len() > 1 && siblings.iter().all(|segment| self.stays_local(segment.result.tensor, node)) {
            shapes.push((siblings, None));
        }
        let endings = [self.residual(first.result, node), self.modulation(first), self.activation(first)];
        shapes.extend(endings.into_iter().flatten().map(|ending| (vec![first], Some(ending))));
        shapes.push((vec![first], None));

        let norms = with_and_without(self.row_norm(x, node));
        let offers = shapes
            .iter()
            .flat_map(|(segments, ending)| norms.clone().map(|norm| offer(x, norm, segments, ending.as_ref())));
        offers.filter(is_worthwhile).collect()
    }

    /// The offers for the mixture at `node`, the best first.
    pub(super) fn mixture_offers(&self, node: NodeId, mixture: Mixture) -> Vec<Offer> {
        let plain = &self.graph[node].inputs;
        let is_plain =
            mixture.norm.is_none() && !mixture.residual && !plain.iter().any(|input| self.graph.is_state(input.tensor));
        let Some(result) = self.result(node).filter(|_| is_plain) else { return Vec::new() };
        let offer = |norm: Option<Norm>, ending: Option<&Ending>| {
            let mut inputs = plain.clone();
            inputs[0] = norm.map_or(plain[0], |norm| norm.input);
            inputs.extend(norm.map(|norm| norm.weight).into_iter().chain(ending.and_then(|ending| ending.operand)));
            let members = Vec::from_iter([node].into_iter().chain(ending.map(|ending| ending.nodes[0])));
            Offer {
                op: Op::Experts(Mixture { norm: norm.map(|norm| norm.eps), residual: ending.is_some(), ..mixture }),
                inputs,
                anchor: members[members.len() - 1],
                members,
                results: vec![ending.map_or(result, |ending| ending.result)],
                norm: norm.map(|norm| norm.node),
            }
        };
        let (norms, ending) = (with_and_without(self.row_norm(plain[0], node)), self.residual(result, node));
        let offers =
            with_and_without(ending.as_ref()).flat_map(|ending| norms.clone().map(move |norm| offer(norm, ending)));
        offers.filter(is_worthwhile).collect()
    }

    fn segment(&self, matmul: NodeId, beside: NodeId) -> Option<Segment> {
        let (Op::MatMul, &[x, matrix]) = (&self.graph[matmul].op, &self.graph[matmul].inputs[..]) else { return None };
        (self.is_free(matmul, beside) && self.is_weight(matrix) && !self.graph.is_state(x.tensor)).then_some(())?;
        let is_bias =
            |&(_, other): &(NodeId, View)| self.is_weight(other) && self.graph[other.tensor].ty.rows == Rows::Fixed(1);
        let bias = self.only_binary_use(self.result(matmul)?, BinaryOp::Add, matmul).filter(is_bias);
        Some(Segment { matmul, matrix, bias, result: self.result(bias.map_or(matmul, |bias| bias.0))? })
    }

    fn activation(&self, segment: Segment) -> Option<Ending> {
        let node = self.only_use(segment.result, segment.matmul)?;
        let epilogue = Epilogue::Activate(self.graph[node].op.activation()?);
        Some(Ending { epilogue, nodes: vec![node], operand: None, result: self.result(node)? })
    }

    fn modulation(&self, segment: Segment) -> Option<Ending> {
        let Ending { epilogue: Epilogue::Activate(function), nodes, result, .. } = self.activation(segment)? else {
            return None;
        };
        let (product, factor) = self.only_binary_use(result, BinaryOp::Mul, segment.matmul)?;
        let (epilogue, nodes, result) = (Epilogue::Modulate(function), vec![nodes[0], product], self.result(product)?);
        (!self.graph.is_state(factor.tensor)).then_some(Ending { epilogue, nodes, operand: Some(factor), result })
    }

    /// A modulation whose factor is another segment.
    fn gate(&self, gate: Segment, up: Segment) -> Option<Ending> {
        let ending = self.modulation(gate).filter(|ending| ending.operand == Some(up.result))?;
        let Epilogue::Modulate(function) = ending.epilogue else { return None };
        self.only_use(up.result, gate.matmul)?;
        Some(Ending { epilogue: Epilogue::Gate(function), operand: None, ..ending })
    }

    fn residual(&self, value: View, beside: NodeId) -> Option<Ending> {
        let (sum, residual) = self.only_binary_use(value, BinaryOp::Add, beside)?;
        let ending = Ending {
            epilogue: Epilogue::Residual,
            nodes: vec![sum],
            operand: Some(residual),
            result: self.result(sum)?,
        };
        (!self.graph.is_state(residual.tensor)).then_some(ending)
    }

    /// The norm over whole rows that gives `x`, if all its users are of a kind that could compute it themselves.
    fn row_norm(&self, x: View, beside: NodeId) -> Option<Norm> {
        let norm = self.norm(x, x.cols, beside)?;
        let could_join = |&user: &NodeId| {
            matches!(self.graph[user].op, Op::MatMul | Op::Experts(_)) && self.reads_only_first(user, norm.node)
        };
        self.users(norm.node)?.iter().all(could_join).then_some(norm)
    }
}

fn with_and_without<T: Copy>(part: Option<T>) -> impl Iterator<Item = Option<T>> + Clone {
    part.map(Some).into_iter().chain([None])
}

fn is_worthwhile(offer: &Offer) -> bool {
    offer.members.len() > 1 || offer.norm.is_some()
}
