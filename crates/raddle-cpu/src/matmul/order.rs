//! Where a band's weights are, the order in which they are read, and what is prefetched meanwhile.

use std::ops::Range;

use raddle_backend::HostOperand;
use raddle_ir::{DType, Operand};

use super::layout::{pack_reach, span_cols, strip_rows};
use super::method::Method;
use super::prefetch::{Ahead, fetch_all};
use crate::memory::{LINE, Shared};
use crate::simd::Simd;

/// How far ahead of the reading packed weights are prefetched: on Zen 5, the best of 2, 4, 8 and 16 KiB.
const PREFETCH_BYTES: usize = 8 << 10;

/// Up to this many tokens, their records stay in the cache from strip to strip, and memory sets the pace.
const FEW_TOKENS: usize = 24;

/// At most [`BAND_ROWS`](super::format::BAND_ROWS) rows of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    pub(super) dtype: DType,
    cols: usize,
    /// The strips that hold the rows.
    pub(super) bytes: &'a [u8],
    /// Bytes from one row to the next in the file's layout, or `None` in the home layout.
    pub(super) pitch: Option<usize>,
    /// Rows of the first strip that are not wanted.
    pub(super) skipped: usize,
    pub(super) rows: usize,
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

    pub(super) fn strips<S: Simd>(&self) -> usize {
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

/// Neighbouring spans of one strip, which are multiplied in one go.
pub(super) struct Stretch {
    pub(super) strip: usize,
    /// The first of them.
    pub(super) span: usize,
    pub(super) cols: usize,
    /// Where the strip begins in the band.
    pub(super) start: usize,
    /// Their bytes in the strip, were it in the home layout.
    pub(super) home: Range<usize>,
}

/// The order in which the spans of a band are taken, and what to prefetch during each.
pub(super) struct Order<'a> {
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
    pub(super) fn new<S: Simd>(band: Band<'a>, next: Option<Band<'a>>, method: &Method<S>, tokens: usize) -> Self {
        let (by_strips, span_cols) = (tokens <= FEW_TOKENS, span_cols(band.dtype));
        let span_bytes = strip_rows::<S>() * band.bytes_of(span_cols);
        let reach = method.reach() + if band.pitch.is_some() { pack_reach(span_bytes) } else { 0 };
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

    /// Fetches the band's start, but for what has been `fetched`. Gives what will have been of the next band.
    pub(super) fn begin<S: Simd>(&self, simd: S, fetched: &[u8]) -> &'a [u8] {
        let fetched = if fetched.as_ptr() == self.band.bytes.as_ptr() { fetched.len() } else { 0 };
        fetch_all(simd, clipped(self.band.bytes, fetched..self.lead.max(fetched)));
        clipped(self.next, 0..self.lead)
    }

    #[inline]
    pub(super) fn advance<S: Simd>(&mut self) -> Option<Stretch> {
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
    pub(super) fn later<S: Simd>(&self, simd: S, start: usize, home: Range<usize>) -> Ahead {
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
