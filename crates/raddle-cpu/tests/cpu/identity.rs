//! For one instruction set, no bit of a result depends on how the work was batched, stored, fused or shared out.

use std::ops::Range;

use bytemuck::cast_slice;
use fastrand::Rng;
use raddle_backend::Device;
use raddle_cpu::Isa;
use raddle_ir::{
    Activation, AttentionFusion, Blob, Builder, DType, DeltaRule, Epilogue, Experts, ExtentId, Extents, Fusion, Graph,
    InputId, Mixture, Op, PAGE_TOKENS, Paging, Pairing, SegmentKind, Sharing, Tensor, TokenPlaces, TokenSlots,
    Weighting,
};
use raddle_sim::Value;

use crate::runner::{Layout, Runner};

const TOKENS: ExtentId = ExtentId::new(0);

fn device(isa: Isa, threads: usize) -> Device {
    Device::new(crate::open(isa, threads).unwrap(), None).unwrap()
}

fn tokens(count: usize) -> Extents {
    Extents::ONES.with(TOKENS, count as u32)
}

/// The bits of the graph's output for `count` tokens, which must all be numbers.
fn output(runner: &Runner, graph: &Graph, count: usize) -> Vec<u32> {
    let tensor = graph.outputs()[0];
    let bits = cast_slice(&runner.buffer(tensor).read(0..graph[tensor].ty.bytes(&tokens(count))).unwrap()).to_vec();
    assert!(bits.iter().all(|&bits| f32::from_bits(bits).is_finite()));
    bits
}

/// Cuts `0..total` into batches of the given sizes in turn.
fn batches(total: usize, sizes: &[usize]) -> impl Iterator<Item = Range<usize>> {
    sizes.iter().cycle().scan(0, move |next, size| {
        let batch = *next..total.min(*next + size);
        *next = batch.end;
        (!batch.is_empty()).then_some(batch)
    })
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Plain,
    Fused,
}

fn random_weight<'g>(g: &'g Builder, rng: &mut Rng, dtype: DType, [rows, cols]: [u32; 2], spread: f32) -> Tensor<'g> {
    let value = Value::random(rng, dtype, rows as usize, cols as usize, spread);
    g.weight("weight", dtype, rows, cols, Blob::new(value.bytes))
}

/// Every prologue and epilogue, on matrices of type `dtype` and one other.
fn projections(dtype: DType, width: u32, form: Form) -> (Graph, InputId) {
    use SegmentKind::{Biased, Plain};
    let (g, mut rng) = (Builder::new(), Rng::with_seed(1));
    let mut weight = |dtype, rows, cols| random_weight(&g, &mut rng, dtype, [rows, cols], 0.1);
    let (input, x) = g.input("x", DType::F32, g.extent("tokens"), width);
    let other = if width.is_multiple_of(32) { DType::Q8_0 } else { DType::BF16 };
    let (a, b, c) = (weight(dtype, 45, width), weight(other, 45, width), weight(dtype, 45, width));
    let (norm, bias) = (weight(DType::F32, 1, width), weight(DType::F32, 1, 45));
    let fused = |norm, segments: &[SegmentKind], epilogue, inputs: &[_]| {
        g.apply(Op::FusedMatMul(Fusion { norm, segments: segments.to_vec(), epilogue }), inputs)
    };
    let (beside, gated): (Tensor<'_>, _) = match form {
        Form::Plain => {
            let normed = x.rms_norm(norm, 1e-5);
            let gated = (normed.matmul(a) + bias).silu() * normed.matmul(c);
            ((normed.matmul(a) + bias).concat(normed.matmul(b)), gated + (x.matmul(c) + bias))
        }
        Form::Fused => {
            let gated = fused(Some(1e-5), &[Biased, Plain], Epilogue::Gate(Activation::Silu), &[x, norm, a, bias, c]);
            let beside = fused(Some(1e-5), &[Biased, Plain], Epilogue::None, &[x, norm, a, bias, b]);
            (beside, fused(None, &[Biased], Epilogue::Residual, &[x, c, bias, gated]))
        }
    };
    g.output(beside.concat(gated));
    (g.finish().unwrap(), input)
}

/// A mixture of five experts, three at a time. Where the type allows, an expert begins in the middle of a strip.
fn mixture(dtype: DType, width: u32, form: Form) -> (Graph, InputId) {
    let (g, mut rng) = (Builder::new(), Rng::with_seed(1));
    let mut weight = |dtype, rows, cols| random_weight(&g, &mut rng, dtype, [rows, cols], 0.1);
    let (input, x) = g.input("x", DType::F32, g.extent("tokens"), width);
    let (hidden, norm) = (37_u32.next_multiple_of(dtype.block_len() as u32), weight(DType::F32, 1, width));
    let (gate, up) = (weight(dtype, 5 * hidden, width), weight(DType::F16, 5 * hidden, width));
    let (down, logits) = (weight(dtype, 5 * width, hidden), x.matmul(weight(DType::F32, 5, width)));
    let (activation, weighting, choices) = (Activation::Silu, Weighting::Chosen, logits.route(3));
    g.output(match form {
        Form::Plain => {
            x.rms_norm(norm, 1e-5).experts(
                Experts { gate, up, down, scales: None, activation, weighting },
                logits,
                choices,
            ) + x
        }
        Form::Fused => {
            let mixture =
                Mixture { activation, weighting, first: 0, held: 5, scaled: false, norm: Some(1e-5), residual: true };
            g.apply(Op::Experts(mixture), &[x, logits, choices, gate, up, down, norm, x])
        }
    });
    (g.finish().unwrap(), input)
}

/// Checks that `total` tokens give the same bits in any batches as one by one.
fn check_batching(build: fn(DType, u32, Form) -> (Graph, InputId), dtype: DType, width: u32, total: usize) {
    let width = width.next_multiple_of(dtype.block_len() as u32);
    let x = Value::random(&mut Rng::with_seed(2), DType::F32, total, width as usize, 1.0).floats();
    for isa in Isa::available() {
        let run = |threads, form, layout, capacity, sizes: &[usize]| {
            let (graph, input) = build(dtype, width, form);
            let mut runner = Runner::new(&device(isa, threads), &graph, tokens(capacity), layout);
            let step = |batch: Range<usize>| {
                let rows = &x[batch.start * width as usize..batch.end * width as usize];
                runner.run(&[(input, cast_slice(rows))], tokens(batch.len()));
                output(&runner, &graph, batch.len())
            };
            batches(total, sizes).flat_map(step).collect::<Vec<_>>()
        };
        let expected = run(1, Form::Plain, Layout::Home, 1, &[1]);
        for (threads, form, layout, capacity, sizes) in [
            (1, Form::Fused, Layout::Home, total, &[total][..]),
            (2, Form::Fused, Layout::File, 80, &[1, 2, 3, 4, 5, 7, 12, 13, 33, 80]),
            (5, Form::Plain, Layout::Deferred, 512, &[6, 8, 11, 23, 141]),
        ] {
            let found = run(threads, form, layout, capacity, sizes);
            assert!(found == expected, "{isa}, {dtype}, {form:?}, {layout:?}, batches of {sizes:?}");
        }
    }
}

#[test]
fn matmuls() {
    DType::WEIGHTS.into_iter().for_each(|dtype| check_batching(projections, dtype, 301, 301));
}

#[test]
fn experts() {
    check_batching(mixture, DType::Q4_K, 256, 100);
    check_batching(mixture, DType::Q5_0, 160, 100);
    // More tokens than are seated at a time, and more for one expert than make a block.
    check_batching(mixture, DType::BF16, 45, 1100);
}

/// So experts round exactly as matmuls do, which is more than a tolerance for their rounding can show.
#[test]
fn a_chosen_expert_is_its_three_matmuls() {
    const SHAPE: [usize; 3] = [4, 256, 40];
    let ([held, width, count], mut rng) = (SHAPE, Rng::with_seed(4));
    let stacks =
        [DType::Q4_K, DType::Q4_K, DType::Q6_K].map(|dtype| Value::random(&mut rng, dtype, held * width, width, 0.06));
    let x = Value::random(&mut rng, DType::F32, count, width, 1.0).bytes;
    let choices: Vec<u32> = (0..count).map(|_| rng.u32(..held as u32)).collect();
    for isa in Isa::available() {
        let run = |expert: Option<usize>| {
            let (g, rows) =
                (Builder::new(), expert.map_or(0..held * width, |expert| expert * width..(expert + 1) * width));
            let [gate, up, down] = stacks.each_ref().map(|stack| {
                let bytes = stack.bytes[rows.start * stack.row_bytes()..rows.end * stack.row_bytes()].to_vec();
                g.weight("matrix", stack.dtype, rows.len() as u32, width as u32, Blob::new(bytes))
            });
            let (input, tensor) = g.input("x", DType::F32, count as u32, width as u32);
            let constant =
                |dtype, cols: usize, bytes| g.weight("routing", dtype, count as u32, cols as u32, Blob::new(bytes));
            g.output(match expert {
                Some(_) => (tensor.matmul(gate).silu() * tensor.matmul(up)).matmul(down),
                None => tensor.experts(
                    Experts {
                        gate,
                        up,
                        down,
                        scales: None,
                        activation: Activation::Silu,
                        weighting: Weighting::Chosen,
                    },
                    constant(DType::F32, held, vec![0u8; 4 * count * held]),
                    constant(DType::U32, 1, cast_slice(&choices).to_vec()),
                ),
            });
            let graph = g.finish().unwrap();
            let mut runner = Runner::new(&device(isa, 3), &graph, Extents::ONES, Layout::Home);
            runner.run(&[(input, &x)], Extents::ONES);
            output(&runner, &graph, count)
        };
        let dense: Vec<_> = (0..held).map(|expert| run(Some(expert))).collect();
        for (token, found) in run(None).chunks(width).enumerate() {
            assert!(found == &dense[choices[token] as usize][token * width..][..width], "{isa}, token {token}");
        }
    }
}

/// Two sequences, of which the first spans several stretches of keys.
const LENGTHS: [usize; 2] = [1100, 150];
const WIDTH: usize = LENGTHS[0].div_ceil(PAGE_TOKENS as usize);

/// Ops with a state, from each token's row of numbers to its result.
type Mixer<'a> = &'a dyn for<'g> Fn(&'g Builder, Tensor<'g>, TokenPlaces<'g>) -> Tensor<'g>;

/// Feeds the `(sequence, position)` pairs of `order` in batches, and gives each one's result, sorted by pair.
fn feed(
    device: &Device,
    cols: u32,
    mixer: Mixer<'_>,
    order: &[(u32, u32)],
    pages: &[u32],
    sizes: &[usize],
) -> Vec<Vec<u32>> {
    let g = Builder::new();
    let count = g.extent("tokens");
    let (qkv_input, qkv) = g.input("qkv", DType::F32, count, cols);
    let (table_input, table) = g.input("pages", DType::U32, 2, WIDTH as u32);
    let (sequences_input, sequences) = g.input("sequences", DType::U32, count, 1);
    let (positions_input, positions) = g.input("positions", DType::U32, count, 1);
    g.output(mixer(&g, qkv, TokenPlaces { pages: table, sequences, positions }));
    let graph = g.finish().unwrap();

    let mut runner = Runner::new(device, &graph, tokens(*sizes.iter().max().unwrap()), Layout::Home);
    let (mut results, consumers) = (Vec::new(), graph.consumers());
    for batch in batches(order.len(), sizes).map(|batch| &order[batch]) {
        let row = |&(sequence, position): &(u32, u32)| {
            let mut rng = Rng::with_seed(u64::from(sequence << 16 | position));
            (0..cols).map(move |_| 4.0 * rng.f32() - 2.0)
        };
        let rows: Vec<f32> = batch.iter().flat_map(row).collect();
        let (sequences, positions): (Vec<u32>, Vec<u32>) = batch.iter().copied().unzip();
        let mut inputs = vec![
            (qkv_input, cast_slice(&rows)),
            (table_input, cast_slice(pages)),
            (sequences_input, cast_slice(&sequences)),
            (positions_input, cast_slice(&positions)),
        ];
        inputs.retain(|(input, _)| !consumers[input.0.index()].is_empty());
        runner.run(&inputs, tokens(batch.len()));
        let bits = output(&runner, &graph, batch.len());
        results.extend(batch.iter().zip(bits.chunks(bits.len() / batch.len()).map(<[u32]>::to_vec)));
    }
    results.sort();
    results.into_iter().map(|(_, bits)| bits).collect()
}

/// `other` on five threads, in any batches and on other pages, gives what `plain` gives a token at a time on one.
fn assert_same_bits(what: &str, cols: u32, plain: Mixer<'_>, other: Mixer<'_>) {
    let sequence = |index: usize| (0..LENGTHS[index] as u32).map(move |position| (index as u32, position));
    let in_turn: Vec<_> = sequence(0).chain(sequence(1)).collect();
    let mut mixed = in_turn.clone();
    mixed.sort_by_key(|&(sequence, position)| (position + 900 * sequence) / 3);
    let pages: Vec<u32> = (0..2 * WIDTH as u32).collect();
    let mut shuffled = pages.clone();
    Rng::with_seed(3).shuffle(&mut shuffled);
    for isa in Isa::available() {
        let (expected, device) = (feed(&device(isa, 1), cols, plain, &in_turn, &pages, &[1]), device(isa, 5));
        for (order, sizes) in [(&in_turn, &[700][..]), (&mixed, &[1, 2, 5, 8, 9, 33, 7])] {
            let found = feed(&device, cols, other, order, &shuffled, sizes);
            assert!(found == expected, "{isa}, {what}, batches of {sizes:?}");
        }
    }
}

fn floats(g: &Builder, rows: u32, cols: u32) -> Tensor<'_> {
    random_weight(g, &mut Rng::with_seed(4), DType::F32, [rows, cols], 0.5)
}

/// Six query heads on two KV heads, with a norm and a rotation of half of each.
fn attend<'g>(g: &'g Builder, row: Tensor<'g>, at: TokenPlaces<'g>, paging: Paging, form: Form) -> Tensor<'g> {
    let (dim, pool) = (paging.head_dim, g.pool("pool", 2 * WIDTH as u32, paging));
    let [q, k, v] = [(0, 6), (6, 2), (8, 2)].map(|(first, heads)| row.columns(first * dim, heads * dim));
    let (table, norm) = (row.columns(0, dim / 4 * 2), floats(g, 1, dim));
    match form {
        Form::Plain => {
            let [q, k] = [q, k].map(|heads| heads.rms_norm(norm, 1e-6).partial_rope(table, Pairing::Halves, dim));
            pool.write(k, v, at).attend(q, at, 2.0)
        }
        Form::Fused => {
            let norms = [Some(1e-6), Some(1e-6), None];
            let op = Op::FusedAttention(AttentionFusion {
                paging,
                scale: 2.0,
                norms,
                rope: Some(Pairing::Halves),
                writes: true,
            });
            g.apply(op, &[q, pool.value(), at.pages, at.sequences, at.positions, k, v, table, norm, norm])
        }
    }
}

#[test]
fn attention() {
    for (head_dim, dtype, window) in [(64, DType::F16, None), (54, DType::F16, Some(100)), (64, DType::Q8_0, Some(700))]
    {
        let paging = Paging { dtype, window, ..Paging::new(2, head_dim) };
        let plain: Mixer<'_> = &|g, row, at| attend(g, row, at, paging, Form::Plain);
        assert_same_bits(&format!("{paging:?}"), 10 * head_dim, plain, &|g, row, at| {
            attend(g, row, at, paging, Form::Fused)
        });
    }
}

#[test]
fn recurrence() {
    let rule = DeltaRule { key_heads: 2, key_dim: 20, value_heads: 4, value_dim: 83, sharing: Sharing::Cyclic };
    let cols = 2 * rule.key_cols() + rule.value_cols();
    let mixer: Mixer<'_> = &|g, row, TokenPlaces { sequences, positions, .. }| {
        let at = TokenSlots { slots: sequences, positions };
        let (_, qkv) = g.state("recent", 2, 3 * cols).convolve(row, floats(g, 4, cols), Some(Activation::Silu), at);
        let rates = g.weight("rates", DType::F32, 2, 4, Blob::from_values(&[-0.1f32; 8]));
        let inputs = [qkv, row.columns(0, 4), row.columns(4, 4)];
        g.state("memory", 2, rule.state_cols()).delta_rule(rule, inputs, rates, at).1
    };
    assert_same_bits("a convolution and a delta rule", cols, mixer, mixer);
}
