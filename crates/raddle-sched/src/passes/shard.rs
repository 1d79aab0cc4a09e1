//! Splits what is too large for one binding: matrices by rows, mixtures by experts, and KV pools into slabs of pages.

use std::collections::HashMap;

use raddle_ir::{
    AttentionOutput, BinaryOp, Extents, Graph, GraphError, HomeLayout, MatrixUse, Mixture, Node, Op, Origin, Paging,
    Reach, Rewriter, TensorId, TensorType, View,
};

use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::planner::Preferences;

/// A graph whose weights and KV pools each fit one binding of the devices that they are meant for.
pub struct Sharded {
    /// The graph. It computes what the original does, up to the rounding of merged attention and of the
    /// sums over experts.
    pub graph: Graph,
    /// The slabs of each pool that was split, in order.
    pub slabs: HashMap<TensorId, Vec<TensorId>>,
}

/// A part of a split tensor: the number of its first row, and its current version.
type Part = (u32, View);

/// Splits the weights and KV pools of `graph` that pass a binding limit.
pub fn shard(graph: &Graph, machine: &Machine, preferences: &Preferences) -> Result<Sharded, Error> {
    let mut rewriter = Rewriter::new(graph);
    let mut parts: HashMap<TensorId, Vec<Part>> = HashMap::new();
    let mut slabs = HashMap::new();
    let uses = graph.matrix_uses();
    for (tensor, rows_per_part) in oversized(graph, machine, preferences, &uses) {
        let declared = declare_parts(&mut rewriter, graph, tensor, rows_per_part)?;
        if graph.is_state(tensor) {
            slabs.insert(tensor, declared.iter().map(|(_, slab)| slab.tensor).collect());
        }
        parts.insert(tensor, declared);
    }
    for (id, node) in graph.nodes() {
        if let Op::Experts(mixture) = node.op {
            match most_experts(graph, node, &mixture, machine, preferences.of(node.stage), &uses) {
                Some(most) => split_experts(&mut rewriter, graph, node, mixture, most)?,
                None => rewriter.keep(id)?,
            }
            continue;
        }
        let position = node.inputs.iter().position(|input| parts.contains_key(&graph.storage(input.tensor)));
        match position.and_then(|at| Some((at, parts.get_mut(&graph.storage(node.inputs[at].tensor))?))) {
            Some((position, parts)) => rewrite(&mut rewriter, node, position, parts)?,
            None => rewriter.keep(id)?,
        }
    }
    Ok(Sharded { graph: rewriter.finish()?, slabs })
}

/// The tensors to split, each with the most rows that a part may have.
fn oversized(
    graph: &Graph,
    machine: &Machine,
    preferences: &Preferences,
    uses: &[Option<MatrixUse>],
) -> Vec<(TensorId, u32)> {
    let mut most_rows = vec![u32::MAX; uses.len()];
    for (_, node) in graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Experts(_))) {
        let device = preferences.of(node.stage);
        for (position, input) in node.inputs.iter().enumerate() {
            let tensor = graph.storage(input.tensor);
            let (ty, usage) = (graph[tensor].ty, uses[tensor.index()]);
            if usage.is_some() || matches!(node.op.input_access(position).reach, Reach::Paged { .. }) {
                let rows = binding_rows(&ty, usage, machine, device);
                // Parts of no rows mean no split: a matrix that is fused already has to stay whole.
                let rows = if matches!(node.op, Op::FusedMatMul(_)) { 0 } else { rows };
                most_rows[tensor.index()] = most_rows[tensor.index()].min(rows);
            }
        }
    }
    let too_tall = |tensor: TensorId, rows: u32| (1..graph[tensor].ty.rows.count(&Extents::ONES)).contains(&rows);
    graph.tensors().map(|(tensor, _)| tensor).zip(most_rows).filter(|&(tensor, rows)| too_tall(tensor, rows)).collect()
}

/// How many rows of a tensor fit one binding of `device`.
fn binding_rows(ty: &TensorType, usage: Option<MatrixUse>, machine: &Machine, device: DeviceId) -> u32 {
    let home = usage.and_then(|usage| machine[device].backend().home_layout(ty, usage));
    let layout = home.unwrap_or(HomeLayout { group_rows: 1, group_bytes: ty.row_bytes() });
    let groups = machine.capabilities(device).binding_limit / layout.group_bytes;
    u32::try_from(groups.saturating_mul(layout.group_rows.into())).unwrap_or(u32::MAX)
}

/// The most experts that a part of a mixture may have, if it must be split and can be.
fn most_experts(
    graph: &Graph,
    node: &Node,
    mixture: &Mixture,
    machine: &Machine,
    device: DeviceId,
    uses: &[Option<MatrixUse>],
) -> Option<u32> {
    let mut most = mixture.held;
    for tensor in Mixture::MATRICES.map(|position| node.inputs[position].tensor) {
        let ty = &graph[tensor].ty;
        let height = ty.rows.count(&Extents::ONES) / mixture.held;
        most = most.min(binding_rows(ty, Some(uses[tensor.index()]?), machine, device) / height);
    }
    (!mixture.residual && (1..mixture.held).contains(&most)).then_some(most)
}

/// Replaces a mixture with the sum of parts of up to `most` experts.
fn split_experts(
    rewriter: &mut Rewriter,
    graph: &Graph,
    node: &Node,
    mixture: Mixture,
    most: u32,
) -> Result<(), GraphError> {
    let mut stacks = Vec::new();
    for tensor in Mixture::MATRICES.map(|position| node.inputs[position].tensor) {
        let height = graph[tensor].ty.rows.count(&Extents::ONES) / mixture.held;
        stacks.push(declare_parts(rewriter, graph, tensor, most * height)?);
    }
    let (mut inputs, mut sum) = (node.inputs.clone(), None);
    for (index, start) in (0..mixture.held).step_by(most as usize).enumerate() {
        Mixture::MATRICES.into_iter().zip(&stacks).for_each(|(position, parts)| inputs[position] = parts[index].1);
        let part = Mixture { first: mixture.first + start, held: most.min(mixture.held - start), ..mixture };
        let term = rewriter.push(node, Op::Experts(part), &inputs)?;
        sum = Some(sum.map_or(Ok(term), |sum| rewriter.push(node, Op::Binary(BinaryOp::Add), &[sum, term]))?);
    }
    node.result.zip(sum).into_iter().for_each(|(old, sum)| rewriter.replace(old, sum));
    Ok(())
}

fn declare_parts(rewriter: &mut Rewriter, graph: &Graph, tensor: TensorId, most: u32) -> Result<Vec<Part>, GraphError> {
    let info = &graph[tensor];
    let (rows, row_bytes) = (info.ty.rows.count(&Extents::ONES), info.ty.row_bytes() as usize);
    let declare = |first: u32| {
        let end = rows.min(first.saturating_add(most));
        let origin = match &info.origin {
            Origin::Weight(blob) => {
                blob.slice(first as usize * row_bytes..end as usize * row_bytes).map(Origin::Weight)
            }
            _ => None,
        };
        let ty = TensorType::new(info.ty.dtype, end - first, info.ty.cols);
        Ok((first, rewriter.declare(&format!("{}[{first}..{end}]", info.name), ty, origin.unwrap_or(Origin::State))?))
    };
    (0..rows).step_by(most as usize).map(declare).collect()
}

/// Applies `node` to each part of its input at `position`, and combines the results.
fn rewrite(rewriter: &mut Rewriter, node: &Node, position: usize, parts: &mut [Part]) -> Result<(), GraphError> {
    let mut results = Vec::new();
    for (start, part) in parts {
        let slab = |paging: Paging| Paging { first_page: paging.first_page.saturating_add(*start), ..paging };
        let op = match node.op {
            Op::GetRows { first } => Op::GetRows { first: first.saturating_add(*start) },
            Op::KvWrite(paging) => Op::KvWrite(slab(paging)),
            Op::Attention { paging, scale, .. } => {
                Op::Attention { paging: slab(paging), scale, output: AttentionOutput::Partial }
            }
            _ => node.op.clone(),
        };
        let mut inputs = node.inputs.clone();
        inputs[position] = *part;
        let result = rewriter.push(node, op, &inputs)?;
        if node.version.is_some() { *part = result } else { results.push(result) }
    }
    let Some(old) = node.result else { return Ok(()) };
    let mut fold =
        |op: Op| results[1..].iter().try_fold(results[0], |sum, &next| rewriter.push(node, op.clone(), &[sum, next]));
    let combined = match node.op {
        // Each index hits at most one part, and the others give zeros.
        Op::GetRows { .. } => fold(Op::Binary(BinaryOp::Add))?,
        Op::Attention { paging, .. } => fold(Op::AttentionMerge { head_dim: paging.head_dim })?,
        _ => rewriter.push(node, Op::Concat, &results)?,
    };
    rewriter.replace(old, combined.columns(0, rewriter.graph()[old].ty.cols));
    Ok(())
}
