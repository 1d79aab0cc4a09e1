//! What the matmul needs from a weight type, and the table of that for each type.
//!
//! A few tokens take a span apart in registers as it streams by. More *expand* it once, into a panel that stays
//! in the first-level cache while tiles of them pass over it. Types whose panels look alike are *twins*, and share
//! the code for those passes, which is most of the code.

use bytemuck::Pod;
use raddle_ir::DType;

use super::activations::Records;
use super::layout::{MAX_STRIP_ROWS, span_cols, strip_rows};
use super::prefetch::{Ahead, PANEL_PASSES, fetching};
use super::shape::Shape;
use crate::memory::LINE;
use crate::simd::{Simd, vectorized};

/// The most rows that are multiplied at a time. Several strips share each span of the activations while it is in the
/// second-level cache, which all the spans of wide rows would overflow.
pub(super) const BAND_ROWS: usize = 128;

/// Sums from one token to the next: a band, and a strip more for one that begins in the middle of a strip.
pub(super) const SUMS_PITCH: usize = BAND_ROWS + MAX_STRIP_ROWS;

/// Tokens that share the taking apart of a packed span.
pub(super) const DIRECT_TILE: usize = 4;

/// A weight type. No sum may depend on which of the methods added to it, or on the tokens beside it.
pub(super) trait Format {
    const DTYPE: DType;
    /// The tokens in a tile where there are 16 registers. With 32 there are six.
    const SMALL_TILE: usize;
    /// The most bits that an element has in this type or a twin.
    const MOST_BITS: usize;
    /// One token's activations for one span, ready to be multiplied.
    type Record: Pod;

    /// Makes the record of one span of one token, for a matrix of type `twin`.
    fn prepare<S: Simd>(simd: S, twin: DType, x: &[f32], record: &mut Self::Record);

    /// Adds the products of `T` tokens with a packed span to `sums`, in which tokens are [`SUMS_PITCH`] apart.
    fn stream<S: Simd, const T: usize>(
        simd: S,
        span: Span<'_>,
        x: &[Self::Record; T],
        sums: &mut [f32],
        ahead: &mut Ahead,
    );

    /// The prefetches that [`stream`](Self::stream) issues for a whole span.
    fn stream_fetches<S: Simd>() -> usize;

    /// Takes a packed span apart.
    fn expand<S: Simd>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead);

    /// The same as [`stream`](Self::stream) for an expanded span.
    fn multiply<S: Simd, const T: usize>(
        simd: S,
        panel: Span<'_>,
        x: &[Self::Record; T],
        sums: &mut [f32],
        ahead: &mut Ahead,
    );
}

/// One span of one strip, packed or expanded. A [`Stream`] takes several that are neighbours.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) cols: usize,
}

/// Evaluates `$body` with `$format` naming the [`Format`] of `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        with_format!($dtype, $format => $body; F32: f32, F16: half::f16, BF16: half::bf16;
            Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, Q4_1, Q5_1, Q2_K, Q3_K, Q5_K, IQ4_NL, IQ4_XS, MXFP4)
    };
    ($dtype:expr, $format:ident => $body:expr; $($float:ident: $element:ty),*; $($block:ident),*) => {
        match $dtype {
            $(DType::$float => {
                type $format = super::float::Float<$element>;
                $body
            })*
            $(DType::$block => {
                type $format = super::quantized::Quantized<{ DType::$block as usize }>;
                $body
            })*
            DType::U32 => unreachable!("a matrix holds numbers"),
        }
    };
}

/// The size of a [`Format::Record`].
pub(super) fn record_bytes(dtype: DType) -> usize {
    with_format!(dtype, F => size_of::<<F as Format>::Record>())
}

/// The first of the types that are twins of `dtype`.
const fn first_twin<S: Simd>(dtype: DType) -> DType {
    let Some(format) = dtype.block_format() else { return DType::F32 };
    let mut index = 0;
    while !Shape::of::<S>(DType::BLOCKS[index].block_format().unwrap()).is_like(&Shape::of::<S>(format)) {
        index += 1;
    }
    DType::BLOCKS[index]
}

/// A pass of tokens, given as the bytes of their records, over a span. It adds to the sums.
type Pass<S> = fn(S, Span<'_>, &[u8], &mut [f32], &mut Ahead);

/// The same over packed spans, for a fixed number of tokens.
pub(super) type Stream<S> = fn(S, Span<'_>, Records<'_>, &mut [f32], &mut Ahead);

type Expand<S> = fn(S, Span<'_>, &mut [u8], &mut Ahead);

/// The passes over a packed span.
#[derive(Clone, Copy)]
pub(super) struct Direct<S> {
    pub(super) one: Stream<S>,
    /// For [`DIRECT_TILE`] tokens.
    pub(super) tile: Stream<S>,
    /// The bytes that either has the prefetches for in each span.
    pub(super) reach: usize,
}

/// A [`Format`] compiled for one instruction set, so that what drives it is not compiled for each type.
pub(super) struct Kernels<S> {
    pub(super) direct: Option<Direct<S>>,
    pub(super) expand: Expand<S>,
    pub(super) prepare: fn(S, DType, &[f32], &mut [u8]),
    /// For any number of tokens, a tile at a time.
    pub(super) multiply: Pass<S>,
    /// The most tokens in a tile.
    pub(super) tile_tokens: usize,
    pub(super) panel_reach: usize,
    #[cfg(target_arch = "x86_64")]
    pub(super) on_tiles: Option<super::tiled::Kernel>,
}

impl<S: Simd> Kernels<S> {
    pub(super) fn of(dtype: DType) -> Self {
        let (direct, expand, twin): (_, Expand<S>, _) =
            with_format!(dtype, F => (direct::<S, F>(), expand::<S, F>, const { first_twin::<S>(F::DTYPE) }));
        with_format!(twin, F => if const { first_twin::<S>(F::DTYPE) as usize == F::DTYPE as usize } {
            Self {
                direct,
                expand,
                prepare: prepare::<S, F>,
                multiply: multiply::<S, F>,
                tile_tokens: tile_tokens::<S, F>(),
                panel_reach: panel_reach::<S, F>(),
                #[cfg(target_arch = "x86_64")]
                on_tiles: match dtype {
                    _ if const { !S::MAY_HAVE_TILES } => None,
                    DType::BF16 => Some(super::tiled::BF16),
                    _ => <F as super::tiled::Tiled>::KERNEL,
                },
            }
        } else {
            unreachable!("a first twin is its own")
        })
    }
}

/// The bytes that expanding a span, or a pass over the panel, has the prefetches for.
pub(super) const fn panel_reach<S: Simd, F: Format>() -> usize {
    strip_rows::<S>() * span_cols(F::DTYPE) * F::MOST_BITS / 8 / PANEL_PASSES
}

const fn tile_tokens<S: Simd, F: Format>() -> usize {
    if S::IS_FALLBACK {
        1
    } else if S::REGISTERS >= 32 {
        6
    } else {
        F::SMALL_TILE
    }
}

fn prepare<S: Simd, F: Format>(simd: S, twin: DType, x: &[f32], record: &mut [u8]) {
    vectorized!(simd, F::prepare(simd, twin, x, bytemuck::from_bytes_mut(record)));
}

fn direct<S: Simd, F: Format>() -> Option<Direct<S>> {
    if const { S::IS_FALLBACK } {
        None
    } else {
        Some(Direct {
            one: stream::<S, F, 1>,
            tile: stream::<S, F, DIRECT_TILE>,
            reach: F::stream_fetches::<S>() * LINE,
        })
    }
}

fn stream<S: Simd, F: Format, const T: usize>(
    simd: S,
    spans: Span<'_>,
    x: Records<'_>,
    sums: &mut [f32],
    ahead: &mut Ahead,
) {
    fetching!(simd, ahead, {
        // Outside the closure, these would not be constants within it.
        let span_cols = const { span_cols(F::DTYPE) };
        let span_bytes = strip_rows::<S>() * span_cols / F::DTYPE.block_len() * F::DTYPE.block_bytes();
        let (Span { bytes, cols }, x) = (spans, x);
        let sums = &mut sums[..(T - 1) * SUMS_PITCH + strip_rows::<S>()];
        for index in 0..cols.div_ceil(span_cols) {
            let span = Span { bytes: &bytes[index * span_bytes..], cols: cols - index * span_cols };
            let x = bytemuck::cast_slice(&x.span(index)[..T * size_of::<F::Record>()]);
            F::stream(simd, span, &x.as_chunks::<T>().0[0], sums, ahead);
        }
    });
}

fn expand<S: Simd, F: Format>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead) {
    fetching!(simd, ahead, F::expand(simd, span, &mut *panel, ahead));
}

fn multiply<S: Simd, F: Format>(simd: S, panel: Span<'_>, x: &[u8], sums: &mut [f32], ahead: &mut Ahead) {
    let (x, mut done): (&[F::Record], _) = (bytemuck::cast_slice(x), 0);
    macro_rules! tiles {
        ($($size:literal)*) => {$(
            if const { $size <= tile_tokens::<S, F>() } {
                let (tiles, _) = x[done..].as_chunks::<$size>();
                if !tiles.is_empty() {
                    let sums = &mut sums[done * SUMS_PITCH..];
                    fetching!(simd, ahead, {
                        let (panel, sums) = (panel, &mut *sums);
                        for (index, x) in tiles.iter().enumerate() {
                            let sums = &mut sums[index * $size * SUMS_PITCH..];
                            let sums = &mut sums[..($size - 1) * SUMS_PITCH + strip_rows::<S>()];
                            F::multiply(simd, panel, x, sums, ahead);
                        }
                    });
                    done += tiles.len() * $size;
                }
            }
        )*};
    }
    tiles!(6 4 1);
    debug_assert_eq!(done, x.len());
}
