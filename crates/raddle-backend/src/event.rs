//! What an observer, such as the sanitizer, is told about memory and ordering.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use raddle_ir::{Extents, Mode};

use crate::backend::{Barriers, DeviceInfo};
use crate::buffer::{Buffer, BufferSpec};
use crate::command::{Command, Relay};
use crate::memory::{Address, MemoryKind};
use crate::timeline::Timepoint;

/// Watches devices. It is called on the thread that causes each event, and must not call back into a device.
pub trait Observer: Send + Sync + 'static {
    /// Takes note of `event`.
    fn observe(&self, event: &Event<'_>);
}

/// Something that bears on memory or ordering.
///
/// Work is announced when it is queued, not when it runs, so the events of a single-threaded program are the same
/// under every timing.
pub enum Event<'a> {
    /// A device was opened.
    Opened {
        /// Its queue.
        queue: QueueKey,
        /// What it is.
        info: &'a DeviceInfo,
    },
    /// A device is gone, with all its buffers and programs.
    Closed {
        /// Its queue.
        queue: QueueKey,
    },
    /// A buffer came into being.
    Allocated {
        /// The buffer.
        buffer: BufferKey,
        /// Its device's queue.
        queue: QueueKey,
        /// Its name, size and usage.
        spec: &'a BufferSpec,
        /// Where it lives.
        kind: MemoryKind,
        /// Where it is physically.
        address: Address,
        /// What it holds.
        contents: Contents,
    },
    /// A buffer is about to be freed.
    Freed {
        /// The buffer.
        buffer: BufferKey,
    },
    /// The host took a read guard, or is letting go of a write guard. Guards invalidate and flush.
    Guarded(HostAccess<'a>),
    /// The host is about to touch a buffer with no guard.
    Unguarded(HostAccess<'a>),
    /// A backend was asked to flush (after a write) or invalidate (before a read) a buffer, and left out a part.
    LeftStale {
        /// The buffer.
        buffer: BufferKey,
        /// The part.
        range: Range<u64>,
        /// How the host uses it.
        mode: Mode,
    },
    /// Work was queued.
    Submitted(Submission<'a>),
    /// The host has waited until a queue reached a value.
    HostWaited {
        /// The queue.
        queue: QueueKey,
        /// The value.
        value: u64,
    },
    /// A page allocator says who owns the pages that a page table names, until the table is written again.
    PageOwners {
        /// The buffer that holds the table.
        table: BufferKey,
        /// One for each entry, row after row.
        owners: &'a [PageOwner],
    },
}

/// An access by the host.
pub struct HostAccess<'a> {
    /// The buffer.
    pub buffer: BufferKey,
    /// The bytes.
    pub range: Range<u64>,
    /// Read or write.
    pub mode: Mode,
    /// What a write put there, if it came from a slice; otherwise empty, since mapped memory may be slow to read.
    pub written: &'a [u8],
    /// The source line.
    pub caller: &'static Location<'static>,
}

/// A run of a program, with the waits that its queue will make and the barriers that its backend has recorded.
pub struct Submission<'a> {
    /// What it signals.
    pub timepoint: &'a Timepoint,
    /// What it waits for.
    pub waits: &'a [Timepoint],
    /// Its live rows.
    pub live: Extents,
    /// What it does.
    pub work: &'a Arc<Work>,
    /// The buffer behind each id.
    pub buffers: &'a [Buffer],
    /// The source line.
    pub caller: &'static Location<'static>,
}

/// What each run of a program does.
#[derive(Debug)]
pub struct Work {
    /// The program's name.
    pub name: String,
    /// The host's part.
    pub relays: Vec<Relay>,
    /// The device's part. The barriers among these are only what was asked for.
    pub commands: Vec<Command>,
    /// The barriers that were really issued.
    pub barriers: Barriers,
}

/// What a new buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Nothing that may be read.
    Undefined,
    /// Zeros.
    Zeros,
    /// Bytes that never change.
    Constant,
    /// The caller's bytes, which the caller could change behind any guard.
    Imported,
}

/// Whose a KV page is, seen from the row of a page table that names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageOwner {
    /// That row's sequence alone, which may write it.
    Own,
    /// Several sequences, which may only read it.
    Shared,
    /// Another sequence, or none.
    Other,
}

/// A queue's identity, never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueKey(u64);

/// A buffer's identity, never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferKey(u64);

static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

impl QueueKey {
    pub(crate) fn fresh() -> Self {
        Self(NEXT_KEY.fetch_add(1, Ordering::Relaxed))
    }
}

impl BufferKey {
    pub(crate) fn fresh() -> Self {
        Self(NEXT_KEY.fetch_add(1, Ordering::Relaxed))
    }
}
