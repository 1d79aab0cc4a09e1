//! Where a batcher's callers meet its thread, and what that thread does.

use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::job::Job;
use super::metrics::Metrics;
use super::scheduler::Scheduler;
use crate::error::{Error, Result};

/// How often a failing engine is tried again while no request does so.
const PROBE_PAUSE: Duration = Duration::from_secs(1);

/// Each comes after the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// No request is taken.
    Closed,
    /// The thread is to stop, or has.
    Over,
}

pub(super) struct Desk {
    state: Mutex<State>,
    /// Wakes the thread.
    has_news: Condvar,
    /// Wakes those who wait for the requests to end.
    is_quiet: Condvar,
    /// The most requests at a time.
    limit: usize,
}

struct State {
    phase: Phase,
    arrivals: Vec<Job>,
    refused: u64,
    /// The scheduler's, which knows nothing of those two.
    metrics: Metrics,
    is_busy: bool,
}

impl State {
    fn metrics(&self) -> Metrics {
        Metrics { waiting: self.metrics.waiting + self.arrivals.len(), refused: self.refused, ..self.metrics }
    }
}

impl Desk {
    pub(super) fn new(limit: usize, metrics: Metrics) -> Self {
        let state = State { phase: Phase::Open, arrivals: Vec::new(), refused: 0, metrics, is_busy: false };
        Self { state: Mutex::new(state), has_news: Condvar::new(), is_quiet: Condvar::new(), limit }
    }

    pub(super) fn hand_in(&self, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        let Metrics { running, waiting, .. } = state.metrics();
        if state.phase != Phase::Open {
            return Err(Error::Closed);
        } else if running + waiting >= self.limit {
            state.refused += 1;
            return Err(Error::QueueFull { limit: self.limit });
        }
        state.arrivals.push(job);
        self.has_news.notify_one();
        Ok(())
    }

    pub(super) fn metrics(&self) -> Metrics {
        self.state.lock().metrics()
    }

    pub(super) fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = state.phase.max(phase);
        self.has_news.notify_one();
    }

    /// Sleeps until no request is left.
    pub(super) fn wait_until_quiet(&self) {
        self.is_quiet.wait_while(&mut self.state.lock(), |state| state.is_busy || !state.arrivals.is_empty());
    }

    /// The batcher's thread.
    pub(super) fn work(&self, mut scheduler: Scheduler) {
        let _closing = Closing(self);
        while self.wait_for_work(&mut scheduler) {
            scheduler.queue();
            self.state.lock().metrics = scheduler.metrics();
            scheduler.deliver();
            scheduler.read();
        }
    }

    /// Takes the arrivals, and sleeps while there is nothing to do. Says whether to go on.
    fn wait_for_work(&self, scheduler: &mut Scheduler) -> bool {
        let mut state = self.state.lock();
        while state.phase != Phase::Over {
            state.arrivals.drain(..).for_each(|job| scheduler.add(job));
            (state.metrics, state.is_busy) = (scheduler.metrics(), !scheduler.is_idle());
            if state.is_busy {
                return true;
            }
            self.is_quiet.notify_all();
            if !state.metrics.is_failing {
                self.has_news.wait(&mut state);
            } else if self.has_news.wait_for(&mut state, PROBE_PAUSE).timed_out() {
                MutexGuard::unlocked(&mut state, || scheduler.probe());
            }
        }
        false
    }
}

/// Leaves nobody waiting for a thread that has ended, even by a panic.
struct Closing<'a>(&'a Desk);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.phase, state.is_busy, state.metrics.is_failing) = (Phase::Over, false, true);
        // Dropping a job runs its caller's code, which may want the lock.
        let arrivals = std::mem::take(&mut state.arrivals);
        drop(state);
        drop(arrivals);
        self.0.is_quiet.notify_all();
    }
}
