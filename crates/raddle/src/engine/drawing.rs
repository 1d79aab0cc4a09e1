//! Closes a decoder's loop: the device that has the logits draws a token, and keeps it for the next step.

use raddle_ir::{
    DType, Draw, Graph, GraphError, InputId, Mark, Node, Op, Origin, OutputId, Penalty, Rewriter, TensorId, TensorType,
    View,
};
use raddle_model::DecoderGraph;

/// What a graph that draws tokens has besides a decoder's inputs and output. All but the marks have a row for each row of
/// logits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Drawing {
    /// How to draw.
    pub(super) draws: InputId,
    pub(super) penalties: InputId,
    /// The tokens that each sequence of the step has had.
    pub(super) marks: InputId,
    /// Where to keep the token. A later step names that place as the id [`RECALLED`](raddle_ir::RECALLED) plus this.
    pub(super) places: InputId,
    /// Whether the logits are to reach the host. On a discrete GPU that takes longer than drawing.
    pub(super) wants_logits: InputId,
    pub(super) tokens: OutputId,
}

/// The graph of `io` with a draw at its end, and with `places` places to keep tokens in. Its ids stay as they are.
pub(super) fn with_drawing(io: &DecoderGraph, places: u32) -> Result<(Graph, Drawing), GraphError> {
    let (graph, mut rewriter) = (&io.graph, Rewriter::new(&io.graph));
    let (ids, logits) = (io.token_ids.0, graph.outputs()[io.logits.index()]);
    let words = graph[logits].ty.cols.div_ceil(Mark::PER_WORD);
    let marks = rewriter.declare("marks", TensorType::new(DType::U32, io.sequences, words), Origin::Input)?;
    let mut input = |name, dtype, cols| rewriter.declare(name, TensorType::new(dtype, io.outputs, cols), Origin::Input);
    let draws = input("draws", DType::F32, Draw::COLS as u32)?;
    let penalties = input("penalties", DType::U32, Penalty::COLS as u32)?;
    let (token_places, wants_logits) = (input("token_places", DType::U32, 1)?, input("wants_logits", DType::U32, 1)?);
    let drawn = rewriter.declare("drawn", TensorType::new(DType::F32, places, 1), Origin::State)?;

    let push = |rewriter: &mut Rewriter<'_>, beside: TensorId, op: Op, inputs: &[View]| {
        let (_, neighbour) = graph
            .nodes()
            .find(|(_, node)| graph.operands(node).any(|operand| operand == beside))
            .expect("a decoder reads its ids and computes its logits");
        let name = format!("{}/{}", graph.stages()[neighbour.stage.index()], op.name());
        rewriter.push(&Node { name, ..neighbour.clone() }, op, inputs)
    };
    let recalled = push(&mut rewriter, ids, Op::Recall, &[graph.view(ids), drawn])?;
    rewriter.replace(ids, recalled);
    graph.nodes().try_for_each(|(node, _)| rewriter.keep(node))?;
    let tokens = push(&mut rewriter, logits, Op::Sample, &[graph.view(logits), draws, penalties, marks, drawn])?;
    // These three need no barrier between them. The host gets a copy, so that the device reads only its own memory.
    push(&mut rewriter, logits, Op::SetRows, &[drawn, tokens, token_places])?;
    let tokens = push(&mut rewriter, logits, Op::Concat, &[tokens])?;
    let kept = push(&mut rewriter, logits, Op::KeepRows, &[graph.view(logits), wants_logits])?;
    rewriter.replace(logits, kept);

    let [draws, penalties, marks, places, wants_logits] =
        [draws, penalties, marks, token_places, wants_logits].map(|view| InputId(view.tensor));
    let drawing = Drawing { draws, penalties, marks, places, wants_logits, tokens: rewriter.output(tokens) };
    Ok((rewriter.finish()?, drawing))
}
