//! Fetching weights ahead of their use, at the pace of the arithmetic.
//!
//! A core has room for only so many loads on their way, so a burst of prefetches stalls it, and a pause leaves the
//! memory idle. Each pass over a span therefore has prefetches all through it, in a number that is fixed when it is
//! compiled. The more passes there are, the less each prefetch advances, so that together they cover one later span.

use crate::memory::LINE;
use crate::simd::Simd;

/// A pass over a packed span has a prefetch for each of its lines. Over an expanded one there are at least this many
/// passes, so each has only that part of what the largest span of its kind needs.
pub(super) const PANEL_PASSES: usize = 3;

/// Where the prefetching has got to. The address need not be valid.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    /// Bytes from one prefetch to the next.
    stride: usize,
}

impl Ahead {
    /// From the start of `bytes` on.
    #[inline]
    pub(super) fn new(bytes: &[u8], stride: usize) -> Self {
        Self { next: bytes.as_ptr(), stride }
    }

    /// Stays at `bytes`, which are in use anyway. An invalid address would cost a walk of the page tables each time.
    #[inline]
    pub(super) fn idle(bytes: &[u8]) -> Self {
        Self::new(bytes, 0)
    }

    /// Issues `count` prefetches.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&mut self, simd: S, count: usize) {
        for _ in 0..count {
            simd.prefetch(self.next);
            self.next = self.next.wrapping_add(self.stride);
        }
    }

    /// Issues the part of `count` prefetches that falls to one of `steps` steps.
    #[inline(always)]
    pub(super) fn fetch_part<S: Simd>(&mut self, simd: S, count: usize, step: usize, steps: usize) {
        self.fetch(simd, (step + 1) * count / steps - step * count / steps);
    }
}

/// Fetches all of `bytes` at once.
#[inline]
pub(super) fn fetch_all<S: Simd>(simd: S, bytes: &[u8]) {
    Ahead::new(bytes, LINE).fetch(simd, bytes.len().div_ceil(LINE));
}

/// Fetches one of `parts` parts of the next tile of records but one. Several streams that are this short are more than
/// the processor foresees.
#[inline(always)]
pub(super) fn fetch_records<S: Simd, T>(simd: S, tile: &T, part: usize, parts: usize) {
    let bytes = size_of::<T>() / parts;
    let next = std::ptr::from_ref(tile).wrapping_add(2).cast::<u8>().wrapping_add(part * bytes);
    Ahead { next, stride: LINE }.fetch(simd, bytes.div_ceil(LINE));
}

/// Evaluates `$body` with the instructions of `$simd`, and with `$ahead` in registers meanwhile.
macro_rules! fetching {
    ($simd:expr, $ahead:ident, $body:expr) => {
        *$ahead = $crate::simd::vectorized!($simd, {
            let $ahead = &mut { *$ahead };
            $body;
            *$ahead
        })
    };
}
pub(super) use fetching;
