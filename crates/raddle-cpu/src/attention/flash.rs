//! The arithmetic of some queries against one head of one page: two small matmuls around a running softmax.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::pages::SLOTS;
use super::softmax::Partial;
use crate::math::{Stream, accumulate, exp2};
use crate::simd::{Simd, vectorized, with_tile};

/// How far a score may pass a partial's reference before that is raised. Without slack, the branch that raises it
/// would be taken at random.
const SLACK: f32 = 12.0;

/// One head of one page.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    /// The keys, then the values.
    pub(super) bytes: &'a [u8],
    /// The position of its first slot.
    pub(super) first: usize,
    /// The one that is read next.
    pub(super) next: *const u8,
}

/// Queries of one sequence that share a KV head.
pub(super) struct Queries<'a> {
    /// A row for each, scaled so that scores are powers of 2.
    pub(super) rows: &'a [f32],
    /// The position of each.
    pub(super) positions: &'a [u32],
    pub(super) dim: usize,
}

/// Adds the page's keys, up to each query's position, to that query's row of `partials`.
pub(super) fn attend<S: Simd>(simd: S, queries: &Queries<'_>, page: Page<'_>, partials: &mut [f32]) {
    let mut first = 0;
    while first < queries.positions.len() {
        first += with_tile!(T in [6, 4, 3, 2, 1] <= queries.positions.len() - first, {
            vectorized!(simd, attend_tile::<S, T>(simd, queries, first, page, partials));
        });
    }
}

/// Does `T` queries, from `first` on.
#[inline(always)]
fn attend_tile<S: Simd, const T: usize>(
    simd: S,
    queries: &Queries<'_>,
    first: usize,
    page: Page<'_>,
    partials: &mut [f32],
) {
    let (dim, pitch) = (queries.dim, Partial::pitch(queries.dim));
    let visible = |row: usize| (queries.positions[first + row] as usize + 1).saturating_sub(page.first).min(SLOTS);
    // Later slots may hold NaN, which even a weight of zero would pass on.
    let Some(depth @ 1..) = (0..T).map(visible).max() else { return };
    let (keys, values) = page.bytes.split_at(page.bytes.len() / 2);
    let ahead = |offset: usize| (first == 0).then_some(page.next.wrapping_add(offset));
    let values = Stream { bytes: values, pitch: dim * size_of::<f16>(), ahead: ahead(keys.len()) };
    let keys = Stream { bytes: keys, pitch: SLOTS * size_of::<f16>(), ahead: ahead(0) };
    let partials = &mut partials[first * pitch..];

    let mut scores = [Scores([0.0; SLOTS]); T];
    let x = Rows { values: &queries.rows[first * dim..], pitch: dim, cols: dim };
    add_product::<S, T>(
        simd,
        &x,
        keys,
        &mut Rows { values: bytemuck::cast_slice_mut(&mut scores), pitch: SLOTS, cols: SLOTS },
    );
    for (row, Scores(scores)) in scores.iter_mut().enumerate() {
        weigh(simd, scores, visible(row), Partial::of(&mut partials[row * pitch..], dim));
    }
    let x = Rows { values: bytemuck::cast_slice(&scores), pitch: SLOTS, cols: depth };
    add_product::<S, T>(simd, &x, values, &mut Rows { values: partials, pitch, cols: dim });
}

/// One query's score for each slot of a page.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Scores([f32; SLOTS]);

/// Turns the first `visible` scores into weights and the others into zeros, and rescales `partial` to suit them.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; SLOTS], visible: usize, partial: Partial<'_>) {
    if visible < SLOTS {
        scores[visible..].fill(f32::NEG_INFINITY);
    }
    let mut peaks = simd.load(scores);
    for scores in scores[S::LANES..].chunks_exact(S::LANES) {
        peaks = simd.max(peaks, simd.load(scores));
    }
    let peak = simd.max_lanes(peaks);
    if peak > *partial.reference + SLACK {
        let factor = simd.max_lanes(exp2(simd, simd.splat(*partial.reference - peak)));
        partial.values.iter_mut().for_each(|value| *value *= factor);
        (*partial.reference, *partial.weight) = (peak, *partial.weight * factor);
    }
    let (reference, mut sum) = (simd.splat(*partial.reference), simd.splat(0.0));
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp2(simd, simd.sub(simd.load(scores), reference));
        simd.store(weights, scores);
        sum = simd.add(sum, weights);
    }
    *partial.weight += simd.sum_lanes(sum);
}

/// The first `cols` columns of rows that are `pitch` apart.
struct Rows<T> {
    values: T,
    pitch: usize,
    cols: usize,
}

/// Adds `x · matrix` to `out`, for `T` rows and a matrix of halves.
#[inline(always)]
fn add_product<S: Simd, const T: usize>(simd: S, x: &Rows<&[f32]>, matrix: Stream<'_>, out: &mut Rows<&mut [f32]>) {
    let mut col = 0;
    if S::REGISTERS >= 4 * (T + 2) {
        col = add_vectors::<S, T, 4>(simd, x, matrix, out, col);
    }
    col = add_vectors::<S, T, 2>(simd, x, matrix, out, col);
    if col < out.cols {
        add_singly(x, matrix, out, T, col);
    }
}

/// Does `T` rows from column `col` on, `V` vectors at a time, and gives the first column that is left.
#[inline(always)]
fn add_vectors<S: Simd, const T: usize, const V: usize>(
    simd: S,
    x: &Rows<&[f32]>,
    matrix: Stream<'_>,
    out: &mut Rows<&mut [f32]>,
    mut col: usize,
) -> usize {
    while col + V * S::LANES <= out.cols {
        let mut sums = [[simd.splat(0.0); V]; T];
        for (t, sums) in sums.iter_mut().enumerate() {
            for (sum, out) in
                sums.iter_mut().zip(out.values[t * out.pitch + col..][..V * S::LANES].chunks_exact(S::LANES))
            {
                *sum = simd.load(out);
            }
        }
        accumulate::<S, f16, T, V>(simd, &mut sums, x.values, x.pitch, matrix.skip(col * size_of::<f16>()), x.cols);
        for (t, sums) in sums.iter().enumerate() {
            for (sum, out) in
                sums.iter().zip(out.values[t * out.pitch + col..][..V * S::LANES].chunks_exact_mut(S::LANES))
            {
                simd.store(*sum, out);
            }
        }
        col += V * S::LANES;
    }
    col
}

/// Does the columns from `first` on, which only an unusual head size leaves over.
fn add_singly(x: &Rows<&[f32]>, matrix: Stream<'_>, out: &mut Rows<&mut [f32]>, rows: usize, first: usize) {
    for col in first..out.cols {
        for (step, halves) in matrix.bytes.chunks_exact(matrix.pitch).take(x.cols).enumerate() {
            let element = f16::from_le_bytes(halves.as_chunks().0[col]).to_f32();
            (0..rows).for_each(|row| out.values[row * out.pitch + col] += x.values[row * x.pitch + step] * element);
        }
    }
}
