//! One thread's product of a *band*, which is a few strips of a matrix in either layout, with a block of tokens.

use std::ops::Range;

use raddle_backend::HostOperand;
use raddle_ir::{DType, Operand};

use super::activations::Records;
use super::format::{BAND_ROWS, DIRECT_TILE, SUMS_PITCH, Span};
use super::layout::{self, FileSpan, SPAN_BYTES, span_cols, strip_rows};
use super::method::Method;
use super::prefetch::{Ahead, fetch_all};
use crate::memory::{LINE, ScratchPlan, Shared, Slots};
use crate::pool::Claim;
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

/// Each of the `pieces` that a claim's tasks make, with the one that is likely to follow it.
pub(super) fn with_next<T, I: Iterator<Item = T> + Clone>(
    claim: Claim,
    pieces: impl Fn(Range<usize>) -> I,
) -> impl Iterator<Item = (T, Option<T>)> {
    let own = pieces(claim.tasks);
    own.clone().zip(own.chain(pieces(claim.next)).skip(1).map(Some).chain(std::iter::once_with(|| None)))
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

    fn strips<S: Simd>(&self) -> usize {
        (self.skipped + self.rows).div_ceil(strip_rows::<S>())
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
        let strips = band.strips::<S>();
        let sums = &mut room[..x.tokens.next_multiple_of(DIRECT_TILE) * SUMS_PITCH];
        sums.chunks_exact_mut(SUMS_PITCH).for_each(|sums| sums[..strips * height].fill(0.0));

        // SAFETY: it is dropped before this returns, and nothing that is called here chooses another.
        let method = unsafe { Method::choose(simd, band.dtype, x.tokens) };
        let mut order = Order::new(band, next, &method, x.tokens);
        let fetched = if self.fetched.as_ptr() == band.bytes.as_ptr() { self.fetched.len() } else { 0 };
        fetch_all(simd, clipped(band.bytes, fetched..order.lead.max(fetched)));
        self.fetched = if order.by_strips { clipped(order.next, 0..order.lead) } else { &[] };

        while let Some(Stretch { strip, span, cols, start, home }) = order.advance::<S>() {
            let mut ahead = order.later(simd, start, home.clone());
            let packed = match band.pitch {
                None => &band.bytes[start..][home],
                Some(pitch) => {
                    let (rows, packed) = (&band.bytes[start + home.start / height..], &mut self.packed[..home.len()]);
                    layout::pack(simd, band.dtype, FileSpan { rows, pitch }, packed, self.room, &mut ahead);
                    packed
                }
            };
            let (packed, sums) = (Span { bytes: packed, cols }, &mut sums[strip * height..]);
            method.multiply(packed, x.skip(span, 0), sums, self.room, &mut ahead);
        }
        Products { sums: &mut sums[..x.tokens * SUMS_PITCH], wanted: band.skipped..band.skipped + band.rows }
    }
}

/// Neighbouring spans of one strip, which are multiplied in one go.
struct Stretch {
    strip: usize,
    /// The first of them.
    span: usize,
    cols: usize,
    /// Where the strip begins in the band.
    start: usize,
    /// Their bytes in the strip, were it in the home layout.
    home: Range<usize>,
}

/// The order in which the spans of a band are taken, and what to prefetch during each.
struct Order<'a> {
    band: Band<'a>,
    next: &'a [u8],
    /// Strip by strip, which is the order of memory, or else all the strips' first spans, then their second ones.
    by_strips: bool,
    /// Whether a stretch may have several spans.
    streams: bool,
    lead: usize,
    /// Bytes from one prefetch to the next.
    stride: usize,
    /// The bytes in a strip's span, and in all of them.
    span_bytes: usize,
    home_bytes: usize,
    strip_bytes: usize,
    spans: usize,
    /// The strip and the span that come next.
    place: (usize, usize),
}

impl<'a> Order<'a> {
    fn new<S: Simd>(band: Band<'a>, next: Option<Band<'a>>, method: &Method<S>, tokens: usize) -> Self {
        let (by_strips, span_cols) = (tokens <= FEW_TOKENS, span_cols(band.dtype));
        let span_bytes = strip_rows::<S>() * band.bytes_of(span_cols);
        let reach = method.reach(span_bytes) + if band.pitch.is_some() { span_bytes } else { 0 };
        Self {
            band,
            next: next.map_or(&[], |next| next.bytes),
            by_strips,
            streams: method.streams() && band.pitch.is_none(),
            lead: if by_strips { band.lead::<S>().min(band.bytes.len()) } else { 0 },
            stride: (LINE * span_bytes).div_ceil(reach),
            span_bytes,
            home_bytes: strip_rows::<S>() * band.bytes_of(band.cols),
            strip_bytes: band.strip_bytes::<S>(),
            spans: band.cols.div_ceil(span_cols),
            place: (0, 0),
        }
    }

    #[inline]
    fn advance<S: Simd>(&mut self) -> Option<Stretch> {
        let Self { band, span_bytes, spans, place: (strip, span), .. } = *self;
        if strip == band.strips::<S>() || span == spans {
            return None;
        }
        let start = strip * self.strip_bytes;
        // A stretch ends where its prefetching passes on to the next band.
        let turn = (band.bytes.len() - self.lead).saturating_sub(start);
        let end = match self.streams {
            false => span + 1,
            true if turn <= span * span_bytes || turn >= self.home_bytes => spans,
            true => turn.div_ceil(span_bytes),
        };
        self.place = match self.by_strips {
            true if end < spans => (strip, end),
            true => (strip + 1, 0),
            false if strip + 1 < band.strips::<S>() => (strip + 1, span),
            false => (0, end),
        };
        let cols = band.cols.min(end * span_cols(band.dtype)) - span * span_cols(band.dtype);
        Some(Stretch { strip, span, cols, start, home: span * span_bytes..self.home_bytes.min(end * span_bytes) })
    }

    /// What to fetch during the stretch that would be the bytes `home` of the strip at `start` in the home layout.
    #[inline]
    fn later<S: Simd>(&self, simd: S, start: usize, home: Range<usize>) -> Ahead {
        let Band { bytes: own, pitch, .. } = self.band;
        let from = |bytes: &[u8], first: usize| match bytes.get(first..) {
            None | Some([]) => Ahead::idle(own),
            Some(bytes) => Ahead::new(bytes, self.stride),
        };
        if self.by_strips {
            let (first, end) = (start + home.start + self.lead, start + home.end + self.lead);
            if let Some(first) = first.checked_sub(own.len()) {
                return from(self.next, first);
            }
            fetch_all(simd, clipped(self.next, 0..end.saturating_sub(own.len())));
            return from(own, first);
        }
        // The same strip's next span, and after its last the first one of the strip in its place in the next band.
        let (bytes, first) = if home.end == self.home_bytes { (self.next, 0) } else { (own, home.end) };
        let Some(pitch) = pitch else { return from(bytes, start + first) };
        for row in 0..strip_rows::<S>() {
            let first = start + row * pitch + first / strip_rows::<S>();
            fetch_all(simd, clipped(bytes, first..first + self.span_bytes / strip_rows::<S>()));
        }
        Ahead::idle(own)
    }
}
