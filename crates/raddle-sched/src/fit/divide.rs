//! Divides a graph's stages into the parts that are worth placing apart.

use raddle_ir::{Graph, Node, Origin, Reach, StageId};

/// What a part mostly does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PartKind {
    /// It has no large weight and no state.
    Glue,
    /// It reads its matrices whole.
    Dense,
    /// It reads only some rows of its matrices in a run, as a table's or the chosen experts'.
    Sparse,
    /// It has a state, as attention does.
    Stateful,
}

/// A stage of a divided graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// The stage of the original graph.
    pub stage: StageId,
    /// What it mostly does.
    pub kind: PartKind,
}

/// The same graph with finer stages. A stage is divided where a single tensor is all that passes on, as between a
/// layer's attention and its feed-forward, and around each node that reads only some rows of a weight.
pub fn divide(graph: &Graph) -> (Graph, Vec<Part>) {
    let uses = graph.matrix_uses();
    let kind = |node: &Node| {
        let inputs = node.inputs.iter().enumerate().map(|(position, input)| match uses[input.tensor.index()] {
            _ if graph.is_state(input.tensor) => PartKind::Stateful,
            Some(_) if node.op.input_access(position).reach != Reach::All => PartKind::Sparse,
            Some(_) => PartKind::Dense,
            None => PartKind::Glue,
        });
        inputs.max().unwrap_or(PartKind::Glue)
    };
    let kinds: Vec<PartKind> = graph.nodes().map(|(_, node)| kind(node)).collect();
    let passing = passing_tensors(graph);

    let (mut parts, mut part_of_node) = (Vec::<Part>::new(), Vec::new());
    for (id, node) in graph.nodes() {
        let (at, kind) = (id.index(), kinds[id.index()]);
        let mut rest = graph.nodes().skip(at).take_while(|(_, later)| later.stage == node.stage);
        // Glue is not worth a hand-over, so it goes with what follows it, or at the end of a stage with what precedes.
        let mut joins = |part: &Part| {
            let is_entwined = passing[at] > 1 && ![part.kind, kind].contains(&PartKind::Sparse);
            part.kind == PartKind::Glue || is_entwined || rest.all(|(later, _)| kinds[later.index()] == PartKind::Glue)
        };
        match parts.last_mut().filter(|part| part.stage == node.stage && joins(part)) {
            Some(part) => part.kind = part.kind.max(kind),
            None => parts.push(Part { stage: node.stage, kind }),
        }
        part_of_node.push(StageId::new(parts.len() - 1));
    }
    let names = parts.iter().map(|part| graph.stages()[part.stage.index()].clone()).collect();
    (graph.restaged(names, |node| part_of_node[node.index()]), parts)
}

/// By node: how many results are computed before it and used by it or after it. One that is computed before the
/// node's stage and outlives that, as a table of angles does, is left out.
fn passing_tensors(graph: &Graph) -> Vec<usize> {
    let (producers, consumers) = (graph.producers(), graph.consumers());
    let mut passing = vec![0; graph.nodes().len()];
    for (tensor, _) in graph.tensors().filter(|(_, info)| matches!(info.origin, Origin::Result)) {
        let (Some(first), Some(&last)) = (producers[tensor.index()], consumers[tensor.index()].last()) else {
            continue;
        };
        for (id, node) in graph.nodes().take(last.index() + 1).skip(first.index() + 1) {
            passing[id.index()] += usize::from([graph[first].stage, graph[last].stage].contains(&node.stage));
        }
    }
    passing
}
