//! Timelines: how far a queue has come.

use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::error::{Error, Fault};
use crate::event::{Event, Observer, QueueKey};
use crate::sync::{Condvar, Mutex};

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

    /// Notes what became of handing `value` to the backend.
    pub(crate) fn publish(&self, value: u64, outcome: Result<(), Error>) {
        let mut progress = self.progress.lock();
        match outcome {
            Ok(()) => progress.submitted = value,
            Err(error) => progress.failure = Some(error),
        }
        drop(progress);
        self.advanced.notify_all();
    }

    /// Sleeps until `value` is reached or never will be. Either way, no work up to it touches memory afterwards.
    pub(crate) fn wait(&self, value: u64) -> Result<(), Error> {
        let settled = |progress: &Progress| progress.submitted >= value || progress.failure.is_some();
        let progress = self.advanced.wait_until(self.progress.lock(), settled);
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
