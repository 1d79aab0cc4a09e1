//! One thread's product of a *band*, which is a few strips of a matrix in either layout, with a block of tokens.

use std::ops::Range;

use raddle_backend::HostOperand;
use raddle_ir::{DType, Operand};

use super::activations::Records;
use super::format::{BAND_ROWS, DIRECT_TILE, SUMS_PITCH, Span};
use super::layout::{self, FileSpan, SPAN_BYTES, span_cols, strip_rows};
use super::method::Method;
use super::prefetch::Ahead;
use crate::memory::{ScratchPlan, Shared, Slots};
use crate::simd::Simd;

/// The most tokens in a block. On a Xeon, twice as many are within 10%, and a third as many lose a fifth.
const BLOCK_TOKENS: usize = 288;

/// How far ahead of the reading packed weights are prefetched: on Zen 5, the best of 2, 4, 8 and 16 KiB.
const PREFETCH_BYTES: usize = 8 << 10;

/// Up to this many tokens, their records stay in the cache from strip to strip, and memory sets the pace.
const FEW_TOKENS: usize = 24;

/// The size of the blocks that `tokens` tokens are cut into: about equal, and whole tiles on any instruction set.
pub(super) fn block_tokens(tokens: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(BLOCK_TOKENS).max(1)).next_multiple_of(48).max(1)
}

/// Cuts `strips`, of a matrix that has `rows` rows, into the rows of bands.
pub(super) fn bands<S: Simd>(strips: Range<usize>, rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = rows.min(strips.end * strip_rows::<S>());
    (strips.start * strip_rows::<S>()..end).step_by(BAND_ROWS).map(move |first| first..end.min(first + BAND_ROWS))
}

/// Each item with the one that follows it.
pub(super) fn with_next<T>(items: impl Iterator<Item = T> + Clone) -> impl Iterator<Item = (T, Option<T>)> {
    items.clone().zip(items.skip(1).map(Some).chain(std::iter::once_with(|| None)))
}

/// At most [`BAND_ROWS`] rows of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    pub(super) dtype: DType,
    cols: usize,
    /// The strips that hold the rows.
    bytes: &'a [u8],
    /// Bytes from one row to the next in the file's layout, or `None` in the home layout.
    pitch: Option<usize>,
    /// Rows of the first strip that are not wanted.
    skipped: usize,
    rows: usize,
}

impl<'a> Band<'a> {
    /// # Safety
    /// The matrix is alive, and nothing writes it.
    pub(super) unsafe fn new<S: Simd>(matrix: &'a HostOperand, rows: Range<usize>) -> Self {
        let Operand { ty, first_col, stride, home, .. } = matrix.layout;
        let bytes = |elements: u32| ty.dtype.bytes(elements.into()) as usize;
        let (range, pitch, skipped) = if home.is_some() {
            let skipped = rows.start % strip_rows::<S>();
            let end = rows.end.next_multiple_of(strip_rows::<S>());
            ((rows.start - skipped) * bytes(ty.cols)..end * bytes(ty.cols), None, skipped)
        } else {
            let start = |row: usize| row * bytes(stride) + bytes(first_col);
            (start(rows.start)..start(rows.end - 1) + bytes(ty.cols), Some(bytes(stride)), 0)
        };
        // SAFETY: the caller's promise.
        let bytes = unsafe { Shared::tensor(matrix).get(range) };
        Self { dtype: ty.dtype, cols: ty.cols as usize, bytes, pitch, skipped, rows: rows.len() }
    }

    fn bytes_of(&self, cols: usize) -> usize {
        self.dtype.bytes(cols as u64) as usize
    }

    /// Bytes from one strip to the next.
    fn strip_bytes<S: Simd>(&self) -> usize {
        strip_rows::<S>() * self.pitch.unwrap_or_else(|| self.bytes_of(self.cols))
    }

    /// How far the prefetching leads the reading. A strip in the file's layout is read across its rows, which are
    /// more streams than memory serves well, so it is fetched in order while the one before is read.
    fn lead<S: Simd>(&self) -> usize {
        let span = strip_rows::<S>() * self.bytes_of(span_cols(self.dtype));
        if self.pitch.is_some() { self.strip_bytes::<S>() } else { PREFETCH_BYTES.next_multiple_of(span) }
    }
}

/// The part of `range` that `bytes` has.
fn clipped(bytes: &[u8], range: Range<usize>) -> &[u8] {
    &bytes[range.start.min(bytes.len())..range.end.min(bytes.len())]
}

/// The products of a band with each token of a block.
pub(super) struct Products<'a> {
    sums: &'a mut [f32],
    wanted: Range<usize>,
}

impl Products<'_> {
    /// Each token's products.
    #[inline(always)]
    pub(super) fn tokens(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.sums.chunks_exact_mut(SUMS_PITCH).map(|sums| &mut sums[self.wanted.clone()])
    }
}

/// Where each thread's working memory is.
pub(super) struct Benches {
    panels: Slots,
    sums: Slots,
}

impl Benches {
    /// Reserves room for each thread to hold `products` sets of products, for blocks out of `tokens` tokens.
    pub(super) fn reserve(plan: &mut ScratchPlan, threads: usize, tokens: usize, products: usize) -> Self {
        Self {
            panels: plan.reserve::<u8>(threads, 3 * SPAN_BYTES),
            sums: plan.reserve::<f32>(
                threads,
                products * tokens.min(BLOCK_TOKENS).next_multiple_of(DIRECT_TILE) * SUMS_PITCH,
            ),
        }
    }

    /// One thread's bench, and its room for products.
    ///
    /// # Safety
    /// `scratch` is alive, and no other thread has this worker while the results are in use.
    pub(super) unsafe fn take<'a, S>(&self, simd: S, scratch: Shared, worker: usize) -> (Bench<'a, S>, &'a mut [f32]) {
        // SAFETY: the caller's promise, and the slots are distinct.
        let (panels, sums) =
            unsafe { (scratch.get_mut(self.panels.one(worker)), scratch.get_mut(self.sums.one(worker))) };
        let (packed, room) = panels.split_at_mut(SPAN_BYTES);
        (Bench { simd, packed, room, fetched: &[] }, sums)
    }
}

/// What one thread multiplies with.
pub(super) struct Bench<'a, S> {
    simd: S,
    packed: &'a mut [u8],
    room: &'a mut [u8],
    /// The start of the band that was announced as the next, as far as it has been prefetched.
    fetched: &'a [u8],
}

impl<'a, S: Simd> Bench<'a, S> {
    /// Multiplies `band` by `x`, into `room`. Meanwhile it begins to fetch `next`.
    pub(super) fn multiply<'r>(
        &mut self,
        band: Band<'a>,
        next: Option<Band<'a>>,
        x: Records<'_>,
        room: &'r mut [f32],
    ) -> Products<'r> {
        let (simd, height) = (self.simd, strip_rows::<S>());
        let (strips, spans) = ((band.skipped + band.rows).div_ceil(height), band.cols.div_ceil(span_cols(band.dtype)));
        let sums = &mut room[..x.tokens.next_multiple_of(DIRECT_TILE) * SUMS_PITCH];
        sums.chunks_exact_mut(SUMS_PITCH).for_each(|sums| sums[..strips * height].fill(0.0));

        let mut order = Order::new::<S>(band, next, x.tokens);
        let fetched = if self.fetched.as_ptr() == band.bytes.as_ptr() { self.fetched.len() } else { 0 };
        Ahead::new(clipped(band.bytes, fetched..order.lead.max(fetched)), 1).finish(simd);
        self.fetched = if order.by_strips { clipped(order.next, 0..order.lead) } else { &[] };

        // SAFETY: it is dropped before this returns, and nothing that is called here chooses another.
        let method = unsafe { Method::choose(simd, band.dtype, x.tokens) };
        let passes = method.passes() + usize::from(band.pitch.is_some());
        let (span_cols, strip_bytes) = (span_cols(band.dtype), band.strip_bytes::<S>());
        let (span_bytes, row_bytes) = (band.bytes_of(span_cols), band.bytes_of(band.cols));
        for _ in 0..strips * spans {
            let (strip, span) = order.advance(strips, spans);
            let (cols, bytes) = (
                span_cols.min(band.cols - span * span_cols),
                span * span_bytes..row_bytes.min((span + 1) * span_bytes),
            );
            let (start, home) = (strip * strip_bytes, bytes.start * height..bytes.end * height);
            let mut ahead = Ahead::new(order.later(simd, start, home.clone()), passes);
            let packed = match band.pitch {
                None => &band.bytes[start..][home],
                Some(pitch) => {
                    let (rows, packed) = (&band.bytes[start + bytes.start..], &mut self.packed[..home.len()]);
                    layout::pack(simd, band.dtype, FileSpan { rows, pitch }, packed, self.room, &mut ahead);
                    packed
                }
            };
            let (packed, sums) = (Span { bytes: packed, cols }, &mut sums[strip * height..]);
            method.multiply(packed, (x.span(span), x.size), sums, self.room, &mut ahead);
            ahead.finish(simd);
        }
        Products { sums: &mut sums[..x.tokens * SUMS_PITCH], wanted: band.skipped..band.skipped + band.rows }
    }
}

/// The order in which the spans of a band are taken, and what to prefetch during each.
struct Order<'a> {
    band: Band<'a>,
    next: &'a [u8],
    /// Strip by strip, which is the order of memory, or else all the strips' first spans, then their second ones.
    by_strips: bool,
    lead: usize,
    /// The strip and the span that come next.
    place: (usize, usize),
}

impl<'a> Order<'a> {
    fn new<S: Simd>(band: Band<'a>, next: Option<Band<'a>>, tokens: usize) -> Self {
        let by_strips = tokens <= FEW_TOKENS;
        let lead = if by_strips { band.lead::<S>().min(band.bytes.len()) } else { 0 };
        Self { band, next: next.map_or(&[], |next| next.bytes), by_strips, lead, place: (0, 0) }
    }

    #[inline]
    fn advance(&mut self, strips: usize, spans: usize) -> (usize, usize) {
        let (strip, span) = self.place;
        self.place = match self.by_strips {
            true if span + 1 < spans => (strip, span + 1),
            true => (strip + 1, 0),
            false if strip + 1 < strips => (strip + 1, span),
            false => (0, span + 1),
        };
        (strip, span)
    }

    /// What to fetch during the span that would be the bytes `home` of the strip at `start` in the home layout.
    #[inline]
    fn later<S: Simd>(&self, simd: S, start: usize, home: Range<usize>) -> &'a [u8] {
        let Band { bytes, pitch, .. } = self.band;
        if self.by_strips {
            let (first, end) = (start + home.start + self.lead, start + home.end + self.lead);
            return match first.checked_sub(bytes.len()) {
                None => clipped(bytes, first..end),
                Some(first) => clipped(self.next, first..end - bytes.len()),
            };
        }
        // The same strip's next span, and after its last the first one of the strip in its place in the next band.
        let is_last = home.end == strip_rows::<S>() * self.band.bytes_of(self.band.cols);
        let (bytes, first) = if is_last { (self.next, 0) } else { (bytes, home.end) };
        let len = strip_rows::<S>() * self.band.bytes_of(span_cols(self.band.dtype));
        let Some(pitch) = pitch else { return clipped(bytes, start + first..start + first + len) };
        for row in 0..strip_rows::<S>() {
            let first = start + row * pitch + first / strip_rows::<S>();
            Ahead::new(clipped(bytes, first..first + len / strip_rows::<S>()), 1).finish(simd);
        }
        &[]
    }
}
