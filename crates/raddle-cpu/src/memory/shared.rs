//! The access of several threads to parts of one region.

use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;
use raddle_backend::{HostDispatch, HostOperand};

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
