//! Cases for the KV pool. Its layout is the backend's own, so what is written is checked by attending to it.

use raddle_ir::{AttentionOutput, NO_KEYS, Op, PAGE_TOKENS, Paging, Rows, Tensor};

use super::case::{Author, Case, Framing, Tolerance};
use crate::value::Value;

/// For each sequence: the tokens that it has in the pool already, and those that it has in the step.
type Batch = &'static [(u32, u32)];

/// Query heads, KV heads and their width.
type Heads = (u32, u32, u32);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    None,
    /// The step's tokens come in no order.
    Shuffled,
    /// The pool is a slab that holds only some of the pages, and some tokens name no page at all.
    Slab,
    /// Values are in the thousands.
    Outliers,
}

pub(super) fn cases() -> Vec<Case> {
    let shapes: [(Batch, Heads, Framing, Twist); 11] = [
        (&[(0, 1)], (4, 4, 32), Framing::Whole, Twist::None),
        (&[(1300, 1)], (8, 2, 128), Framing::Aligned, Twist::None),
        (&[(64, 1)], (9, 3, 64), Framing::Aligned, Twist::Outliers),
        (&[(63, 1), (0, 1), (200, 3), (128, 1)], (10, 2, 64), Framing::Odd, Twist::None),
        (&[(0, 150)], (8, 2, 64), Framing::Aligned, Twist::None),
        (&[(100, 75)], (2, 1, 128), Framing::Whole, Twist::Outliers),
        (&[(70, 21), (0, 1), (5, 70), (130, 2)], (7, 1, 80), Framing::Odd, Twist::None),
        (&[(10, 30), (90, 25)], (4, 2, 6), Framing::Whole, Twist::Shuffled),
        (&[(3, 20)], (2, 1, 256), Framing::Whole, Twist::None),
        (&[(400, 1)], (4, 2, 64), Framing::Whole, Twist::Slab),
        (&[(200, 40), (0, 5), (60, 20)], (4, 2, 64), Framing::Whole, Twist::Slab),
    ];
    let mut cases = Vec::from(shapes.map(|(batch, heads, framing, twist)| {
        let tokens = batch.iter().map(|&(_, new)| new).sum();
        // Scores of up to ten, from operands in `f16`, move the weights by a few parts in a thousand.
        let tolerance = Tolerance { relative: 6e-3, scale: value_scale(twist) };
        let name = format!("attention of {batch:?}, heads {heads:?}, {framing:?}, {twist:?}");
        Case::new(name, tokens, tolerance, |a| write_and_attend(a, batch, heads, framing, twist))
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

fn value_scale(twist: Twist) -> f32 {
    if twist == Twist::Outliers { 4000.0 } else { 1.0 }
}

fn write_and_attend<'g>(a: &Author<'g>, batch: Batch, heads: Heads, framing: Framing, twist: Twist) -> Tensor<'g> {
    let (heads, kv_heads, head_dim) = heads;
    let width = batch.iter().map(|(old, new)| (old + new).div_ceil(PAGE_TOKENS)).fold(0, u32::max) + 1;
    let mut table: Vec<u32> = (0..batch.len() as u32 * width).collect();
    a.rng.borrow_mut().shuffle(&mut table);
    let (first_page, pages) = if twist == Twist::Slab { (2, table.len() as u32 / 2) } else { (0, table.len() as u32) };
    let table = a.input(a.extent("sequences", batch.len() as u32), Value::from_indices(width as usize, &table));

    let places = |range: fn(u32, u32) -> std::ops::Range<u32>| -> Vec<(u32, u32)> {
        let of_sequence = |(sequence, &(old, new))| range(old, new).map(move |position| (sequence, position));
        (0..).zip(batch).flat_map(of_sequence).collect()
    };
    let (all, mut step) = (places(|old, new| 0..old + new), places(|old, new| old..old + new));
    let history = if twist == Twist::Shuffled {
        a.rng.borrow_mut().shuffle(&mut step);
        // A run with fewer tokens would otherwise attend to positions that nobody wrote.
        all
    } else {
        places(|old, _| 0..old)
    };
    if twist == Twist::Slab && step.len() > 1 {
        step.last_chunk_mut().into_iter().for_each(|last| *last = [(batch.len() as u32, 5), (u32::MAX, u32::MAX)]);
    }

    let paging = Paging { kv_heads, head_dim, first_page };
    let write = |pool: Tensor<'g>, rows: Rows, places: &[(u32, u32)], framing: Framing| {
        let (sequences, positions): (Vec<u32>, Vec<u32>) = places.iter().copied().unzip();
        let (sequences, positions) = (a.indices(rows, &sequences), a.indices(rows, &positions));
        let [keys, values] = [1.0, value_scale(twist)].map(|scale| a.floats(rows, paging.token_cols(), scale, framing));
        (a.g.apply(Op::KvWrite(paging), &[pool, keys, values, table, sequences, positions]), sequences, positions)
    };
    let mut pool = a.g.kv_pool("pool", pages, kv_heads, head_dim).value();
    if !history.is_empty() {
        (pool, ..) = write(pool, Rows::Fixed(history.len() as u32), &history, Framing::Whole);
    }
    let (pool, sequences, positions) = write(pool, a.tokens.into(), &step, framing);
    let output = if twist == Twist::Slab { AttentionOutput::Partial } else { AttentionOutput::Whole };
    let attention = Op::Attention { paging, scale: (head_dim as f32).sqrt().recip(), output };
    a.g.apply(attention, &[a.floats(a.tokens, heads * head_dim, 2.5, framing), pool, table, sequences, positions])
}
