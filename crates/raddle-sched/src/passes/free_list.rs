//! Hands out ranges of an arena that grows as needed.

use std::ops::Range;

/// The free ranges of an arena, in order and not touching. The last one reaches to the arena's size limit.
pub(super) struct FreeList(Vec<Range<u64>>);

impl FreeList {
    pub(super) fn new(limit: u64) -> Self {
        Self(std::iter::once(0..limit).collect())
    }

    /// Takes `bytes` from the start of the smallest range that has them.
    pub(super) fn take(&mut self, bytes: u64) -> Option<u64> {
        let length = |range: &Range<u64>| range.end - range.start;
        let best = self.0.iter_mut().filter(|range| length(range) >= bytes).min_by_key(|range| length(range))?;
        let offset = best.start;
        best.start += bytes;
        self.0.retain(|range| !range.is_empty());
        Some(offset)
    }

    pub(super) fn give_back(&mut self, range: Range<u64>) {
        self.0.insert(self.0.partition_point(|free| free.start < range.start), range);
        self.0.dedup_by(|next, merged| {
            let touches = merged.end == next.start;
            if touches {
                merged.end = next.end;
            }
            touches
        });
    }
}
