//! The physical pools that buffers come from, and counting what is taken from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A physical pool of memory, as one backend sees it at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heap {
    /// Equal for all backends that draw on this pool, whatever their API.
    pub id: String,
    /// It is carved from the host's RAM, so what it gives out is missing there too.
    pub is_host_memory: bool,
    /// Its size, if the API tells.
    pub size: Option<u64>,
    /// How much more this process may allocate from it now, if the API tells.
    pub available: Option<u64>,
    /// What this backend holds of it, with its allocator's slack.
    pub allocated: u64,
    /// The most that this backend has held of it.
    pub peak: u64,
}

/// Counts the bytes that a backend holds of one [`Heap`]. Clones share the count.
#[derive(Clone, Debug, Default)]
pub struct Tally(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    allocated: AtomicU64,
    peak: AtomicU64,
}

impl Tally {
    /// Counts `bytes` until the result is dropped.
    pub fn charge(&self, bytes: u64) -> Charge {
        let allocated = self.0.allocated.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.0.peak.fetch_max(allocated, Ordering::Relaxed);
        Charge { tally: self.clone(), bytes }
    }

    /// The heap that this counts, supposing that nobody else draws on it.
    pub fn heap(&self, id: String, size: Option<u64>) -> Heap {
        let (allocated, peak) = (self.0.allocated.load(Ordering::Relaxed), self.0.peak.load(Ordering::Relaxed));
        let available = size.map(|size| size.saturating_sub(allocated));
        Heap { id, is_host_memory: false, size, available, allocated, peak }
    }
}

/// Bytes that a [`Tally`] counts for as long as this lives.
#[derive(Debug)]
#[must_use]
pub struct Charge {
    tally: Tally,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.tally.0.allocated.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
