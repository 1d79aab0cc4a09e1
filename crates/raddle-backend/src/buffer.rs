//! A backend's memory, with what is needed to use it safely.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use raddle_ir::Mode;

use crate::error::{Error, Fault};
use crate::event::{BufferKey, Contents, Event, PageOwner};
use crate::memory::{Memory, MemoryKind, Usage};
use crate::sync::Mutex;
use crate::timeline::Timeline;
use crate::tracker::Tracker;

/// What to allocate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferSpec {
    /// For messages.
    pub name: String,
    /// The size.
    pub bytes: u64,
    /// What it is for.
    pub usage: Usage,
}

/// Memory of a device. Clones share it, and it is freed when the last clone, and the last program that uses it, go.
#[derive(Clone)]
pub struct Buffer(pub(crate) Arc<Allocation>);

pub(crate) struct Allocation {
    pub(crate) memory: Box<dyn Memory>,
    pub(crate) spec: BufferSpec,
    pub(crate) key: BufferKey,
    pub(crate) contents: Contents,
    pub(crate) tracker: Tracker,
    pub(crate) timeline: Arc<Timeline>,
    mapping: Mutex<Mapping>,
}

/// The temporary mapping of memory that has no lasting one, shared by those who read at the same time.
#[derive(Default)]
struct Mapping {
    users: u32,
    address: usize,
}

impl Buffer {
    pub(crate) fn new(timeline: &Arc<Timeline>, memory: Box<dyn Memory>, spec: BufferSpec, contents: Contents) -> Self {
        let (key, kind, address) = (BufferKey::fresh(), memory.kind(), memory.address());
        timeline.emit(|| Event::Allocated { buffer: key, queue: timeline.key, spec: &spec, kind, address, contents });
        let (tracker, mapping) = Default::default();
        Self(Arc::new(Allocation { memory, spec, key, contents, tracker, timeline: timeline.clone(), mapping }))
    }

    /// Its name, size and usage.
    pub fn spec(&self) -> &BufferSpec {
        &self.0.spec
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.0.memory.kind()
    }

    /// What [`Event`]s call it.
    pub fn key(&self) -> BufferKey {
        self.0.key
    }

    /// Tells the observer, if there is one, who owns each page that this buffer, a page table, now names: `owners`
    /// gives one for each entry.
    pub fn declare_page_owners(&self, owners: impl FnOnce() -> Vec<PageOwner>) {
        if let Some(observer) = &self.0.timeline.observer {
            observer.observe(&Event::PageOwners { table: self.0.key, owners: &owners() });
        }
    }
}

impl Allocation {
    pub(crate) fn error(&self, fault: Fault) -> Error {
        self.timeline.error(format!("accessing {}", self.spec.name), fault)
    }

    pub(crate) fn check_range(&self, range: &Range<u64>, mode: Mode) -> Result<(), Fault> {
        let BufferSpec { name, bytes, .. } = &self.spec;
        if range.start > range.end || range.end > *bytes {
            Err(Fault::Invalid(format!("bytes {range:?} are not within the {bytes} of {name}")))
        } else if mode == Mode::Write && self.contents == Contents::Constant {
            Err(Fault::Invalid(format!("{name} is read-only")))
        } else {
            Ok(())
        }
    }

    /// Whether a guard and a submission can ever conflict over it. Most weights cannot be mapped or cannot be written,
    /// and tracking them would be most of the host's work for a token.
    pub(crate) fn needs_tracking(&self) -> bool {
        match self.memory.host_ptr() {
            Some(_) => self.contents != Contents::Constant,
            None => self.memory.kind() != MemoryKind::DeviceLocal,
        }
    }

    /// The mode in which a submission that uses the buffer in `mode` must be tracked. Memory that cannot be mapped
    /// while it is in use conflicts with every guard, as if it were written.
    pub(crate) fn tracked_mode(&self, mode: Mode) -> Mode {
        if self.memory.host_ptr().is_some() { mode } else { Mode::Write }
    }

    /// Maps the memory until the result is dropped.
    ///
    /// # Safety
    /// For that long, nothing else accesses it in conflict with `mode`, and no device uses it at all unless it has a
    /// lasting mapping.
    pub(crate) unsafe fn map(&self, mode: Mode) -> Result<Mapped<'_>, Fault> {
        if let Some(start) = self.memory.host_ptr() {
            return Ok(Mapped { start: start.as_ptr(), temporary: None });
        }
        if self.memory.kind() == MemoryKind::DeviceLocal {
            return Err(Fault::Invalid("the host cannot map device-local memory".to_owned()));
        }
        let mut mapping = self.mapping.lock();
        if mapping.users == 0 {
            // SAFETY: nobody has it mapped, and the caller keeps devices away.
            mapping.address = unsafe { self.memory.map(mode) }.map(NonNull::expose_provenance)?.get();
        }
        mapping.users += 1;
        Ok(Mapped { start: std::ptr::with_exposed_provenance_mut(mapping.address), temporary: Some(self) })
    }

    /// After the host has written, flushes; before it reads, invalidates. Coherent memory needs neither.
    pub(crate) fn synchronize(&self, mode: Mode) -> Result<(), Fault> {
        if self.memory.kind() == MemoryKind::HostNonCoherent {
            let done = if mode == Mode::Write { self.memory.flush() } else { self.memory.invalidate() }?;
            if done < self.spec.bytes {
                self.timeline.emit(|| Event::LeftStale { buffer: self.key, range: done..self.spec.bytes, mode });
            }
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.timeline.emit(|| Event::Freed { buffer: self.key });
    }
}

/// The host's view of an allocation.
pub(crate) struct Mapped<'a> {
    pub(crate) start: *mut u8,
    temporary: Option<&'a Allocation>,
}

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        if let Some(allocation) = self.temporary {
            let mut mapping = allocation.mapping.lock();
            mapping.users -= 1;
            if mapping.users == 0 {
                // SAFETY: this was the mapping's last user.
                unsafe { allocation.memory.unmap() };
            }
        }
    }
}
