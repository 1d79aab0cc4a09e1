//! What the matmul needs from a weight type.
//!
//! A matrix is cut into *strips* of rows, [`VECTORS`] vectors high, and those into *spans* of columns. In the home
//! layout a strip is contiguous, span after span, and is exactly as large as its rows are in the file.

use std::ops::Range;

use bytemuck::Pod;
use raddle_ir::DType;

use crate::memory::LINE;
use crate::simd::{MAX_LANES, Simd};

/// Vectors in the height of a strip.
pub(super) const VECTORS: usize = 2;

/// The most rows that a strip has on any instruction set.
pub(super) const MAX_STRIP_ROWS: usize = VECTORS * MAX_LANES;

/// Room for a span of any format, packed or expanded.
pub(super) const SPAN_BYTES: usize = 16 << 10;

/// Rows in a strip.
pub(super) const fn strip_rows<S: Simd>() -> usize {
    VECTORS * S::LANES
}

/// One span of one strip.
#[derive(Clone, Copy)]
pub(super) enum Weights<'a> {
    /// In the home layout. Reading it prefetches what follows it in memory.
    Packed(&'a [u8]),
    /// As [`Format::expand`] leaves it.
    Expanded(&'a [u8]),
}

/// One span of one strip, as the file has it.
pub(super) struct FileSpan<'a> {
    /// The strip's whole rows. There may be fewer than a full strip has.
    pub(super) rows: &'a [u8],
    /// Bytes from one row to the next.
    pub(super) pitch: usize,
    /// The span's bytes in a row.
    pub(super) bytes: Range<usize>,
}

impl FileSpan<'_> {
    /// The span of one row, which is empty past the last row.
    #[inline(always)]
    pub(super) fn row<S: Simd>(&self, simd: S, row: usize) -> &[u8] {
        let span =
            self.rows.get(row * self.pitch + self.bytes.start..row * self.pitch + self.bytes.end).unwrap_or_default();
        // A strip's rows are more streams than the processor follows, so fetch this row's share of the next strip.
        let share = (self.bytes.start * strip_rows::<S>() + row * span.len()) + strip_rows::<S>() * self.pitch;
        for line in 0..span.len().div_ceil(LINE) {
            simd.prefetch(self.rows.as_ptr().wrapping_add(share + line * LINE));
        }
        span
    }
}

/// A weight type.
pub(super) trait Format {
    const DTYPE: DType;
    /// Columns in a span. The last span may have fewer.
    const SPAN: usize;
    /// One token's activations for one span, ready to be multiplied.
    type Record: Pod;

    /// How many tokens share each load of expanded weights: as many as the registers have room for.
    fn tile_tokens<S: Simd>() -> usize;

    /// Packs one span. It need not write the rows that `source` lacks.
    fn pack<S: Simd>(simd: S, source: &FileSpan<'_>, packed: &mut [u8]);

    /// Decodes row `row` of a packed strip.
    fn decode<S: Simd>(packed: &[u8], row: usize, values: &mut [f32]);

    /// Makes the record of one span of one token.
    fn prepare<S: Simd>(simd: S, x: &[f32], record: &mut Self::Record);

    /// Takes apart `cols` packed columns, so that many tokens can use them without doing so again.
    fn expand<S: Simd>(simd: S, packed: &[u8], cols: usize, panel: &mut [u8]);

    /// Adds the products over `cols` columns to `sums`, which has a strip's rows for each of `T` tokens. No sum may
    /// depend on `T`, or on the form of the weights.
    fn multiply<S: Simd, const T: usize>(
        simd: S,
        weights: Weights<'_>,
        cols: usize,
        x: &[Self::Record],
        sums: &mut [f32],
    );
}

/// How far ahead of the reading packed weights are prefetched: on Zen 5, the best of 2, 4, 8 and 16 KiB.
pub(super) const PREFETCH_BYTES: usize = 8 << 10;

/// Evaluates `$body` with `$format` naming the [`Format`] of `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        with_format!($dtype, $format => $body; F32: f32, F16: half::f16, BF16: half::bf16; Q4_0, Q5_0, Q8_0, Q4_K, Q6_K)
    };
    ($dtype:expr, $format:ident => $body:expr; $($float:ident: $element:ty),*; $($block:ident),*) => {
        match $dtype {
            $(DType::$float => {
                type $format = $crate::matmul::float::Float<$element>;
                $body
            })*
            $(DType::$block => {
                type $format = $crate::matmul::quantized::Quantized<{ DType::$block as usize }>;
                $body
            })*
            other => unreachable!("a matrix of {other} is declined"),
        }
    };
}
pub(super) use with_format;
