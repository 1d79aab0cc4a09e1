//! Memory that a thread is likely to read soon, and so prefetches while it has nothing else to do.

// These order nothing, so loom need not explore them.
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::LINE;

/// Lines that are prefetched between two looks for work.
const BURST: usize = 16;

/// A range of addresses, which need not be valid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Upcoming {
    start: usize,
    len: usize,
}

impl Upcoming {
    pub(crate) fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.addr(), len }
    }

    /// Brings it into the second-level cache, as far as it gets before `done` holds.
    pub(crate) fn prefetch_until(self, done: impl Fn() -> bool) {
        for first in (0..self.len).step_by(BURST * LINE).take_while(|_| !done()) {
            for line in 0..BURST {
                prefetch(std::ptr::without_provenance(self.start.wrapping_add(first + line * LINE)));
            }
        }
    }
}

/// An [`Upcoming`] that one thread leaves for another. Reading half of an old one only wastes some prefetches.
#[derive(Default)]
pub(crate) struct Notice([AtomicUsize; 2]);

impl Notice {
    pub(crate) fn post(&self, Upcoming { start, len }: Upcoming) {
        self.0[0].store(start, Relaxed);
        self.0[1].store(len, Relaxed);
    }

    pub(crate) fn read(&self) -> Upcoming {
        Upcoming { start: self.0[0].load(Relaxed), len: self.0[1].load(Relaxed) }
    }
}

fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch accesses nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
    }
}
