//! The primitives that every protocol is built on: parking_lot's and the standard library's, or loom's under
//! `--cfg loom`, so that loom explores the code that ships.

#[cfg(not(loom))]
pub use std::{sync::atomic, thread};

#[cfg(loom)]
pub use loom::{sync::MutexGuard, sync::atomic, thread};
#[cfg(not(loom))]
pub use parking_lot::{Mutex, MutexGuard};

/// A mutex with parking_lot's interface.
#[cfg(loom)]
#[derive(Debug, Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(loom)]
impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    /// Locks it.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// A condition variable.
#[derive(Debug, Default)]
pub struct Condvar(#[cfg(not(loom))] parking_lot::Condvar, #[cfg(loom)] loom::sync::Condvar);

impl Condvar {
    /// Sleeps, with the mutex unlocked, until `ready` holds.
    pub fn wait_until<'a, T>(&self, mut guard: MutexGuard<'a, T>, ready: impl Fn(&T) -> bool) -> MutexGuard<'a, T> {
        while !ready(&guard) {
            #[cfg(not(loom))]
            self.0.wait(&mut guard);
            #[cfg(loom)]
            {
                guard = self.0.wait(guard).unwrap_or_else(std::sync::PoisonError::into_inner);
            }
        }
        guard
    }

    /// Wakes every sleeper.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
