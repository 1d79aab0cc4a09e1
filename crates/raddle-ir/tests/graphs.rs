//! The builder's and the rewriter's checks, and what kernels declare.

use raddle_ir::{
    Activation, AttentionFusion, Blob, Builder, DType, Experts, Extents, Graph, Mode, NodeId, Op, Paging, Rewriter,
    Tensor, TokenPlaces, Weighting,
};

fn floats(g: &Builder, rows: u32, cols: u32) -> Tensor<'_> {
    g.input("x", DType::F32, rows, cols).1
}

fn indices(g: &Builder, rows: u32, cols: u32) -> Tensor<'_> {
    g.input("indices", DType::U32, rows, cols).1
}

#[test]
fn the_first_mistake_comes_out_of_finish_with_its_place() {
    type Mistake = for<'g> fn(&'g Builder) -> Tensor<'g>;
    let mistakes: [(Mistake, &str); 8] = [
        (
            |g| {
                let (x, at) = (floats(g, 1, 80), indices(g, 1, 1));
                let pool = g.pool("pool", 1, Paging { dtype: DType::Q8_0, ..Paging::new(1, 80) });
                pool.attend(x, TokenPlaces { pages: at, sequences: at, positions: at }, 1.0)
            },
            "layer/attention.0(x, pool, indices, indices, indices): heads of 80 cannot be kept as Q8_0",
        ),
        (
            |g| floats(g, 2, 8).matmul(floats(g, 4, 6)).relu() + floats(g, 9, 9),
            "layer/matmul.0(x, x): the matrix must have fixed rows of 8 numbers, but is F32[4, 6]",
        ),
        (
            |g| floats(g, 2, 8) + floats(g, 3, 8),
            "layer/add.0(x, x): the right side must be F32[2, 8], but is F32[3, 8]",
        ),
        (|g| floats(g, 2, 8).columns(0, 4).columns(2, 3), "x: 3 columns from column 2 pass the end of its 4"),
        (|g| g.weight("w", DType::Q4_0, 1, 33, Blob::new(vec![0u8; 18])), "w: the rows of Q4_0[1, 33] are not whole"),
        (|g| g.weight("w", DType::F16, 2, 2, Blob::new(vec![0u8; 7])), "w: F16[2, 2] takes 8 bytes, but 7 were given"),
        (|g| g.kv_pool("pool", 1, 1, 2).value().rows(indices(g, 1, 1)), "layer/get_rows.0(pool, indices): only a KV"),
        (
            |g| {
                let state = g.state("state", 1, 4);
                state.set_rows(floats(g, 1, 4), indices(g, 1, 1));
                state.value().relu()
            },
            "layer/relu.1(state): state has been overwritten",
        ),
    ];
    for (mistake, expected) in mistakes {
        let g = Builder::new();
        g.stage("layer");
        g.output(mistake(&g));
        let message = g.finish().unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn only_what_outputs_and_states_need_is_kept() {
    let g = Builder::new();
    let x = floats(&g, 1, 4);
    let _unused = x.silu().silu();
    g.state("state", 1, 4).set_rows(x + x, indices(&g, 1, 1));
    g.output(x.relu());
    assert_eq!(
        Vec::from_iter(g.finish().unwrap().nodes().map(|(_, node)| node.op.name())),
        ["add", "set_rows", "relu"]
    );
}

#[test]
fn a_rewrite_cannot_make_an_invalid_graph() {
    let g = Builder::new();
    let (other, _) = g.input("other", DType::F32, 1, 4);
    g.output(floats(&g, 2, 4).relu().silu());
    let graph = g.finish().unwrap();
    let [first, second] = [0, 1].map(NodeId::new);
    assert!(Rewriter::new(&graph).keep(second).is_err() && Rewriter::new(&graph).finish().is_err());

    let mut rewriter = Rewriter::new(&graph);
    assert!(rewriter.keep(first).is_ok() && rewriter.keep(first).is_err());
    rewriter.replace(graph[first].result.unwrap(), graph.view(other.0));
    assert!(rewriter.keep(second).is_err());
}

fn kernel(graph: &Graph, node: usize) -> raddle_ir::Kernel {
    graph.kernel(&graph[NodeId::new(node)], Extents::ONES, |_| None)
}

#[test]
fn a_write_touches_each_tokens_page_and_a_read_the_earlier_ones_too() {
    let g = Builder::new();
    let places = TokenPlaces { pages: indices(&g, 2, 3), sequences: indices(&g, 4, 1), positions: indices(&g, 4, 1) };
    let x = floats(&g, 4, 2);
    g.output(g.kv_pool("pool", 8, 1, 2).write(x, x, places).attend(x, places, 1.0));
    let graph = g.finish().unwrap();
    // The last token's sequence does not exist, and page 9 is not in the pool.
    let contents: [&[u32]; 3] = [&[5, 9, 2, 7, 0, 1], &[0, 1, 1, 2], &[130, 64, 65, 0]];
    assert_eq!(kernel(&graph, 0).touched_rows(0, &Extents::ONES, |at| Some(contents[at - 3])), Some(vec![0, 2]));
    assert_eq!(kernel(&graph, 1).touched_rows(1, &Extents::ONES, |at| Some(contents[at - 2])), Some(vec![0, 2, 5, 7]));
    assert_eq!(kernel(&graph, 1).touched_rows(1, &Extents::ONES, |_| None), None);
}

#[test]
fn a_matmul_costs_two_operations_a_product_and_its_bytes_once() {
    let g = Builder::new();
    g.output(floats(&g, 3, 32).matmul(g.weight("w", DType::Q8_0, 5, 32, Blob::new(vec![0u8; 5 * 34]))));
    let cost = kernel(&g.finish().unwrap(), 0).cost(&Extents::ONES, 0);
    assert_eq!((cost.operations, cost.bytes), (2.0 * 3.0 * 5.0 * 32.0, f64::from(3 * 32 * 4 + 5 * 34 + 3 * 5 * 4)));
}

#[test]
fn experts_touch_and_cost_only_what_is_chosen() {
    let g = Builder::new();
    let (gate, down) = (floats(&g, 4 * 3, 8), floats(&g, 4 * 8, 3));
    let experts =
        Experts { gate, up: gate, down, scales: None, activation: Activation::Silu, weighting: Weighting::All };
    g.output(floats(&g, 2, 8).experts(experts, floats(&g, 2, 4), indices(&g, 2, 2)));
    let kernel = kernel(&g.finish().unwrap(), 0);
    assert_eq!(kernel.touched_rows(3, &Extents::ONES, |_| Some(&[3, 1, 1, 4])), Some(vec![3, 4, 5, 9, 10, 11]));
    // Two tokens that each choose half of the experts are expected to miss a quarter.
    assert_eq!(kernel.touched_bytes(5, &Extents::ONES, 0), 0.75 * f64::from(4 * 8 * 3 * 4));
    assert_eq!(kernel.cost(&Extents::ONES, 0).operations, f64::from(2 * 2 * 3 * 2 * 3 * 8));
}

#[test]
fn a_fused_attention_writes_its_tokens_pages_and_reads_only_their_windows() {
    let (g, paging) = (Builder::new(), Paging { window: Some(66), ..Paging::new(1, 2) });
    let (x, column) = (floats(&g, 2, 2), indices(&g, 2, 1));
    let op = Op::FusedAttention(AttentionFusion { paging, scale: 1.0, norms: [None; 3], rope: None, writes: true });
    g.output(g.apply(op, &[x, g.pool("pool", 8, paging).value(), indices(&g, 1, 5), column, column, x, x]));
    let contents: [&[u32]; 3] = [&[0, 7, 2, 5, 1], &[0, 0], &[193, 192]];
    let footprint = kernel(&g.finish().unwrap(), 0).footprint(1, &Extents::ONES, |at| Some(contents[at - 2]));
    assert_eq!(footprint, Some(vec![(2, Mode::Read), (5, Mode::Write), (7, Mode::Read)]));
}
