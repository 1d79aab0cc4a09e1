//! Times each kernel on the shapes of a 1B model, and prints its arithmetic and memory rates.
//!
//! `cargo bench -p raddle-cpu -- [WORD...]` runs the rows whose names contain any of the words. `RADDLE_ISA` applies.

#[path = "../tests/cpu/runner.rs"]
mod runner;

use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use fastrand::Rng;
use raddle_backend::Device;
use raddle_cpu::{Cpu, CpuOptions};
use raddle_ir::{Blob, Builder, DType, Extents, Graph, InputId, PAGE_TOKENS, TokenPlaces};
use raddle_sim::Value;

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
}

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let device = Device::new(Box::new(Cpu::new(CpuOptions::default()).unwrap()), None).unwrap();
    println!("{}\n{:<36}{:>10}{:>10}{:>8}", device.info().description, "kernel", "µs", "GOP/s", "GB/s");
    let row = |name: String, workload: &dyn Fn() -> Workload| {
        if words.is_empty() || words.iter().any(|word| name.contains(word)) {
            measure(&device, &name, &workload());
        }
    };
    for dtype in DType::WEIGHTS {
        for tokens in [1, 2, 4, 7, 33, 512] {
            row(format!("up {dtype} x{tokens}."), &|| matmuls(dtype, [8192, 2048], tokens, Layout::Home));
        }
        row(format!("down {dtype} x512."), &|| matmuls(dtype, [2048, 8192], 512, Layout::Home));
        row(format!("unpacked {dtype} x1."), &|| matmuls(dtype, [8192, 2048], 1, Layout::File));
    }
    for (dim, depth, tokens) in [(64, 0, 512), (64, 8192, 1), (64, 8192, 128), (128, 8192, 1), (128, 8192, 128)] {
        row(format!("attention {dim} wide at {depth} x{tokens}."), &|| attentions(dim, depth, tokens));
    }
}

/// Prints the best of a few runs.
fn measure(device: &Device, name: &str, Workload { graph, inputs, layout, context }: &Workload) {
    let mut runner = Runner::new(device, graph, Extents::ONES, *layout);
    runner.run(&inputs.iter().map(|(id, bytes)| (*id, &bytes[..])).collect::<Vec<_>>(), Extents::ONES);
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(250) {
        runner.run(&[], Extents::ONES);
        best = best.min(runner.program.spans().unwrap().iter().map(|span| span.time.end - span.time.start).sum());
    }
    let seconds = best.as_secs_f64() / graph.nodes().len() as f64;
    let (_, node) = graph.nodes().next().unwrap();
    let cost = graph.kernel(node, Extents::ONES, |_| None).cost(&Extents::ONES, *context);
    println!(
        "{name:<36}{:>10.1}{:>10.0}{:>8.1}",
        seconds * 1e6,
        cost.operations / seconds / 1e9,
        cost.bytes / seconds / 1e9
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
    }
}

/// 32 query heads on 8 KV heads.
fn attentions(dim: u32, depth: u32, tokens: u32) -> Workload {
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
    let contents =
        Value::random(&mut rng, DType::F16, page_count as usize, (16 * dim * PAGE_TOKENS) as usize, 1.0).bytes;
    for _ in 0..if tokens == 1 { COLD_BYTES / contents.len() as u64 } else { 1 } {
        g.output(g.kv_pool("pool", page_count, 8, dim).attend(queries, at, 0.125));
    }
    let graph = g.finish().unwrap();
    let pools = graph.tensors().filter(|(_, info)| info.ty.dtype == DType::F16);
    inputs.extend(pools.map(|(tensor, _)| (InputId(tensor), contents.clone())));
    Workload { graph, inputs, layout: Layout::Home, context: depth + tokens.div_ceil(2) }
}
