//! What fusing and sharding make of a whole layer, with QK norms, a second reader of its pool and a mixture of experts.

use fastrand::Rng;
use raddle_ir::{Activation, Builder, DType, Experts, Extents, Graph, InputId, Pairing, TokenPlaces, Weighting};
use raddle_sched::Planner;
use raddle_sim::{Interpreter, SimOptions, Value};

use crate::machines::{open, prefer};
use crate::passes::weight;

fn layer() -> (Graph, Vec<(InputId, Value)>) {
    let (g, mut inputs) = (Builder::new(), Vec::new());
    let mut input = |value: Value| {
        let (id, tensor) = g.input("input", value.dtype, value.rows() as u32, value.cols as u32);
        inputs.push((id, value));
        tensor
    };
    let x = input(Value::random(&mut Rng::with_seed(1), DType::F32, 3, 8, 1.0));
    let [pages, sequences, positions] = [&[0][..], &[0; 3], &[0, 1, 2]].map(|rows| input(Value::from_indices(1, rows)));
    let (at, weight) = (TokenPlaces { pages, sequences, positions }, |name, rows, cols| weight(&g, name, rows, cols));

    let (table, normal) = (positions.rope_table(weight("frequencies", 1, 2)), x.rms_norm(weight("norm", 1, 8), 1e-5));
    let [q, k, v] = [("q", 8), ("k", 4), ("v", 4)].map(|(name, rows)| normal.matmul(weight(name, rows, 8)));
    let [q, k] = [(q, "q norm"), (k, "k norm")]
        .map(|(heads, name)| heads.rms_norm(weight(name, 1, 4), 1e-5).rope(table, Pairing::Halves));
    let pool = g.kv_pool("pool", 1, 1, 4).write(k, v, at);
    let x = x + pool.attend(q, at, 0.5).matmul(weight("out", 8, 8));
    let again = pool.attend(x.rms_norm(weight("second q norm", 1, 4), 1e-5).rope(table, Pairing::Halves), at, 0.5);
    let x = (x + again.rms_norm(weight("norm after", 1, 8), 1e-5)) * weight("scale", 1, 8);
    let x = x.matmul(weight("widen", 8, 8)).silu().matmul(weight("modulate", 8, 8)).silu() * x;

    let normal = x.rms_norm(weight("second norm", 1, 8), 1e-5);
    let (gate, up, down) = (weight("gate", 5 * 16, 8), weight("up", 5 * 16, 8), weight("down", 5 * 8, 16));
    let experts = Experts { gate, up, down, scales: None, activation: Activation::Silu, weighting: Weighting::Chosen };
    let logits = normal.matmul(weight("router", 5, 8));
    g.output(x + normal.experts(experts, logits, logits.route(3)));
    (g.finish().unwrap(), inputs)
}

/// The ops of the layer's plan for `device`, and the largest change that those make to its result.
fn planned(device: SimOptions) -> (String, f32) {
    let (graph, inputs) = layer();
    let planner = Planner::new(&graph, &open([device]).0, &prefer([0]), Extents::ONES).unwrap();
    let fused = planner.plan(Extents::ONES).unwrap().graph;
    let [expected, found] = [&graph, &fused].map(|graph| Interpreter::new(graph).run(&inputs)[0].floats());
    let change = expected.iter().zip(found).map(|(expected, found)| (expected - found).abs()).fold(0.0, f32::max);
    (Vec::from_iter(fused.nodes().map(|(_, node)| node.op.name())).join(" "), change)
}

#[test]
fn no_norm_rotation_write_activation_or_sum_is_left_on_its_own() {
    let attention = "fused_matmul fused_attention fused_matmul fused_attention fused_norm fused_matmul fused_matmul";
    let expected = format!("rope_table {attention} fused_matmul route fused_experts");
    assert_eq!(planned(SimOptions::host("sim")), (expected, 0.0));
}

#[test]
fn a_backend_that_declines_keeps_the_plain_ops_and_the_norm_that_they_need() {
    let lacks = vec!["fused_attention", "fused_experts", "fused_norm"];
    let attention = "fused_matmul rms_norm rope rms_norm rope kv_write attention fused_matmul";
    let again = "rms_norm rope attention rms_norm add mul fused_matmul fused_matmul";
    let expected = format!("rope_table {attention} {again} rms_norm fused_matmul route experts add");
    assert_eq!(planned(SimOptions { lacks, ..SimOptions::host("sim") }), (expected, 0.0));
}

#[test]
fn a_mixture_past_the_binding_limit_is_split_by_experts() {
    let mut small = SimOptions::host("sim");
    small.capabilities.binding_limit = 1024;
    let (ops, change) = planned(small);
    assert_eq!(ops.matches("experts").count(), 3, "{ops}");
    assert!(change < 1e-6, "{change}");
}
