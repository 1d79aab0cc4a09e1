//! The arithmetic of some queries against one head of one page: two small matmuls around a running softmax.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;
use raddle_ir::DType;

use super::pages::{BLOCK, BLOCK_BYTES, CODE_BYTES, SLOTS};
use super::softmax::Partial;
use crate::math::{Element, Stream, accumulate, exp2};
use crate::memory::LINE;
use crate::simd::{Simd, vectorized, with_tile};

/// How far a score may pass a partial's reference before that is raised. Without slack, the branch that raises it
/// would be taken at random.
const SLACK: f32 = 12.0;

/// One head of one page.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    /// The keys, then the values.
    pub(super) bytes: &'a [u8],
    pub(super) dtype: DType,
    /// The position of its first slot.
    pub(super) first: usize,
    /// The one that is read next.
    pub(super) next: *const u8,
}

/// Queries of one sequence that share a KV head.
pub(super) struct Queries<'a> {
    /// A row for each, scaled so that scores are powers of 2.
    pub(super) rows: &'a [f32],
    /// The first and the last position that each attends to.
    pub(super) spans: &'a [[u32; 2]],
    pub(super) dim: usize,
}

/// Adds the page's keys that each query attends to to that query's row of `partials`.
pub(super) fn attend<S: Simd>(simd: S, queries: &Queries<'_>, page: Page<'_>, partials: &mut [f32]) {
    let mut first = 0;
    while first < queries.spans.len() {
        first += with_tile!(T in [6, 4, 3, 2, 1] <= queries.spans.len() - first, match page.dtype {
            DType::Q8_0 => vectorized!(simd, attend_tile::<S, i8, T>(simd, queries, first, page, partials)),
            _ => vectorized!(simd, attend_tile::<S, f16, T>(simd, queries, first, page, partials)),
        });
    }
}

/// Does `T` queries, from `first` on.
#[inline(always)]
fn attend_tile<S: Simd, E: Stored, const T: usize>(
    simd: S,
    queries: &Queries<'_>,
    first: usize,
    page: Page<'_>,
    partials: &mut [f32],
) {
    let (dim, pitch) = (queries.dim, Partial::pitch(queries.dim));
    let slot = |position: usize| position.saturating_sub(page.first).min(SLOTS);
    let visible = |row: usize| {
        let [earliest, last] = queries.spans[first + row];
        slot(earliest as usize)..slot(last as usize + 1)
    };
    let sees_all =
        |&[earliest, last]: &[u32; 2]| earliest as usize <= page.first && page.first + SLOTS - 1 <= last as usize;
    let is_masked = !queries.spans[first..][..T].iter().all(sees_all);
    // Other slots may hold NaN, which even a weight of zero would pass on.
    let join = |all: Range<usize>, own: Range<usize>| all.start.min(own.start)..all.end.max(own.end);
    let slots = if is_masked { (1..T).map(visible).fold(visible(0), join) } else { 0..SLOTS };
    if slots.is_empty() {
        return;
    }
    let (keys, values) = page.bytes.split_at(page.bytes.len() / 2);
    let stream =
        |bytes, offset| Stream { bytes, pitch: 0, ahead: (first == 0).then_some(page.next.wrapping_add(offset)) };
    let partials = &mut partials[first * pitch..];

    let mut scores = [Scores([0.0; SLOTS]); T];
    let rows = Rows { values: &queries.rows[first * dim..], pitch: dim, cols: dim };
    E::score(simd, &rows, stream(keys, 0), slots.end.next_multiple_of(2 * S::LANES), &mut scores);
    if is_masked {
        for (row, Scores(scores)) in scores.iter_mut().enumerate() {
            scores[..visible(row).start].fill(f32::NEG_INFINITY);
            scores[visible(row).end..].fill(f32::NEG_INFINITY);
        }
    }
    weigh(simd, &mut scores, partials, dim);
    E::mix(simd, &scores, slots, stream(values, keys.len()), &mut Rows { values: partials, pitch, cols: dim });
}

/// What a page is made of. Each method knows the pitch of its stream.
trait Stored: Element {
    /// Adds `queries · keys` to the scores of the first `slots`, which are whole pairs of vectors.
    fn score<S: Simd, const T: usize>(
        simd: S,
        queries: &Rows<&[f32]>,
        keys: Stream<'_>,
        slots: usize,
        scores: &mut [Scores; T],
    );

    /// Adds `weights · values`, over some slots, to `out`.
    fn mix<S: Simd, const T: usize>(
        simd: S,
        weights: &[Scores; T],
        slots: Range<usize>,
        values: Stream<'_>,
        out: &mut Rows<&mut [f32]>,
    );
}

impl Stored for f16 {
    #[inline(always)]
    fn score<S: Simd, const T: usize>(
        simd: S,
        queries: &Rows<&[f32]>,
        keys: Stream<'_>,
        slots: usize,
        scores: &mut [Scores; T],
    ) {
        let out = &mut Rows { values: bytemuck::cast_slice_mut(scores), pitch: SLOTS, cols: slots };
        add_product::<S, Self, T>(simd, queries, Stream { pitch: SLOTS * Self::BYTES, ..keys }, out);
    }

    #[inline(always)]
    fn mix<S: Simd, const T: usize>(
        simd: S,
        weights: &[Scores; T],
        slots: Range<usize>,
        values: Stream<'_>,
        out: &mut Rows<&mut [f32]>,
    ) {
        add_slots::<S, Self, T>(simd, weights, slots, values, out);
    }
}

/// A block's scales multiply the scores after its codes, and the weights before them.
impl Stored for i8 {
    #[inline(always)]
    fn score<S: Simd, const T: usize>(
        simd: S,
        queries: &Rows<&[f32]>,
        keys: Stream<'_>,
        slots: usize,
        scores: &mut [Scores; T],
    ) {
        for block in 0..queries.cols / BLOCK {
            let (keys, mut sums) = (keys.skip(block * BLOCK_BYTES), [Scores([0.0; SLOTS]); T]);
            let x = Rows { values: &queries.values[block * BLOCK..], pitch: queries.pitch, cols: BLOCK };
            let out = &mut Rows { values: bytemuck::cast_slice_mut(&mut sums), pitch: SLOTS, cols: slots };
            add_product::<S, Self, T>(simd, &x, Stream { pitch: SLOTS, ..keys }, out);
            add_scaled(simd, &sums, keys.skip(CODE_BYTES), scores);
        }
    }

    #[inline(always)]
    fn mix<S: Simd, const T: usize>(
        simd: S,
        weights: &[Scores; T],
        slots: Range<usize>,
        values: Stream<'_>,
        out: &mut Rows<&mut [f32]>,
    ) {
        for block in 0..out.cols / BLOCK {
            let (values, mut scaled) = (values.skip(block * BLOCK_BYTES), [Scores([0.0; SLOTS]); T]);
            add_scaled(simd, weights, values.skip(CODE_BYTES), &mut scaled);
            let out = &mut Rows { values: &mut out.values[block * BLOCK..], pitch: out.pitch, cols: BLOCK };
            add_slots::<S, Self, T>(simd, &scaled, slots.clone(), values, out);
        }
    }
}

/// Adds `weights · matrix`, over some slots, to `out`, for a matrix with a row for each slot.
#[inline(always)]
fn add_slots<S: Simd, E: Element, const T: usize>(
    simd: S,
    weights: &[Scores; T],
    slots: Range<usize>,
    matrix: Stream<'_>,
    out: &mut Rows<&mut [f32]>,
) {
    let pitch = out.cols * E::BYTES;
    let x = Rows { values: &bytemuck::cast_slice(weights)[slots.start..], pitch: SLOTS, cols: slots.len() };
    add_product::<S, E, T>(simd, &x, Stream { pitch, ..matrix }.skip(slots.start * pitch), out);
}

/// Adds `x`, times a half for each slot, to `out`.
#[inline(always)]
fn add_scaled<S: Simd, const T: usize>(simd: S, x: &[Scores; T], scales: Stream<'_>, out: &mut [Scores; T]) {
    for slot in (0..SLOTS).step_by(S::LANES) {
        let Stream { bytes, ahead, .. } = scales.skip(slot * f16::BYTES);
        if let Some(ahead) = ahead.filter(|_| (slot * f16::BYTES).is_multiple_of(LINE)) {
            simd.prefetch(ahead);
        }
        let scales = simd.load_f16(bytes);
        for (Scores(x), Scores(out)) in x.iter().zip(&mut *out) {
            simd.store(simd.mul_add(simd.load(&x[slot..]), scales, simd.load(&out[slot..])), &mut out[slot..]);
        }
    }
}

/// One query's score for each slot of a page.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Scores([f32; SLOTS]);

/// Turns scores into weights, and rescales each query's partial to suit them.
#[inline(always)]
fn weigh<S: Simd, const T: usize>(simd: S, scores: &mut [Scores; T], partials: &mut [f32], dim: usize) {
    let (pitch, lowest) = (Partial::pitch(dim), simd.splat(f32::NEG_INFINITY));
    // A NaN never becomes a peak, where it would hide those of other queries.
    let (mut peaks, mut excess) = ([lowest; T], lowest);
    for row in 0..T {
        for scores in scores[row].0.chunks_exact(S::LANES) {
            peaks[row] = simd.max(simd.load(scores), peaks[row]);
        }
        let reference = *Partial::of(&mut partials[row * pitch..], dim).reference;
        excess = simd.max(simd.sub(peaks[row], simd.splat(reference)), excess);
    }
    // One look across the lanes nearly always does for all the queries.
    if simd.max_lanes(excess) > SLACK {
        for (row, &peaks) in peaks.iter().enumerate() {
            let (peak, partial) = (simd.max_lanes(peaks), Partial::of(&mut partials[row * pitch..], dim));
            if peak - *partial.reference > SLACK {
                let factor = simd.max_lanes(exp2(simd, simd.splat(*partial.reference - peak)));
                partial.values.iter_mut().for_each(|value| *value *= factor);
                (*partial.reference, *partial.weight) = (peak, *partial.weight * factor);
            }
        }
    }
    for (row, Scores(scores)) in scores.iter_mut().enumerate() {
        let partial = Partial::of(&mut partials[row * pitch..], dim);
        let (reference, mut sum) = (simd.splat(*partial.reference), simd.splat(0.0));
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = exp2(simd, simd.sub(simd.load(scores), reference));
            simd.store(weights, scores);
            sum = simd.add(sum, weights);
        }
        *partial.weight += simd.sum_lanes(sum);
    }
}

/// The first `cols` columns of rows that are `pitch` apart.
struct Rows<T> {
    values: T,
    pitch: usize,
    cols: usize,
}

/// Adds `x · matrix` to `out`, for `T` rows and a matrix of `E`.
#[inline(always)]
fn add_product<S: Simd, E: Element, const T: usize>(
    simd: S,
    x: &Rows<&[f32]>,
    matrix: Stream<'_>,
    out: &mut Rows<&mut [f32]>,
) {
    let mut col = 0;
    if S::REGISTERS >= 4 * (T + 2) {
        col = add_vectors::<S, E, T, 4>(simd, x, matrix, out, col);
    }
    col = add_vectors::<S, E, T, 2>(simd, x, matrix, out, col);
    // Codes come in whole blocks.
    if E::DTYPE == DType::F16 && col < out.cols {
        col = add_vectors::<S, E, T, 1>(simd, x, matrix, out, col);
        add_singly(x, matrix, out, T, col);
    }
}

/// Does `T` rows from column `col` on, `V` vectors at a time, and gives the first column that is left.
#[inline(always)]
fn add_vectors<S: Simd, E: Element, const T: usize, const V: usize>(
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
        accumulate::<S, E, T, V>(simd, &mut sums, x.values, x.pitch, matrix.skip(col * E::BYTES), x.cols);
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

/// Does the columns of a matrix of halves from `first` on, which only an unusual head size leaves over.
fn add_singly(x: &Rows<&[f32]>, matrix: Stream<'_>, out: &mut Rows<&mut [f32]>, rows: usize, first: usize) {
    for col in first..out.cols {
        for (step, halves) in matrix.bytes.chunks_exact(matrix.pitch).take(x.cols).enumerate() {
            let element = f16::from_le_bytes(halves.as_chunks().0[col]).to_f32();
            (0..rows).for_each(|row| out.values[row * out.pitch + col] += x.values[row * x.pitch + step] * element);
        }
    }
}
