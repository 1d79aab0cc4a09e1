//! Matrices of floating-point numbers, multiplied in `f32`.

use std::marker::PhantomData;

use raddle_ir::DType;

use super::blocks::unroll;
use super::format::{DIRECT_TILE, Format, SUMS_PITCH, Span};
use super::layout::{VECTORS, is_paired, offset, span_cols, strip_rows};
use super::prefetch::{Ahead, PANEL_PASSES, fetch_records};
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
        multiply::<S, E, T>(simd, span, x, sums, ahead, Self::stream_fetches::<S>() / (SPAN / STEP));
    }

    #[inline(always)]
    fn stream_fetches<S: Simd>() -> usize {
        SPAN * strip_rows::<S>() * E::BYTES / LINE
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead) {
        let step = STEP * strip_rows::<S>();
        let (mut whole, mut wide) = (span.bytes.chunks_exact(step * E::BYTES), panel.chunks_exact_mut(step * 4));
        for (columns, wide) in (&mut whole).zip(&mut wide) {
            ahead.fetch(simd, panel_fetches::<S>());
            unroll!(col < STEP, { widen::<S, E>(simd, columns, col, wide) });
        }
        if let Some(wide) = wide.next() {
            for col in 0..span.cols % STEP {
                widen::<S, E>(simd, whole.remainder(), col, wide);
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
            if T > DIRECT_TILE {
                fetch_records(simd, x, first / STEP, SPAN / STEP);
            }
            unroll!(col < STEP, {
                ahead.fetch_part(simd, fetches, col, STEP);
                add_column(simd, column::<S, E>(simd, columns, col), x, first % SPAN / STEP * STEP + col, &mut run);
            });
            first += STEP;
        }
        for col in first..end {
            add_column(simd, column::<S, E>(simd, bytes, col), x, col, &mut run);
        }
        for (token, run) in run.into_iter().enumerate() {
            for (vector, run) in run.into_iter().enumerate() {
                let sum = &mut sums[token * SUMS_PITCH + vector * S::LANES..];
                simd.store(simd.add(simd.load(sum), run), sum);
            }
        }
    }
}

/// One of some packed `columns`, which begin with a pair and end with a pair or with the matrix.
#[inline(always)]
fn column<S: Simd, E: Element>(simd: S, columns: &[u8], col: usize) -> [S::Floats; VECTORS] {
    let mut vectors = [simd.splat(0.0); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = if is_paired(E::DTYPE) && offset::<S>(col / 2 + 1, 0) <= columns.len() {
            let pairs = simd.load_ints(&columns[offset::<S>(col / 2, index)..]);
            let is_low = col.is_multiple_of(2);
            simd.with_bits(if is_low { simd.shift_left(pairs, 16) } else { simd.and(pairs, simd.splat_int(-1 << 16)) })
        } else {
            E::load(simd, &columns[(col * strip_rows::<S>() + index * S::LANES) * E::BYTES..])
        };
    }
    vectors
}

/// Writes one of some packed `columns` to its place in `wide`.
#[inline(always)]
fn widen<S: Simd, E: Element>(simd: S, columns: &[u8], col: usize, wide: &mut [u8]) {
    for (index, vector) in column::<S, E>(simd, columns, col).into_iter().enumerate() {
        simd.store_ints(simd.bits(vector), &mut wide[offset::<S>(col, index)..]);
    }
}

#[inline(always)]
fn add_column<S: Simd, const T: usize>(
    simd: S,
    weights: [S::Floats; VECTORS],
    x: &[[f32; SPAN]; T],
    col: usize,
    sums: &mut [[S::Floats; VECTORS]; T],
) {
    for (x, sums) in x.iter().zip(sums) {
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum = simd.mul_add(simd.splat(x[col]), weights, *sum);
        }
    }
}
