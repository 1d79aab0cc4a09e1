//! One strip of a matrix: packing it, and multiplying it by a block of tokens.

use std::ops::Range;

use super::format::{FileSpan, Format, Weights, strip_rows};

use crate::simd::{Simd, vectorized, with_tile};

/// A strip's weights.
#[derive(Clone, Copy)]
pub(super) enum Strip<'a> {
    /// In the home layout.
    Home(&'a [u8]),
    /// As the file has them, in rows that are `pitch` bytes apart. There may be fewer rows than a strip's.
    File { rows: &'a [u8], pitch: usize },
}

/// The prepared activations of all the live tokens: the records of the first span, then those of the next.
pub(super) struct Activations<'a, F: Format> {
    pub(super) records: &'a [F::Record],
    pub(super) tokens: usize,
    pub(super) cols: usize,
}

/// A thread's room for one span.
pub(super) struct Panels<'a> {
    pub(super) packed: &'a mut [u8],
    pub(super) expanded: &'a mut [u8],
}

/// The columns of each span, and their bytes in a row.
fn spans<F: Format>(cols: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let bytes = |cols: usize| F::DTYPE.bytes(cols as u64) as usize;
    (0..cols).step_by(F::SPAN).map(move |first| {
        let end = cols.min(first + F::SPAN);
        (end - first, bytes(first)..bytes(end))
    })
}

/// Packs whole rows of `cols` columns.
pub(super) fn pack<S: Simd, F: Format>(simd: S, rows: &[u8], cols: usize, strip: &mut [u8]) {
    for (_, bytes) in spans::<F>(cols) {
        let packed = &mut strip[bytes.start * strip_rows::<S>()..bytes.end * strip_rows::<S>()];
        pack_span::<S, F>(simd, &FileSpan { rows, pitch: F::DTYPE.bytes(cols as u64) as usize, bytes }, packed);
    }
}

fn pack_span<S: Simd, F: Format>(simd: S, source: &FileSpan<'_>, packed: &mut [u8]) {
    if source.rows.len() <= (strip_rows::<S>() - 1) * source.pitch {
        packed.fill(0);
    }
    vectorized!(simd, F::pack(simd, source, packed));
}

/// Sets `sums`, a strip's rows for each of `tokens`, to the products of those tokens with the strip.
///
/// A few tokens take each span apart in registers as it streams by. Many tokens expand it once, into a panel that
/// stays in the first-level cache while they all pass over it.
pub(super) fn multiply<S: Simd, F: Format>(
    simd: S,
    strip: Strip<'_>,
    x: &Activations<'_, F>,
    tokens: Range<usize>,
    panels: &mut Panels<'_>,
    sums: &mut [f32],
) {
    let (height, tile) = (strip_rows::<S>(), F::tile_tokens::<S>());
    let tiled = if tokens.len() < 2 * tile { 0 } else { tokens.len() - tokens.len() % tile };
    sums.fill(0.0);
    for ((cols, bytes), records) in spans::<F>(x.cols).zip(x.records.chunks_exact(x.tokens)) {
        let packed = match strip {
            Strip::Home(strip) => &strip[bytes.start * height..bytes.end * height],
            Strip::File { rows, pitch } => {
                let packed = &mut panels.packed[..bytes.len() * height];
                pack_span::<S, F>(simd, &FileSpan { rows, pitch, bytes }, packed);
                packed
            }
        };
        let records = &records[tokens.clone()];
        if tiled > 0 {
            vectorized!(simd, F::expand(simd, packed, cols, panels.expanded));
            let (panel, records) = (&*panels.expanded, &records[..tiled]);
            with_tile!(T in [6, 4] <= F::tile_tokens::<S>(), vectorized!(simd, {
                for (records, sums) in records.chunks_exact(T).zip(sums.chunks_exact_mut(T * strip_rows::<S>())) {
                    F::multiply::<S, T>(simd, Weights::Expanded(panel), cols, records, sums);
                }
            }));
        }
        let mut done = tiled;
        while done < records.len() {
            let (records, sums) = (&records[done..], &mut sums[done * height..]);
            done += with_tile!(T in [4, 3, 2, 1] <= records.len(), {
                vectorized!(simd, F::multiply::<S, T>(simd, Weights::Packed(packed), cols, records, sums));
            });
        }
    }
}
