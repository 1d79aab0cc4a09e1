//! Dividing up a dispatch's scratch.

use std::ops::Range;

use super::LINE;

/// Hands out consecutive ranges of a dispatch's scratch, each starting on a cache line.
#[derive(Default)]
pub(crate) struct ScratchPlan {
    pub(crate) bytes: usize,
}

impl ScratchPlan {
    /// Reserves `count` slots of `len` values of `T`.
    pub(crate) fn reserve<T>(&mut self, count: usize, len: usize) -> Slots {
        let bytes = len.saturating_mul(size_of::<T>());
        let slots = Slots { start: self.bytes, pitch: bytes.div_ceil(LINE).saturating_mul(LINE), bytes };
        self.bytes = self.bytes.saturating_add(count.saturating_mul(slots.pitch));
        slots
    }
}

/// Equal ranges of scratch: one for each thread, say.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    start: usize,
    pitch: usize,
    bytes: usize,
}

impl Slots {
    /// The bytes of one slot.
    pub(crate) fn one(&self, index: usize) -> Range<usize> {
        let start = self.start + index * self.pitch;
        start..start + self.bytes
    }

    /// The bytes of neighbouring slots, with their padding.
    pub(crate) fn several(&self, indices: Range<usize>) -> Range<usize> {
        self.start + indices.start * self.pitch..self.start + indices.end * self.pitch
    }
}
