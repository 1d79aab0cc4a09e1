//! Cases for the KV pool. Its layout is the backend's own, so what is written is checked by attending to it.

use raddle_ir::{AttentionFusion, AttentionOutput, DType, NO_KEYS, Op, PAGE_TOKENS, Paging, Pairing, Rows, Tensor};

use super::case::{Author, Case, Framing, Tolerance};
use crate::value::Value;

/// For each sequence: the tokens that it has in the pool already, and those that it has in the step.
type Batch = &'static [(u32, u32)];

/// Query heads, KV heads and their width.
type Heads = (u32, u32, u32);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    /// The step's tokens come in no order.
    Shuffled,
    /// The pool is a slab that holds only some of the pages.
    Slab,
    /// Some tokens name no page at all.
    Strays,
    /// Values are in the thousands.
    Outliers,
    /// Keys are so large that the best score so far is often passed by far.
    Sharp,
    /// The pool is `Q8_0`.
    Bytes,
    /// Tokens attend to this many positions, and nothing before those is ever written.
    Window(u32),
    /// The page table is this many pages wider than it need be.
    Roomy(u32),
    /// The step is one fused op.
    Fused,
    /// That op only attends, to what a plain write has stored.
    Borrowing,
    /// That op normalises this many of the queries, the keys and the values.
    Norms(usize),
    /// That op rotates this many columns of a head.
    Rope(Pairing, u32),
}

pub(super) fn cases() -> Vec<Case> {
    use Framing::{Aligned, Odd, Whole};
    use Pairing::{Halves, Neighbours};
    use Twist::{Borrowing, Bytes, Fused, Norms, Outliers, Roomy, Rope, Sharp, Shuffled, Slab, Strays, Window};
    let shapes: &[(Batch, Heads, Framing, &[Twist])] = &[
        (&[(0, 1)], (4, 4, 32), Whole, &[]),
        (&[(1300, 1)], (8, 2, 128), Aligned, &[]),
        (&[(64, 1)], (9, 3, 64), Aligned, &[Outliers]),
        (&[(63, 1), (0, 1), (200, 3), (128, 1)], (10, 2, 64), Odd, &[]),
        (&[(0, 150)], (8, 2, 64), Aligned, &[]),
        (&[(100, 75)], (2, 1, 128), Whole, &[Outliers]),
        (&[(70, 21), (0, 1), (5, 70), (130, 2)], (7, 1, 80), Odd, &[]),
        (&[(10, 30), (90, 25)], (4, 2, 6), Whole, &[Shuffled]),
        (&[(10, 30), (90, 25)], (3, 1, 16), Whole, &[Shuffled, Window(20)]),
        (&[(3, 20)], (2, 1, 256), Whole, &[]),
        (&[(70, 1)], (2, 1, 512), Whole, &[]),
        (&[(20, 18)], (2, 1, 512), Whole, &[]),
        (&[(1100, 12)], (4, 1, 32), Whole, &[]),
        (&[(1500, 20), (2, 14), (505, 12)], (2, 1, 48), Aligned, &[Roomy(100)]),
        (&[(2600, 40)], (1, 1, 8), Whole, &[]),
        (&[(400, 1)], (4, 2, 64), Whole, &[Slab]),
        (&[(200, 40), (0, 5), (60, 20)], (4, 2, 64), Whole, &[Slab, Strays]),
        (&[(700, 1)], (4, 2, 64), Whole, &[Window(550)]),
        (&[(130, 2), (3, 1), (65, 1)], (4, 2, 6), Odd, &[Window(7)]),
        (&[(201, 90), (0, 30)], (4, 2, 16), Whole, &[Window(45), Strays]),
        (&[(600, 1)], (8, 2, 128), Aligned, &[Bytes]),
        (&[(70, 2), (0, 1)], (3, 1, 96), Odd, &[Bytes, Outliers]),
        (&[(100, 75), (0, 9)], (4, 2, 64), Whole, &[Bytes, Window(90)]),
        (&[(0, 1)], (4, 2, 64), Aligned, &[Fused, Rope(Neighbours, 64)]),
        (&[(64, 1)], (2, 2, 32), Odd, &[Fused, Outliers]),
        (&[(700, 1)], (8, 2, 128), Aligned, &[Fused, Norms(2), Rope(Halves, 128)]),
        (&[(150, 1)], (5, 1, 96), Whole, &[Fused, Bytes, Window(70), Norms(3), Rope(Halves, 32)]),
        (&[(9, 1)], (2, 1, 80), Whole, &[Fused, Window(1), Norms(1), Rope(Neighbours, 24)]),
        (&[(63, 2), (0, 1), (200, 4)], (6, 2, 32), Odd, &[Fused, Strays, Norms(2), Rope(Halves, 32)]),
        (&[(40, 70), (0, 9)], (4, 2, 16), Aligned, &[Fused, Norms(3), Rope(Neighbours, 16)]),
        (&[(90, 33)], (2, 1, 32), Whole, &[Fused, Bytes, Window(50), Norms(2), Rope(Halves, 16)]),
        (&[(300, 4)], (2, 1, 64), Aligned, &[Fused, Norms(2), Rope(Halves, 64)]),
        (&[(126, 5)], (3, 1, 32), Whole, &[]),
        (&[(30, 19)], (2, 1, 256), Aligned, &[Fused, Norms(2), Rope(Halves, 64)]),
        (&[(5, 3)], (2, 1, 10), Odd, &[Fused, Norms(2), Rope(Halves, 6)]),
        (&[(140, 1)], (8, 1, 64), Aligned, &[Fused, Borrowing, Window(100), Norms(1), Rope(Halves, 64)]),
        (&[(10, 21)], (2, 1, 32), Whole, &[Fused, Borrowing, Norms(1), Rope(Halves, 16)]),
        (&[(15, 3), (70, 1), (0, 2)], (5, 1, 64), Whole, &[Fused, Shuffled, Window(17), Bytes]),
        (&[(400, 1)], (12, 1, 48), Whole, &[Slab]),
        (&[(63, 2), (0, 1), (90, 4)], (4, 1, 16), Odd, &[Fused, Strays, Norms(3), Rope(Neighbours, 8)]),
        (&[(150, 1); 18], (32, 8, 16), Whole, &[Fused, Sharp, Outliers]),
        (&[(0, 1)], (4, 1, 64), Whole, &[Fused, Window(1), Norms(2)]),
        (&[(8, 20)], (2, 2, 32), Whole, &[]),
        (&[(8, 19)], (5, 1, 32), Whole, &[]),
    ];
    let mut cases = Vec::from_iter(shapes.iter().map(|&(batch, heads, framing, twists)| {
        let tokens = batch.iter().map(|&(_, new)| new).sum();
        // Scores of up to ten, from operands in `f16`, move the weights by a few parts in a thousand. A number that is
        // halfway between two codes may go to either, which are a hundredth and a half of the scale apart.
        let relative = if twists.contains(&Bytes) { 1.5e-2 } else { 6e-3 };
        let name = format!("attention of {batch:?}, heads {heads:?}, {framing:?}, {twists:?}");
        let tolerance = Tolerance { relative, scale: value_scale(twists) };
        Case::new(name, tokens, tolerance, |a| write_and_attend(a, batch, heads, framing, twists))
    }));
    cases.extend([(1, 128, Framing::Whole), (9, 6, Framing::Odd)].map(|(tokens, head_dim, framing)| {
        Case::new(format!("attention_merge of heads of {head_dim}"), tokens, Tolerance::SINGLE, |a| {
            let part = |log_sums: [f32; 4]| {
                let mut rng = a.rng.borrow_mut().fork();
                let row = |_| {
                    let heads = log_sums.iter().flat_map(|&sum| vec![f32::from(sum != NO_KEYS); head_dim as usize]);
                    heads.map(|weight| weight * (rng.f32() - 0.5)).chain(log_sums).collect::<Vec<_>>()
                };
                a.framed(a.tokens, 4 * (head_dim + 1), &(0..tokens).flat_map(row).collect::<Vec<_>>(), framing)
            };
            let parts = [part([1.5, NO_KEYS, 200.0, NO_KEYS]), part([0.25, -3.0, -90.0, NO_KEYS])];
            a.g.apply(Op::AttentionMerge { head_dim }, &parts)
        })
    }));
    cases
}

fn value_scale(twists: &[Twist]) -> f32 {
    if twists.contains(&Twist::Outliers) { 4000.0 } else { 1.0 }
}

/// The `(sequence, position)` of what is in the pool already, and of the step's tokens.
fn places(a: &Author<'_>, batch: Batch, paging: &Paging, twists: &[Twist]) -> [Vec<(u32, u32)>; 2] {
    let places = |range: &dyn Fn(u32, u32) -> std::ops::Range<u32>| -> Vec<(u32, u32)> {
        let of_sequence = |(sequence, &(old, new))| range(old, new).map(move |position| (sequence, position));
        (0..).zip(batch).flat_map(of_sequence).collect()
    };
    let (mut history, mut step) = (places(&|old, _| paging.window_start(old)..old), places(&|old, new| old..old + new));
    if twists.contains(&Twist::Shuffled) {
        // A run with fewer tokens would otherwise attend to positions that nobody wrote.
        history.extend(&step);
        a.rng.borrow_mut().shuffle(&mut step);
    }
    if twists.contains(&Twist::Strays) {
        step.last_chunk_mut().into_iter().for_each(|last| *last = [(batch.len() as u32, 5), (u32::MAX, u32::MAX)]);
    }
    [history, step]
}

fn write_and_attend<'g>(a: &Author<'g>, batch: Batch, heads: Heads, framing: Framing, twists: &[Twist]) -> Tensor<'g> {
    let ((heads, kv_heads, head_dim), is_slab) = (heads, twists.contains(&Twist::Slab));
    let mut width = batch.iter().map(|(old, new)| (old + new).div_ceil(PAGE_TOKENS)).fold(0, u32::max) + 1;
    let mut paging = Paging { first_page: if is_slab { 2 } else { 0 }, ..Paging::new(kv_heads, head_dim) };
    let (mut norms, mut rope) = ([None; 3], None);
    for &twist in twists {
        match twist {
            Twist::Bytes => paging.dtype = DType::Q8_0,
            Twist::Window(window) => paging.window = Some(window),
            Twist::Roomy(pages) => width += pages,
            Twist::Norms(count) => norms[..count].fill(Some(1e-6)),
            Twist::Rope(pairing, cols) => rope = Some((pairing, cols)),
            _ => {}
        }
    }
    let mut table: Vec<u32> = (0..batch.len() as u32 * width).collect();
    a.rng.borrow_mut().shuffle(&mut table);
    let mut pool = a.g.pool("pool", table.len() as u32 / if is_slab { 2 } else { 1 }, paging).value();
    let table = a.input(a.extent("sequences", batch.len() as u32), Value::from_indices(width as usize, &table));

    let tokens = |rows: Rows, places: &[(u32, u32)], framing: Framing| {
        let (sequences, positions): (Vec<u32>, Vec<u32>) = places.iter().copied().unzip();
        let key_scale = if twists.contains(&Twist::Sharp) { 2.5 } else { 1.0 };
        let [keys, values] =
            [key_scale, value_scale(twists)].map(|scale| a.floats(rows, paging.token_cols(), scale, framing));
        [keys, values, a.indices(rows, &sequences), a.indices(rows, &positions)]
    };
    let write = |pool, [keys, values, sequences, positions]: [Tensor<'g>; 4]| {
        a.g.apply(Op::KvWrite(paging), &[pool, keys, values, table, sequences, positions])
    };
    let [history, step] = places(a, batch, &paging, twists);
    if !history.is_empty() {
        pool = write(pool, tokens(Rows::Fixed(history.len() as u32), &history, Framing::Whole));
    }
    let step @ [keys, values, sequences, positions] = tokens(a.tokens.into(), &step, framing);
    let (queries, scale) = (a.floats(a.tokens, heads * head_dim, 2.5, framing), (head_dim as f32).sqrt().recip());
    let output = if is_slab { AttentionOutput::Partial } else { AttentionOutput::Whole };
    let attend =
        |pool| a.g.apply(Op::Attention { paging, scale, output }, &[queries, pool, table, sequences, positions]);
    if !twists.contains(&Twist::Fused) {
        return attend(write(pool, step));
    }
    let writes = !twists.contains(&Twist::Borrowing);
    let mut inputs = vec![queries, if writes { pool } else { write(pool, step) }, table, sequences, positions];
    inputs.extend([keys, values].into_iter().filter(|_| writes));
    inputs.extend(rope.map(|(_, cols)| a.floats(a.tokens, cols, 0.7, framing)));
    inputs.extend(norms.iter().flatten().map(|_| a.weight(DType::F32, 1, head_dim, 0.9)));
    let fusion = AttentionFusion { paging, scale, norms, rope: rope.map(|(pairing, _)| pairing), writes };
    if !writes {
        return a.g.apply(Op::FusedAttention(fusion), &inputs);
    }
    let (pool, fused) = a.g.update(Op::FusedAttention(fusion), &inputs);
    // A kernel may keep the step's keys in registers, so only a second attention shows what it stored.
    fused.concat(attend(pool))
}
