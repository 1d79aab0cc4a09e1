//! Allocation, and the access of several threads to parts of one region.

use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;
use memmap2::MmapMut;
use raddle_backend::{Fault, HostDispatch, HostMemory, HostOperand};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;

/// Zeroed pages, huge ones where the system gives them, that take up RAM only once they are written.
pub(crate) fn allocate(bytes: u64) -> Result<HostMemory, Fault> {
    let pages =
        usize::try_from(bytes).ok().and_then(|bytes| MmapMut::map_anon(bytes).ok()).ok_or(Fault::OutOfMemory)?;
    // Linux joins neighbouring mappings that have the same advice, so matrices smaller than a huge page share one.
    // A kernel without huge pages refuses, which costs only speed.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages.into())
}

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

/// A region that threads share.
#[derive(Clone, Copy)]
pub(crate) struct Shared(NonNull<[u8]>);

// SAFETY: it only holds an address, which nothing but `unsafe` code follows.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Shared {
    pub(crate) fn new(memory: NonNull<[u8]>) -> Self {
        Self(memory)
    }

    /// The scratch of a dispatch.
    pub(crate) fn scratch(dispatch: &HostDispatch) -> Self {
        Self(dispatch.scratch.unwrap_or(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)))
    }

    /// The memory of an operand's whole tensor.
    pub(crate) fn tensor(operand: &HostOperand) -> Self {
        Self(operand.memory)
    }

    /// Some of its bytes, as values of `T`.
    ///
    /// # Safety
    /// The memory is alive, and nothing writes these bytes while the result is in use.
    #[inline]
    pub(crate) unsafe fn get<'a, T: Pod>(self, bytes: Range<usize>) -> &'a [T] {
        // SAFETY: the bytes are in bounds and initialised, and the caller excludes writes.
        bytemuck::cast_slice(unsafe { self.part(bytes).as_ref() })
    }

    /// Some of its bytes, to write.
    ///
    /// # Safety
    /// The memory is alive and writable, and nothing else touches these bytes while the result is in use.
    #[inline]
    pub(crate) unsafe fn get_mut<'a, T: Pod>(self, bytes: Range<usize>) -> &'a mut [T] {
        // SAFETY: the bytes are in bounds and initialised, and the caller excludes other accesses.
        bytemuck::cast_slice_mut(unsafe { self.part(bytes).as_mut() })
    }

    /// Where a byte is, for a prefetch.
    #[inline]
    pub(crate) fn address(self, byte: usize) -> *const u8 {
        self.0.cast::<u8>().as_ptr().wrapping_add(byte)
    }

    #[inline]
    fn part(self, bytes: Range<usize>) -> NonNull<[u8]> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.0.len(), "a range is outside its region");
        // SAFETY: the offset is within the region.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(bytes.start) }, bytes.len())
    }
}

/// Which bytes of its tensor hold some columns of one row of an `F32` operand.
#[inline]
pub(crate) fn cells(operand: &HostOperand, row: usize, cols: Range<usize>) -> Range<usize> {
    let first = row * operand.layout.stride as usize + operand.layout.first_col as usize;
    (first + cols.start) * size_of::<f32>()..(first + cols.end) * size_of::<f32>()
}
