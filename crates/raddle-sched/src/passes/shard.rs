//! Splits what is too large for one binding: matrices by rows, and KV pools into slabs of pages.

use std::collections::HashMap;

use raddle_ir::{
    AttentionOutput, BinaryOp, Extents, Graph, GraphError, HomeLayout, Node, Op, Origin, Paging, Reach, Rewriter,
    TensorId, TensorType, View,
};

use crate::error::Error;
use crate::machine::Machine;
use crate::planner::Preferences;

/// A graph whose weights and KV pools each fit one binding of the devices that they are meant for.
pub struct Sharded {
    /// The graph. It computes what the original does, up to the rounding of merged attention.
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
    for (tensor, rows_per_part) in oversized(graph, machine, preferences) {
        let declared = declare_parts(&mut rewriter, graph, tensor, rows_per_part)?;
        if graph.is_state(tensor) {
            slabs.insert(tensor, declared.iter().map(|(_, slab)| slab.tensor).collect());
        }
        parts.insert(tensor, declared);
    }
    for (id, node) in graph.nodes() {
        let position = node.inputs.iter().position(|input| parts.contains_key(&graph.storage(input.tensor)));
        match position.and_then(|at| Some((at, parts.get_mut(&graph.storage(node.inputs[at].tensor))?))) {
            Some((position, parts)) => rewrite(&mut rewriter, node, position, parts)?,
            None => rewriter.keep(id)?,
        }
    }
    Ok(Sharded { graph: rewriter.finish()?, slabs })
}

/// The tensors to split, each with the most rows that a part may have.
fn oversized(graph: &Graph, machine: &Machine, preferences: &Preferences) -> Vec<(TensorId, u32)> {
    let uses = graph.matrix_uses();
    let mut most_rows = vec![u32::MAX; uses.len()];
    for (_, node) in graph.nodes() {
        let device = preferences.of(node.stage);
        for (position, input) in node.inputs.iter().enumerate() {
            let tensor = graph.storage(input.tensor);
            let (ty, usage) = (graph[tensor].ty, uses[tensor.index()]);
            if usage.is_some() || matches!(node.op.input_access(position).reach, Reach::Paged { .. }) {
                let home = usage.and_then(|usage| machine[device].backend().home_layout(&ty, usage));
                let layout = home.unwrap_or(HomeLayout { group_rows: 1, group_bytes: ty.row_bytes() });
                let groups = machine.capabilities(device).binding_limit / layout.group_bytes;
                let rows = u32::try_from(groups.saturating_mul(layout.group_rows.into())).unwrap_or(u32::MAX);
                // Parts of no rows mean no split: a matrix that is fused already has to stay whole.
                let rows = if matches!(node.op, Op::FusedMatMul(_)) { 0 } else { rows };
                most_rows[tensor.index()] = most_rows[tensor.index()].min(rows);
            }
        }
    }
    let too_tall = |tensor: TensorId, rows: u32| (1..graph[tensor].ty.rows.count(&Extents::ONES)).contains(&rows);
    graph.tensors().map(|(tensor, _)| tensor).zip(most_rows).filter(|&(tensor, rows)| too_tall(tensor, rows)).collect()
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
