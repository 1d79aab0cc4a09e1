//! Matrices of floating-point numbers, multiplied in `f32`. A packed strip is simply transposed.

use std::marker::PhantomData;

use raddle_ir::DType;

use super::format::{FileSpan, Format, PREFETCH_BYTES, VECTORS, Weights, strip_rows};
use crate::math::{Element, Stream, accumulate};
use crate::simd::Simd;

const SPAN: usize = 128;

/// Columns that are summed on their own. Such runs overlap in the processor, where one long sum for a single token
/// would wait for each addition, and they round less.
const RUN: usize = 32;

pub(super) struct Float<E>(PhantomData<E>);

impl<E: Element> Format for Float<E> {
    const DTYPE: DType = E::DTYPE;
    const SPAN: usize = SPAN;
    type Record = [f32; SPAN];

    #[inline(always)]
    fn tile_tokens<S: Simd>() -> usize {
        6
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, source: &FileSpan<'_>, packed: &mut [u8]) {
        for row in 0..strip_rows::<S>() {
            let columns = packed.chunks_exact_mut(strip_rows::<S>() * E::BYTES);
            for (column, element) in columns.zip(source.row(simd, row).chunks_exact(E::BYTES)) {
                column[row * E::BYTES..][..E::BYTES].copy_from_slice(element);
            }
        }
    }

    fn decode<S: Simd>(packed: &[u8], row: usize, values: &mut [f32]) {
        for (column, value) in packed.chunks_exact(strip_rows::<S>() * E::BYTES).zip(values.chunks_exact_mut(1)) {
            E::DTYPE.decode(&column[row * E::BYTES..][..E::BYTES], value);
        }
    }

    #[inline(always)]
    fn prepare<S: Simd>(_simd: S, x: &[f32], record: &mut Self::Record) {
        record[..x.len()].copy_from_slice(x);
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, packed: &[u8], _cols: usize, panel: &mut [u8]) {
        for (vector, wide) in packed.chunks_exact(S::LANES * E::BYTES).zip(panel.chunks_exact_mut(S::LANES * 4)) {
            simd.store_ints(simd.bits(E::load(simd, vector)), wide);
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const T: usize>(
        simd: S,
        weights: Weights<'_>,
        cols: usize,
        x: &[Self::Record],
        sums: &mut [f32],
    ) {
        match weights {
            Weights::Packed(bytes) => {
                let ahead = bytes.as_ptr().wrapping_add(PREFETCH_BYTES);
                multiply::<S, E, T>(simd, bytes, Some(ahead), cols, x.as_flattened(), sums);
            }
            Weights::Expanded(bytes) => multiply::<S, f32, T>(simd, bytes, None, cols, x.as_flattened(), sums),
        }
    }
}

#[inline(always)]
fn multiply<S: Simd, E: Element, const T: usize>(
    simd: S,
    bytes: &[u8],
    ahead: Option<*const u8>,
    cols: usize,
    x: &[f32],
    sums: &mut [f32],
) {
    let matrix = Stream { bytes, pitch: strip_rows::<S>() * E::BYTES, ahead };
    let sums = &mut sums[..T * strip_rows::<S>()];
    for first in (0..cols).step_by(RUN) {
        let mut run = [[simd.splat(0.0); VECTORS]; T];
        accumulate::<S, E, T, VECTORS>(
            simd,
            &mut run,
            &x[first..],
            SPAN,
            matrix.skip(first * matrix.pitch),
            RUN.min(cols - first),
        );
        for (sum, run) in sums.chunks_exact_mut(S::LANES).zip(run.as_flattened()) {
            simd.store(simd.add(simd.load(sum), *run), sum);
        }
    }
}
