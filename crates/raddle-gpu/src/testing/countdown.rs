//! Picks the call at which a planted fault strikes.

use std::sync::atomic::{AtomicUsize, Ordering};

/// The ticks that are left, counting the one that fires; zero when it is not set.
#[derive(Debug, Default)]
pub struct Countdown(AtomicUsize);

impl Countdown {
    /// Makes the `n`-th tick from now, counted from zero, fire.
    pub fn set(&self, n: usize) {
        self.0.store(n.saturating_add(1), Ordering::Release);
    }

    /// Unsets it, and tells whether it was still to fire.
    pub fn clear(&self) -> bool {
        self.0.swap(0, Ordering::Relaxed) > 0
    }

    /// Whether this tick fires.
    pub fn tick(&self) -> bool {
        self.0.try_update(Ordering::Acquire, Ordering::Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }
}
