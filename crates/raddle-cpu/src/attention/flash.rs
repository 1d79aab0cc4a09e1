//! The arithmetic of some queries against one head of one page: two small matmuls around a running softmax.

use half::f16;

use super::pages::SLOTS;
use super::softmax::Partial;
use crate::math::{Stream, accumulate, exp2};
use crate::simd::{Simd, vectorized, with_tile};

/// Queries whose scores are held at once.
pub(super) const BATCH: usize = 12;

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
pub(super) fn attend<S: Simd>(
    simd: S,
    queries: &Queries<'_>,
    page: Page<'_>,
    scores: &mut [f32],
    partials: &mut [f32],
) {
    let (dim, pitch) = (queries.dim, Partial::pitch(queries.dim));
    let (keys, values) = page.bytes.split_at(page.bytes.len() / 2);
    let mut keys = Stream { bytes: keys, pitch: SLOTS * size_of::<f16>(), ahead: Some(values.as_ptr()) };
    let mut values = Stream { bytes: values, pitch: dim * size_of::<f16>(), ahead: Some(page.next) };
    let visible = |position: &u32| (*position as usize + 1).saturating_sub(page.first).min(SLOTS);

    let batches = queries.rows.chunks(BATCH * dim).zip(queries.positions.chunks(BATCH));
    for ((rows, positions), partials) in batches.zip(partials.chunks_mut(BATCH * pitch)) {
        // Later slots may hold NaN, which even a weight of zero would pass on.
        let Some(depth @ 1..) = positions.iter().map(visible).max() else { continue };
        let scores = &mut scores[..positions.len() * SLOTS];
        scores.fill(0.0);
        add_product(
            simd,
            Rows { values: rows, pitch: dim, cols: dim },
            keys,
            Rows { values: scores, pitch: SLOTS, cols: SLOTS },
        );
        vectorized!(simd, {
            for ((scores, partial), position) in
                scores.as_chunks_mut().0.iter_mut().zip(partials.chunks_exact_mut(pitch)).zip(positions)
            {
                weigh(simd, scores, visible(position), Partial::of(partial, dim));
            }
        });
        add_product(
            simd,
            Rows { values: scores, pitch: SLOTS, cols: depth },
            values,
            Rows { values: partials, pitch, cols: dim },
        );
        (keys.ahead, values.ahead) = (None, None);
    }
}

/// Turns the first `visible` scores into weights and the others into zeros, and rescales `partial` to suit them.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; SLOTS], visible: usize, partial: Partial<'_>) {
    scores[visible..].fill(f32::NEG_INFINITY);
    let mut peaks = simd.splat(*partial.peak);
    for scores in scores.chunks_exact(S::LANES) {
        peaks = simd.max(peaks, simd.load(scores));
    }
    let peak = simd.max_lanes(peaks);
    if peak > *partial.peak {
        let factor = simd.max_lanes(exp2(simd, simd.splat(*partial.peak - peak)));
        partial.values.iter_mut().for_each(|value| *value *= factor);
        (*partial.peak, *partial.weight) = (peak, *partial.weight * factor);
    }
    let mut sum = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp2(simd, simd.sub(simd.load(scores), simd.splat(peak)));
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

/// Adds `x · matrix` to `out`, for a matrix of halves.
fn add_product<S: Simd>(simd: S, x: Rows<&[f32]>, mut matrix: Stream<'_>, out: Rows<&mut [f32]>) {
    let (rows, mut row) = (x.values.len() / x.pitch, 0);
    while row < rows {
        let x = Rows { values: &x.values[row * x.pitch..], ..x };
        let out = &mut Rows { values: &mut out.values[row * out.pitch..], pitch: out.pitch, cols: out.cols };
        row += with_tile!(T in [6, 4, 3, 2, 1] <= rows - row, vectorized!(simd, {
            let mut col = 0;
            if S::REGISTERS >= 32 {
                col = add_vectors::<S, T, 4>(simd, &x, matrix, out, col);
            }
            col = add_vectors::<S, T, 2>(simd, &x, matrix, out, col);
            add_singly(&x, matrix, out, T, col);
        }));
        matrix.ahead = None;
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
