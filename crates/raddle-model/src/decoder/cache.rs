//! The size of what a decoder remembers of its sequences.

use raddle_ir::{Blob, DType, PAGE_TOKENS};

/// The size of the KV cache, in pages of [`PAGE_TOKENS`] positions, and of the states that are not paged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    /// The pages that all sequences share.
    pub pages: u32,
    /// The most pages that one sequence can have.
    pub pages_per_sequence: u32,
    /// How many sequences can hold tokens at once, in a graph with [`slots`](super::DecoderGraph::slots).
    pub slots: u32,
    /// The most tokens in a step.
    pub step_tokens: u32,
    /// How keys and values are stored: `F16` or `Q8_0`.
    pub dtype: DType,
}

impl CacheSize {
    /// An `F16` cache for `context` tokens, in one sequence or spread over up to `sequences`.
    pub fn new(context: u32, sequences: u32, step_tokens: u32) -> Self {
        let pages_per_sequence = context.div_ceil(PAGE_TOKENS);
        // Each further sequence may leave a page part-filled.
        let pages = pages_per_sequence.saturating_add(sequences.saturating_sub(1));
        Self { pages, pages_per_sequence, slots: sequences, step_tokens, dtype: DType::F16 }
    }

    /// The most tokens in a sequence.
    pub(super) fn reach(&self) -> u32 {
        self.pages_per_sequence.saturating_mul(PAGE_TOKENS)
    }

    /// Rings for attention over `window` positions, if they take less room than the pages do.
    pub(super) fn rings(&self, window: u32) -> Option<Rings> {
        // A step stores all its tokens before the first of them attends, and may start and end inside pages.
        let len = window.saturating_add(self.step_tokens).div_ceil(PAGE_TOKENS) + 1;
        let pages = len.checked_mul(self.slots).filter(|&pages| pages < self.pages)?;
        Some(Rings { len, pages, rewind: (len - 1).saturating_mul(PAGE_TOKENS) - window })
    }
}

/// A pool in which each slot has a few pages, and reuses them in turn as its window moves on.
#[derive(Clone, Copy)]
pub(super) struct Rings {
    /// The pages of one slot.
    len: u32,
    /// Those of all.
    pub pages: u32,
    /// How far a sequence can be cut back before its window would reach a page that has been reused.
    pub rewind: u32,
}

impl Rings {
    /// The page table: a row for each slot. It never changes, and is made only when it is loaded.
    pub fn table(self, cache: CacheSize) -> Blob {
        let row_bytes = cache.pages_per_sequence as usize * size_of::<u32>();
        Blob::derived(cache.slots as usize, row_bytes, move |slot, row| {
            let pages = (0..self.len).cycle().map(|page| slot as u32 * self.len + page);
            row.as_chunks_mut().0.iter_mut().zip(pages).for_each(|(entry, page)| *entry = page.to_le_bytes());
        })
    }
}
