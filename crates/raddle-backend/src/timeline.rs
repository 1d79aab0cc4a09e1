//! Timelines: how far a queue has come.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::backend::{Backend, Execution};
use crate::error::{Error, Fault};
use crate::event::{Event, Observer, QueueKey};
use crate::queue::Shared;
use crate::sync::{Condvar, Mutex, thread};

/// How long the processor's own thread polls a GPU before it sleeps: a layer's attention on a modest one. It changes no
/// outcome, so loom goes without.
const POLL_LIMIT: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 1000 });

/// A backend and the progress of its queue. Submissions are numbered from 1.
pub(crate) struct Timeline {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) key: QueueKey,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    progress: Mutex<Progress>,
    advanced: Condvar,
}

#[derive(Default)]
struct Progress {
    /// The last value that the backend has accepted. It can wait only for such values.
    submitted: u64,
    /// The last value known to be reached.
    reached: u64,
    /// Why no later value will be submitted.
    failure: Option<Error>,
    /// Why no later value will be reached: a wait has failed, so submitted work may have been dropped.
    loss: Option<Error>,
    /// The least value for whose submission a thread sleeps. Earlier ones wake nobody.
    wanted: Cell<Option<u64>>,
    /// The queues that go on once a value is settled.
    followers: SmallVec<[(u64, Arc<Shared>); 4]>,
}

impl Progress {
    /// Whether `value` has been submitted, or never will be.
    fn has_settled(&self, value: u64) -> bool {
        self.submitted >= value || self.failure.is_some()
    }
}

impl Timeline {
    pub(crate) fn new(backend: Box<dyn Backend>, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { backend, key: QueueKey::fresh(), observer, progress: Mutex::default(), advanced: Condvar::default() }
    }

    pub(crate) fn error(&self, step: impl Into<String>, fault: Fault) -> Error {
        Error { device: self.backend.info().name.clone(), step: step.into(), fault }
    }

    /// Tells the observer, if there is one.
    pub(crate) fn emit<'a>(&self, event: impl FnOnce() -> Event<'a>) {
        if let Some(observer) = &self.observer {
            observer.observe(&event());
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        let progress = self.progress.lock();
        progress.failure.as_ref().or(progress.loss.as_ref()).cloned()
    }

    /// Whether the backend's work is complete as soon as it has been submitted.
    pub(crate) fn is_blocking(&self) -> bool {
        self.backend.info().capabilities.execution == Execution::Blocking
    }

    /// Whether a [wait](Self::wait) for `value` is known to return at once.
    pub(crate) fn has_reached(&self, value: u64) -> bool {
        let progress = self.progress.lock();
        value <= if self.is_blocking() { progress.submitted } else { progress.reached }
    }

    /// If a thread has yet to compute `value`, has that thread [resume](Shared::resume) `queue` afterwards, and says so.
    pub(crate) fn leave(&self, value: u64, queue: &Arc<Shared>) -> bool {
        let mut progress = self.progress.lock();
        let is_left = self.is_blocking() && !progress.has_settled(value);
        progress.followers.extend(is_left.then(|| (value, queue.clone())));
        is_left
    }

    /// Notes what became of handing `value` to the backend, and goes on with the queues that waited for it.
    pub(crate) fn publish(&self, value: u64, outcome: Result<(), Error>) {
        let mut progress = self.progress.lock();
        match outcome {
            Ok(()) => progress.submitted = value,
            Err(error) => progress.failure = Some(error),
        }
        let wakes = progress.wanted.get().is_some_and(|wanted| progress.has_settled(wanted));
        progress.wanted.update(|wanted| wanted.filter(|_| !wakes));
        let followers = std::mem::take(&mut progress.followers).into_iter();
        let (due, later): (SmallVec<[_; 4]>, _) = followers.partition(|(value, _)| progress.has_settled(*value));
        progress.followers = later;
        drop(progress);
        due.iter().for_each(|(_, queue)| queue.resume());
        if wakes {
            self.advanced.notify_all();
        }
    }

    /// Returns when a [wait](Self::wait) for `value` is likely to be short, or after [`POLL_LIMIT`].
    pub(crate) fn poll(&self, value: u64) {
        let is_pending = || {
            let submitted = self.progress.lock().submitted;
            submitted < value || self.backend.is_running(value)
        };
        let start = Instant::now();
        // A backend that panics here is left for the wait to report.
        let _ = Fault::catch(|| {
            while start.elapsed() < POLL_LIMIT && !self.is_blocking() && is_pending() {
                thread::yield_now();
            }
            Ok(())
        });
    }

    /// Sleeps until `value` is reached or never will be. Either way, no work up to it touches memory afterwards.
    pub(crate) fn wait(&self, value: u64) -> Result<(), Error> {
        let progress = self.advanced.wait_until(self.progress.lock(), |progress| {
            let has_settled = progress.has_settled(value);
            if !has_settled {
                progress.wanted.update(|wanted| Some(wanted.map_or(value, |other| other.min(value))));
            }
            has_settled
        });
        let (target, reached) = (value.min(progress.submitted), progress.reached);
        let failure = if target < value { progress.failure.clone() } else { None };
        drop(progress);
        if target > reached {
            let outcome = Fault::catch(|| self.backend.wait(target));
            let mut progress = self.progress.lock();
            if let Err(fault) = outcome {
                progress.loss.get_or_insert_with(|| self.error("waiting for its work", fault));
            }
            progress.loss.clone().map_or(Ok(()), Err)?;
            progress.reached = progress.reached.max(target);
        }
        failure.map_or(Ok(()), Err)
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.emit(|| Event::Closed { queue: self.key });
    }
}

/// The moment at which a submission, and every earlier one of its device, is complete.
#[derive(Clone)]
pub struct Timepoint {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) value: u64,
}

impl Timepoint {
    /// The queue and the submission's number in it.
    pub fn position(&self) -> (QueueKey, u64) {
        (self.timeline.key, self.value)
    }

    /// Sleeps until it is reached. If the device fails first, its work has stopped when the error comes.
    pub fn wait(&self) -> Result<(), Error> {
        let outcome = self.timeline.wait(self.value);
        self.timeline.emit(|| Event::HostWaited { queue: self.timeline.key, value: self.value });
        outcome
    }
}

impl fmt::Debug for Timepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.timeline.backend.info().name, self.value)
    }
}
