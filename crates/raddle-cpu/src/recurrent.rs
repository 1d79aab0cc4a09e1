//! The recurrent ops. A task takes every token in order through some columns, so no batching changes a bit.

use std::ops::Range;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{Activation, DeltaRule, Extents};

use crate::math::{activate, dot, load_some, prefetch_later_row, store_some, sum_of_squares};
use crate::memory::{Shared, cells};
use crate::pool::Pool;
use crate::rows::grain;
use crate::simd::{Simd, vectorized, with_tile};

/// The columns of a convolution that are worked on together.
const CONV_COLS: usize = 256;

/// The operands that every recurrent op has.
struct Recurrence<'a> {
    state: &'a HostOperand,
    slots: &'a HostOperand,
    positions: &'a HostOperand,
    out: &'a HostOperand,
    live: &'a Extents,
}

impl<'a> Recurrence<'a> {
    fn new(dispatch: &'a HostDispatch, live: &'a Extents) -> Self {
        let [state, .., slots, positions, out] = &dispatch.operands[..] else { unreachable!("the shape rule holds") };
        Self { state, slots, positions, out, live }
    }

    /// Some columns of a token's state, cleared if it starts a sequence, and some of its result. A token with no slot
    /// gets zeros, and needs nothing more.
    ///
    /// # Safety
    /// The memory is alive, nothing writes the indices, and no other thread touches these columns.
    #[inline(always)]
    unsafe fn step(&self, token: usize, state: Range<usize>, out: Range<usize>) -> Option<[&'a mut [f32]; 2]> {
        // SAFETY: the caller's promise.
        unsafe {
            let out = Shared::tensor(self.out).get_mut(cells(self.out, token, out));
            let slot = self.slots.row::<u32>(token)[0] as usize;
            if slot >= self.state.rows(self.live) {
                out.fill(0.0);
                return None;
            }
            let state = Shared::tensor(self.state).get_mut(cells(self.state, slot, state));
            if self.positions.row::<u32>(token)[0] == 0 {
                state.fill(0.0);
            }
            Some([state, out])
        }
    }
}

/// Runs an [`Op::CausalConv`](raddle_ir::Op::CausalConv). The state holds each run of columns' rows together.
///
/// # Safety
/// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
pub(crate) unsafe fn convolve<S: Simd>(
    simd: S,
    pool: &mut Pool,
    dispatch: &HostDispatch,
    activation: Option<Activation>,
    live: &Extents,
) -> Result<(), Fault> {
    let (recurrence, x, taps) = (Recurrence::new(dispatch, live), &dispatch.operands[1], &dispatch.operands[2]);
    let (tokens, width, earlier) = (x.rows(live), x.layout.ty.cols as usize, taps.rows(live) - 1);
    pool.run(width.div_ceil(CONV_COLS), grain(tokens * earlier * CONV_COLS), |_, runs| {
        vectorized!(simd, {
            for token in 0..tokens {
                for cols in runs.clone().map(|run| run * CONV_COLS..width.min((run + 1) * CONV_COLS)) {
                    // SAFETY: the caller's promise, and these columns are this task's.
                    let step =
                        unsafe { recurrence.step(token, cols.start * earlier..cols.end * earlier, cols.clone()) };
                    let Some([state, out]) = step else { continue };
                    // SAFETY: nothing writes an input.
                    let x = &unsafe { x.row::<f32>(token) }[cols.clone()];
                    out.fill(0.0);
                    for (index, values) in state.chunks_exact(x.len()).chain([x]).enumerate() {
                        // SAFETY: nothing writes an input.
                        let taps = &unsafe { taps.row::<f32>(index) }[cols.clone()];
                        out.iter_mut().zip(values).zip(taps).for_each(|((out, value), tap)| *out += value * tap);
                    }
                    state.copy_within(x.len().., 0);
                    state[(earlier - 1) * x.len()..].copy_from_slice(x);
                    if let Some(function) = activation {
                        activate(simd, function, out);
                    }
                }
            }
        });
    })
}

/// Runs an [`Op::DeltaRule`](raddle_ir::Op::DeltaRule). A head's matrix is cut into panels of columns, each of which
/// stays in the first cache for all tokens.
///
/// # Safety
/// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
pub(crate) unsafe fn delta_rule<S: Simd>(
    simd: S,
    pool: &mut Pool,
    dispatch: &HostDispatch,
    rule: &DeltaRule,
    live: &Extents,
) -> Result<(), Fault> {
    let (recurrence, dim) = (Recurrence::new(dispatch, live), rule.value_dim as usize);
    pool.run(rule.value_heads as usize, 1, |_, heads| {
        let (mut col, end) = (heads.start * dim, heads.end * dim);
        while col < end {
            let left = dim - col % dim;
            let vectors = with_tile!(V in [4, 1] <= (left / S::LANES).max(1), {
                let cols = col..col + left.min(V * S::LANES);
                // SAFETY: the caller's promise, and the head is this task's.
                vectorized!(simd, unsafe { advance_panel::<S, V>(simd, &recurrence, &dispatch.operands, rule, cols) });
            });
            col += left.min(vectors * S::LANES);
        }
    })
}

/// Takes every token through some columns of one head, which fill `V` vectors or a part of one.
///
/// # Safety
/// As for [`delta_rule`], and no other thread touches these columns.
#[inline(always)]
unsafe fn advance_panel<S: Simd, const V: usize>(
    simd: S,
    recurrence: &Recurrence<'_>,
    operands: &[HostOperand],
    rule: &DeltaRule,
    cols: Range<usize>,
) {
    // Only a panel of one vector can be short, and the compiler gains from knowing.
    let width = if V == 1 { cols.len() } else { V * S::LANES };
    let (head, dim, key_cols) = (cols.start / rule.value_dim as usize, rule.key_dim as usize, rule.key_cols() as usize);
    let key_col = rule.key_head(head as u32) as usize * dim;
    // SAFETY: nothing writes an input.
    let input = |position: usize, row: usize| unsafe { operands[position].row::<f32>(row) };
    let (speed, bias) = (input(4, 0)[head], input(4, 1)[head]);
    for token in 0..operands[1].rows(recurrence.live) {
        // SAFETY: the caller's promise.
        let Some([state, out]) = (unsafe { recurrence.step(token, cols.start * dim..cols.end * dim, cols.clone()) })
        else {
            continue;
        };
        let qkv = input(1, token);
        let (query, key, value) =
            (&qkv[key_col..][..dim], &qkv[key_cols + key_col..][..dim], &qkv[2 * key_cols + cols.start..][..width]);
        for (operand, part) in
            [(&operands[1], query), (&operands[1], key), (&operands[1], value), (recurrence.out, out)]
        {
            prefetch_later_row(simd, operand, part);
        }
        let query_factor = ((sum_of_squares(simd, query) + DeltaRule::EPS) * dim as f32).sqrt().recip();
        let key_factor = (sum_of_squares(simd, key) + DeltaRule::EPS).sqrt().recip();
        let decay = (speed * softplus(input(2, token)[head] + bias)).exp();
        let gain = key_factor / (1.0 + (-input(3, token)[head]).exp());

        // The query meets the state before the change, and the change apart: twice the sums are then under way at once.
        let (mut change, mut sums) = ([simd.splat(0.0); V], [simd.splat(0.0); V]);
        for ((row, &key), &query) in state.chunks_exact(width).zip(key).zip(query) {
            for v in 0..V {
                let held = load_some(simd, &row[v * S::LANES..]);
                change[v] = simd.mul_add(simd.splat(key), held, change[v]);
                sums[v] = simd.mul_add(simd.splat(query), held, sums[v]);
            }
        }
        let overlap = simd.splat(dot(simd, query, key));
        for v in 0..V {
            let missing =
                simd.mul_add(change[v], simd.splat(-decay * key_factor), load_some(simd, &value[v * S::LANES..]));
            change[v] = simd.mul(missing, simd.splat(gain));
            let sum = simd.mul_add(overlap, change[v], simd.mul(sums[v], simd.splat(decay)));
            store_some(simd, simd.mul(sum, simd.splat(query_factor)), &mut out[v * S::LANES..]);
        }
        for (row, &key) in state.chunks_exact_mut(width).zip(key) {
            for (v, &change) in change.iter().enumerate() {
                let kept = simd.mul(load_some(simd, &row[v * S::LANES..]), simd.splat(decay));
                store_some(simd, simd.mul_add(simd.splat(key), change, kept), &mut row[v * S::LANES..]);
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
