//! Matrices of floating-point numbers, multiplied in `f32`.

use std::marker::PhantomData;

use raddle_ir::DType;

use super::blocks::unroll;
use super::format::{Format, SUMS_PITCH, Span};
use super::layout::{VECTORS, span_cols, strip_rows};
use super::prefetch::{Ahead, PANEL_PASSES};
use crate::math::Element;
use crate::memory::LINE;
use crate::simd::Simd;

const SPAN: usize = span_cols(DType::F32);

/// Columns that are summed on their own. Such runs overlap in the processor, where one long sum for a single token
/// would wait for each addition, and they round less.
const RUN: usize = 32;

/// Columns that are unrolled.
const STEP: usize = 8;

pub(super) struct Float<E>(PhantomData<E>);

impl<E: Element> Format for Float<E> {
    const DTYPE: DType = E::DTYPE;
    const SMALL_TILE: usize = 6;
    const MOST_BITS: usize = 32;
    type Record = [f32; SPAN];

    #[inline(always)]
    fn prepare<S: Simd>(_simd: S, _twin: DType, x: &[f32], record: &mut Self::Record) {
        record[..x.len()].copy_from_slice(x);
    }

    #[inline(always)]
    fn stream<S: Simd, const T: usize>(
        simd: S,
        span: Span<'_>,
        x: &[Self::Record; T],
        sums: &mut [f32],
        ahead: &mut Ahead,
    ) {
        multiply::<S, E, T>(simd, span, x, sums, ahead, (STEP * strip_rows::<S>() * E::BYTES).div_ceil(LINE));
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead) {
        let step = STEP * strip_rows::<S>();
        for (narrow, wide) in span.bytes.chunks(step * E::BYTES).zip(panel.chunks_exact_mut(step * 4)) {
            ahead.fetch(simd, panel_fetches::<S>());
            for (narrow, wide) in narrow.chunks_exact(S::LANES * E::BYTES).zip(wide.chunks_exact_mut(S::LANES * 4)) {
                simd.store_ints(simd.bits(E::load(simd, narrow)), wide);
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const T: usize>(
        simd: S,
        panel: Span<'_>,
        x: &[Self::Record; T],
        sums: &mut [f32],
        ahead: &mut Ahead,
    ) {
        multiply::<S, f32, T>(simd, panel, x, sums, ahead, panel_fetches::<S>());
    }
}

/// The prefetches in each [`STEP`] of a pass over a panel.
const fn panel_fetches<S: Simd>() -> usize {
    (STEP * strip_rows::<S>() * size_of::<f32>()).div_ceil(PANEL_PASSES * LINE)
}

/// Issues `fetches` prefetches in each [`STEP`].
#[inline(always)]
fn multiply<S: Simd, E: Element, const T: usize>(
    simd: S,
    Span { bytes, cols }: Span<'_>,
    x: &[[f32; SPAN]; T],
    sums: &mut [f32],
    ahead: &mut Ahead,
    fetches: usize,
) {
    let (pitch, cols) = (strip_rows::<S>() * E::BYTES, cols.min(SPAN));
    for start in (0..cols).step_by(RUN) {
        let (mut run, end) = ([[simd.splat(0.0); VECTORS]; T], cols.min(start + RUN));
        let mut first = start;
        while first + STEP <= end {
            let columns = &bytes[first * pitch..][..STEP * pitch];
            unroll!(col < STEP, {
                ahead.fetch_part(simd, fetches, col, STEP);
                add_column::<S, E, T>(simd, &columns[col * pitch..], x, first % SPAN / STEP * STEP + col, &mut run);
            });
            first += STEP;
        }
        for col in first..end {
            add_column::<S, E, T>(simd, &bytes[col * pitch..], x, col, &mut run);
        }
        for (token, run) in run.into_iter().enumerate() {
            for (vector, run) in run.into_iter().enumerate() {
                let sum = &mut sums[token * SUMS_PITCH + vector * S::LANES..];
                simd.store(simd.add(simd.load(sum), run), sum);
            }
        }
    }
}

#[inline(always)]
fn add_column<S: Simd, E: Element, const T: usize>(
    simd: S,
    column: &[u8],
    x: &[[f32; SPAN]; T],
    col: usize,
    sums: &mut [[S::Floats; VECTORS]; T],
) {
    let weights = [E::load(simd, column), E::load(simd, &column[S::LANES * E::BYTES..])];
    for (x, sums) in x.iter().zip(sums) {
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum = simd.mul_add(simd.splat(x[col]), weights, *sum);
        }
    }
}
