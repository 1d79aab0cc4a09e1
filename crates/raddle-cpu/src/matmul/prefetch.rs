//! Fetching weights ahead of their use, at the pace of the arithmetic.
//!
//! A core has room for only so many loads on their way, so a burst of prefetches stalls it, and a pause leaves the
//! memory idle. Each pass over a span therefore fetches an equal share of a later one, a little at a time.

use crate::memory::LINE;
use crate::simd::Simd;

/// Memory that is to be prefetched while a span is worked on. It need not be valid.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    end: *const u8,
    /// The bytes that each pass should fetch.
    share: usize,
}

impl Ahead {
    pub(super) const NOTHING: Self = Self { next: std::ptr::null(), end: std::ptr::null(), share: 0 };

    /// `bytes`, to be fetched in the course of this many passes.
    #[inline]
    pub(super) fn new(bytes: &[u8], passes: usize) -> Self {
        let range = bytes.as_ptr_range();
        Self { next: range.start, end: range.end, share: (bytes.len() as u32).div_ceil(passes as u32) as usize }
    }

    /// How much a pass should [`fetch`](Self::fetch) in each of its steps.
    #[inline(always)]
    pub(super) fn pace(&self, steps: usize) -> usize {
        (self.share as u32).div_ceil(steps.max(1) as u32) as usize
    }

    /// Fetches the next `bytes`, in whole lines, as far as there are any.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&mut self, simd: S, bytes: usize) {
        let stop = self.next.wrapping_add(bytes).min(self.end);
        while self.next < stop {
            simd.prefetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }

    /// Fetches all that is left.
    #[inline(always)]
    pub(super) fn finish<S: Simd>(mut self, simd: S) {
        self.fetch(simd, self.end.addr().saturating_sub(self.next.addr()));
    }
}
