//! The host's access to buffers: through guards, or, unsafely, around them.

use std::ops::{Deref, DerefMut, Range};
use std::panic::Location;
use std::sync::{Arc, Weak};

use raddle_ir::Mode;

use crate::buffer::{Allocation, Buffer, Mapped};
use crate::error::{Error, Fault};
use crate::event::{BufferKey, Event, HostAccess};
use crate::timeline::Timeline;

/// A guard's entry in its buffer's tracker.
struct Entry<'a> {
    allocation: &'a Allocation,
    mode: Mode,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.allocation.tracker.leave(self.mode);
    }
}

/// Read access to a range of a buffer. While it lives, work that writes the buffer cannot be submitted.
pub struct ReadGuard<'a> {
    // Fields drop in this order: the memory must be unmapped before devices are let back in.
    mapped: Mapped<'a>,
    entry: Entry<'a>,
    range: Range<u64>,
}

impl<'a> ReadGuard<'a> {
    fn acquire(allocation: &'a Allocation, range: Range<u64>, mode: Mode) -> Result<Self, Error> {
        let error = |fault| allocation.error(fault);
        allocation.check_range(&range, mode).map_err(error)?;
        let conflicts = allocation.tracker.enter(mode).map_err(|_| error(Fault::Guarded("it".to_owned())))?;
        let entry = Entry { allocation, mode };
        conflicts.iter().try_for_each(|timepoint| timepoint.wait())?;
        // SAFETY: the conflicting work is complete, and the entry keeps out more until after the mapping is gone.
        let mapped = unsafe { allocation.map(mode) }.map_err(error)?;
        // A writer invalidates too: its flush would otherwise put stale cache lines over the device's writes.
        allocation.synchronize(Mode::Read).map_err(error)?;
        Ok(Self { mapped, entry, range })
    }

    fn bytes(&self) -> *mut [u8] {
        let start = self.mapped.start.wrapping_add(self.range.start as usize);
        std::ptr::slice_from_raw_parts_mut(start, (self.range.end - self.range.start) as usize)
    }

    fn announce(&self, written: &[u8], caller: &'static Location<'static>) {
        let Entry { allocation, mode } = self.entry;
        let access = || HostAccess { buffer: allocation.key, range: self.range.clone(), mode, written, caller };
        allocation.timeline.emit(|| Event::Guarded(access()));
    }
}

impl Deref for ReadGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range was checked and is mapped, and nothing else writes it while the entry lives.
        unsafe { &*self.bytes() }
    }
}

/// Write access to a range of a buffer. While it lives, no work on the buffer can be submitted.
///
/// Dropping it flushes; [`finish`](Self::finish) also tells whether that worked.
pub struct WriteGuard<'a> {
    guard: ReadGuard<'a>,
    /// Where the guard was taken; `None` once its writes have been published.
    caller: Option<&'static Location<'static>>,
}

impl WriteGuard<'_> {
    /// Makes the writes visible to the device and lets go of the buffer.
    pub fn finish(mut self) -> Result<(), Error> {
        self.publish(&[])
    }

    fn publish(&mut self, written: &[u8]) -> Result<(), Error> {
        let Some(caller) = self.caller.take() else { return Ok(()) };
        self.guard.announce(written, caller);
        let allocation = self.guard.entry.allocation;
        allocation.synchronize(Mode::Write).map_err(|fault| allocation.error(fault))
    }
}

impl Deref for WriteGuard<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.guard
    }
}

impl DerefMut for WriteGuard<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range was checked and is mapped, and nothing else touches it while a writer's entry lives.
        unsafe { &mut *self.guard.bytes() }
    }
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        // A flush fails only when the device is out of memory or lost, which its next submission will report.
        self.publish(&[]).ok();
    }
}

impl Buffer {
    /// Waits for the work that writes the buffer, then lets the host read `range`.
    #[track_caller]
    pub fn read(&self, range: Range<u64>) -> Result<ReadGuard<'_>, Error> {
        let guard = ReadGuard::acquire(&self.0, range, Mode::Read)?;
        guard.announce(&[], Location::caller());
        Ok(guard)
    }

    /// Waits for all work on the buffer, then lets the host write `range`.
    #[track_caller]
    pub fn write(&self, range: Range<u64>) -> Result<WriteGuard<'_>, Error> {
        Ok(WriteGuard { guard: ReadGuard::acquire(&self.0, range, Mode::Write)?, caller: Some(Location::caller()) })
    }

    /// Writes `bytes` at `offset` under a guard.
    #[track_caller]
    pub fn write_bytes(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let mut guard = self.write(offset..offset.saturating_add(bytes.len() as u64))?;
        guard.copy_from_slice(bytes);
        guard.publish(bytes)
    }

    /// A handle for access with no guard, if the buffer has a lasting mapping.
    pub fn raw(&self) -> Option<RawBuffer> {
        self.0.memory.host_ptr()?;
        Some(RawBuffer { allocation: Arc::downgrade(&self.0), key: self.0.key, timeline: self.0.timeline.clone() })
    }
}

/// The way around the guards, for callers who order their accesses themselves. It neither waits, flushes nor
/// invalidates, and does not keep the buffer alive. The sanitizer sees every access.
#[derive(Clone)]
pub struct RawBuffer {
    allocation: Weak<Allocation>,
    key: BufferKey,
    timeline: Arc<Timeline>,
}

impl RawBuffer {
    /// Writes `bytes` at `offset`.
    ///
    /// # Safety
    /// No guard holds the buffer, and all submitted work that uses these bytes has been waited for.
    #[track_caller]
    pub unsafe fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let (_allocation, target) = self.locate(offset, bytes.len(), Mode::Write, bytes)?;
        // SAFETY: the range was checked, the allocation is held, and the caller excludes other accesses.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from `offset`.
    ///
    /// # Safety
    /// No write guard holds the buffer, and all submitted work that writes these bytes has been waited for.
    #[track_caller]
    pub unsafe fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let (_allocation, source) = self.locate(offset, bytes.len(), Mode::Read, &[])?;
        // SAFETY: the range was checked, the allocation is held, and the caller excludes writes.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    #[track_caller]
    fn locate(&self, offset: u64, len: usize, mode: Mode, written: &[u8]) -> Result<(Arc<Allocation>, *mut u8), Error> {
        let (range, caller) = (offset..offset.saturating_add(len as u64), Location::caller());
        let allocation = self.allocation.upgrade();
        if let Some(allocation) = &allocation {
            allocation.check_range(&range, mode).map_err(|fault| allocation.error(fault))?;
        }
        self.timeline.emit(|| Event::Unguarded(HostAccess { buffer: self.key, range, mode, written, caller }));
        let start = allocation.as_ref().and_then(|allocation| allocation.memory.host_ptr());
        let freed = || self.timeline.error("raw access", Fault::Invalid("the buffer has been freed".to_owned()));
        allocation.zip(start.map(|start| start.as_ptr().wrapping_add(offset as usize))).ok_or_else(freed)
    }
}
