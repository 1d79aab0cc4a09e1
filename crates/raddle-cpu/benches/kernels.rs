//! Times each kernel on the shapes of a 1B model, and prints its rates and their share of the measured limit.
//!
//! `cargo bench -p raddle-cpu -- [WORD...]` runs the rows whose names contain any of the words. `RADDLE_ISA` applies.

mod limits;
#[path = "../tests/cpu/runner.rs"]
mod runner;

use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use fastrand::Rng;
use raddle_backend::Device;
use raddle_cpu::{Cpu, CpuOptions};
use raddle_ir::{
    Activation, Blob, Builder, DType, DeltaRule, Experts, Extents, Graph, InputId, PAGE_TOKENS, Paging, Sharing,
    TokenPlaces, TokenSlots, Weighting,
};
use raddle_sim::Value;

use self::limits::Limits;
use self::runner::{Layout, Runner};

/// More than any last-level cache holds, so that a single token's data comes from memory.
const COLD_BYTES: u64 = 256 << 20;

/// A graph whose nodes are all alike, with its inputs.
struct Workload {
    graph: Graph,
    inputs: Vec<(InputId, Vec<u8>)>,
    layout: Layout,
    /// The positions that a token attends to.
    context: u32,
    /// The type of the matrices, which decides the limit on arithmetic.
    dtype: DType,
}

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let cpu = Cpu::new(CpuOptions::default()).unwrap();
    let limits = Limits::new(cpu.isa(), cpu.threads(), COLD_BYTES as usize);
    let device = Device::new(Box::new(cpu), None).unwrap();
    println!("{}", device.info().description);
    println!("{:<36}{:>10}{:>10}{:>8}{:>8}{:>8}{:>10}", "kernel", "µs", "GOP/s", "limit", "GB/s", "limit", "of limit");
    let row = |name: String, workload: &dyn Fn() -> Workload| {
        if words.is_empty() || words.iter().any(|word| name.contains(word)) {
            measure(&device, &limits, &name, &workload());
        }
    };
    for dtype in DType::WEIGHTS {
        for tokens in [1, 2, 4, 7, 12, 16, 33, 512] {
            row(format!("up {dtype} x{tokens}."), &|| matmuls(dtype, [8192, 2048], tokens, Layout::Home));
        }
        row(format!("down {dtype} x512."), &|| matmuls(dtype, [2048, 8192], 512, Layout::Home));
        for tokens in [1, 512] {
            row(format!("unpacked {dtype} x{tokens}."), &|| matmuls(dtype, [8192, 2048], tokens, Layout::File));
            row(format!("experts {dtype} x{tokens}."), &|| mixtures(dtype, tokens, Layout::Home));
            row(format!("unpacked mixture {dtype} x{tokens}."), &|| mixtures(dtype, tokens, Layout::File));
        }
    }
    for dtype in [DType::F16, DType::Q8_0] {
        for dim in [64, 128] {
            for (depth, tokens) in [(0, 512), (8192, 1), (8192, 16), (8192, 128)] {
                let paging = Paging { dtype, ..Paging::new(8, dim) };
                row(format!("attention {dtype} {dim} at {depth} x{tokens}."), &|| attentions(paging, depth, tokens));
            }
        }
    }
    for tokens in [1, 512] {
        row(format!("delta rule x{tokens}."), &|| delta_rules(tokens));
    }
}

/// Prints the best of a few runs. The limit is the time of the arithmetic or of the reading, whichever is longer.
/// It is measured for each row, since a virtual machine's changes from one second to the next.
fn measure(
    device: &Device,
    limits: &Limits,
    name: &str,
    Workload { graph, inputs, layout, context, dtype }: &Workload,
) {
    let mut runner = Runner::new(device, graph, Extents::ONES, *layout);
    runner.run(&inputs.iter().map(|(id, bytes)| (*id, &bytes[..])).collect::<Vec<_>>(), Extents::ONES);
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(100) {
        runner.run(&[], Extents::ONES);
        best = best.min(runner.program.spans().unwrap().iter().map(|span| span.time.end - span.time.start).sum());
    }
    let seconds = best.as_secs_f64() / graph.nodes().len() as f64;
    let (_, node) = graph.nodes().next().unwrap();
    let cost = graph.kernel(node, Extents::ONES, |_| None).cost(&Extents::ONES, *context);
    let (operations, bytes) = (cost.operations / seconds, cost.bytes / seconds);
    let (arithmetic, reads) = (limits.arithmetic(*dtype), limits.reads());
    let share = 100.0 * (operations / arithmetic).max(bytes / reads);
    let [operations, arithmetic, bytes, reads] = [operations, arithmetic, bytes, reads].map(|rate| rate / 1e9);
    println!(
        "{name:<36}{:>10.1}{operations:>10.0}{arithmetic:>8.0}{bytes:>8.1}{reads:>8.1}{share:>9.0}%",
        seconds * 1e6
    );
}

fn numbers(dtype: DType, rows: u32, cols: u32) -> Vec<u8> {
    let row = Value::random(&mut Rng::with_seed(1), dtype, 1, cols as usize, 1.0);
    row.bytes.repeat(rows as usize)
}

fn matmuls(dtype: DType, [rows, cols]: [u32; 2], tokens: u32, layout: Layout) -> Workload {
    let (g, matrix) = (Builder::new(), Blob::new(numbers(dtype, rows, cols)));
    let (input, x) = g.input("x", DType::F32, tokens, cols);
    for _ in 0..if tokens < 64 { COLD_BYTES / matrix.bytes().len() as u64 } else { 2 } {
        g.output(x.matmul(g.weight("matrix", dtype, rows, cols, matrix.clone())));
    }
    Workload {
        graph: g.finish().unwrap(),
        inputs: vec![(input, numbers(DType::F32, tokens, cols))],
        layout,
        context: 0,
        dtype,
    }
}

/// Experts of the size of Qwen3-30B-A3B's. Each token takes 8, and each expert gets a sixteenth of many tokens.
fn mixtures(dtype: DType, tokens: u32, layout: Layout) -> Workload {
    const SHAPE: [u32; 3] = [2048, 768, 8];
    let ([width, hidden, chosen], g) = (SHAPE, Builder::new());
    let held = if tokens == 1 { chosen } else { 16 * chosen };
    let blob = Blob::new(numbers(dtype, held * hidden, width));
    let (x_input, x) = g.input("x", DType::F32, tokens, width);
    let (_, logits) = g.input("logits", DType::F32, tokens, held);
    let (choices_input, choices) = g.input("choices", DType::U32, tokens, chosen);
    for _ in 0..COLD_BYTES.div_ceil(3 * blob.len() as u64) {
        let stack = |rows, cols| g.weight("stack", dtype, held * rows, cols, blob.clone());
        let (gate, up, down) = (stack(hidden, width), stack(hidden, width), stack(width, hidden));
        let experts =
            Experts { gate, up, down, scales: None, activation: Activation::Silu, weighting: Weighting::Chosen };
        g.output(x.experts(experts, logits, choices));
    }
    let choices: Vec<u32> = (0..tokens * chosen).map(|index| index % held).collect();
    let inputs = vec![(x_input, numbers(DType::F32, tokens, width)), (choices_input, cast_slice(&choices).to_vec())];
    Workload { graph: g.finish().unwrap(), inputs, layout, context: 0, dtype }
}

/// 32 query heads.
fn attentions(paging: Paging, depth: u32, tokens: u32) -> Workload {
    let dim = paging.head_dim;
    let (g, mut inputs, mut rng) = (Builder::new(), Vec::new(), Rng::with_seed(1));
    let mut input = |dtype, rows, cols, bytes: &[u8]| {
        let (id, tensor) = g.input("input", dtype, rows, cols);
        inputs.push((id, bytes.to_vec()));
        tensor
    };
    let page_count = (depth + tokens).div_ceil(PAGE_TOKENS);
    let at = TokenPlaces {
        pages: input(DType::U32, 1, page_count, cast_slice(&Vec::from_iter(0..page_count))),
        sequences: input(DType::U32, tokens, 1, cast_slice(&vec![0u32; tokens as usize])),
        positions: input(DType::U32, tokens, 1, cast_slice(&Vec::from_iter(depth..depth + tokens))),
    };
    let queries = input(DType::F32, tokens, 32 * dim, &numbers(DType::F32, tokens, 32 * dim));
    // Halves make sense as codes and as their scales too.
    let contents = Value::random(
        &mut rng,
        DType::F16,
        page_count as usize,
        paging.dtype.bytes(paging.page_cols().into()) as usize / 2,
        1.0,
    )
    .bytes;
    for _ in 0..if tokens == 1 { COLD_BYTES / contents.len() as u64 } else { 1 } {
        g.output(g.pool("pool", page_count, paging).attend(queries, at, 0.125));
    }
    let graph = g.finish().unwrap();
    let pools = graph.tensors().filter(|(_, info)| info.ty.dtype == paging.dtype);
    inputs.extend(pools.map(|(tensor, _)| (InputId(tensor), contents.clone())));
    Workload { graph, inputs, layout: Layout::Home, context: depth + tokens.div_ceil(2), dtype: DType::F32 }
}

/// One sequence through the heads of Qwen3.5.
fn delta_rules(tokens: u32) -> Workload {
    let rule = DeltaRule { key_heads: 16, key_dim: 128, value_heads: 32, value_dim: 128, sharing: Sharing::Cyclic };
    let (g, cols) = (Builder::new(), 2 * rule.key_cols() + rule.value_cols());
    let (input, x) = g.input("x", DType::F32, tokens, cols);
    let column = |value: u32| g.weight("indices", DType::U32, tokens, 1, Blob::new(vec![value; tokens as usize]));
    let (at, gates) = (TokenSlots { slots: column(0), positions: column(1) }, x.columns(0, rule.value_heads));
    let rates =
        g.weight("rates", DType::F32, 2, rule.value_heads, Blob::new(vec![-0.1f32; 2 * rule.value_heads as usize]));
    for _ in 0..if tokens == 1 { COLD_BYTES / u64::from(4 * rule.state_cols()) } else { 1 } {
        g.output(g.state("state", 1, rule.state_cols()).delta_rule(rule, [x, gates, gates], rates, at).1);
    }
    let inputs = vec![(input, numbers(DType::F32, tokens, cols))];
    Workload { graph: g.finish().unwrap(), inputs, layout: Layout::Home, context: 0, dtype: DType::F32 }
}
