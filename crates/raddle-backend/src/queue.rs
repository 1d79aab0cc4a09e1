//! The thread that feeds one backend: it sleeps through foreign waits, and runs blocking backends.

use std::collections::VecDeque;
use std::sync::Arc;

use raddle_ir::Extents;
use smallvec::SmallVec;

use crate::backend::Execution;
use crate::error::{Error, Fault};
use crate::program::Compiled;
use crate::sync::{Condvar, Mutex, thread};
use crate::timeline::{Timeline, Timepoint};

/// Room for waiting jobs that is reserved up front, so that ordinary use never allocates.
const RESERVED_JOBS: usize = 64;

/// A submission that the backend has not seen yet.
pub(crate) struct Job {
    pub(crate) program: Arc<Compiled>,
    pub(crate) live: Extents,
    pub(crate) waits: SmallVec<[Timepoint; 4]>,
}

/// Hands jobs to a backend in the order in which they were pushed. Dropping it hands over the rest first.
///
/// A job can wait only for timepoints of jobs pushed before it, so queues cannot deadlock.
pub(crate) struct Queue {
    shared: Arc<Shared>,
    feeder: Option<thread::JoinHandle<()>>,
}

struct Shared {
    timeline: Arc<Timeline>,
    backlog: Mutex<Backlog>,
    filled: Condvar,
}

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    /// How many jobs have been pushed.
    pushed: u64,
    /// How many of them the backend has been given, or never will be.
    handed_over: u64,
    closed: bool,
}

impl Queue {
    pub(crate) fn new(timeline: Arc<Timeline>) -> Result<Self, Error> {
        let backlog = Backlog { jobs: VecDeque::with_capacity(RESERVED_JOBS), ..Backlog::default() };
        let shared = Arc::new(Shared { timeline, backlog: Mutex::new(backlog), filled: Condvar::default() });
        let for_feeder = shared.clone();
        let feeder = thread::Builder::new()
            .name(format!("raddle {}", shared.timeline.backend.info().name))
            .spawn(move || for_feeder.feed())
            .map_err(|error| shared.timeline.error("starting its thread", Fault::Failed(error.to_string())))?;
        Ok(Self { shared, feeder: Some(feeder) })
    }

    /// Queues `job` and gives its timepoint, which `announce` is told before the job can start.
    pub(crate) fn push(&self, job: Job, announce: impl FnOnce(&Job, &Timepoint)) -> Timepoint {
        let timeline = &self.shared.timeline;
        let mut backlog = self.shared.backlog.lock();
        let is_idle = backlog.pushed == backlog.handed_over;
        backlog.pushed += 1;
        let timepoint = Timepoint { timeline: timeline.clone(), value: backlog.pushed };
        announce(&job, &timepoint);
        let is_queued = timeline.backend.info().capabilities.execution == Execution::Queued;
        if is_idle && is_queued && job.waits.is_empty() && job.program.work.relays.is_empty() {
            // Nothing here can block, so spare the job a change of thread.
            self.shared.hand_over(job, timepoint.value);
            backlog.handed_over += 1;
        } else {
            backlog.jobs.push_back(job);
            drop(backlog);
            self.shared.filled.notify_all();
        }
        timepoint
    }
}

impl Shared {
    fn feed(&self) {
        let mut backlog = self.backlog.lock();
        loop {
            backlog = self.filled.wait_until(backlog, |backlog| backlog.closed || !backlog.jobs.is_empty());
            let Some(job) = backlog.jobs.pop_front() else { return };
            let value = backlog.handed_over + 1;
            drop(backlog);
            self.hand_over(job, value);
            backlog = self.backlog.lock();
            backlog.handed_over = value;
        }
    }

    fn hand_over(&self, job: Job, value: u64) {
        let outcome = (|| {
            self.timeline.failure().map_or(Ok(()), Err)?;
            job.waits.iter().try_for_each(|wait| wait.timeline.wait(wait.value))?;
            // SAFETY: jobs are handed over one at a time and in order, the waits are over, and whoever called
            // `Device::submit` vouched that they are enough.
            let outcome = Fault::catch(|| unsafe { job.program.run(&job.live, value) });
            outcome.map_err(|fault| self.timeline.error(format!("running {}", job.program.work.name), fault))
        })();
        // Whoever waits for this job may count on its program's memory being theirs to free.
        drop(job);
        self.timeline.publish(value, outcome);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.shared.backlog.lock().closed = true;
        self.shared.filled.notify_all();
        // The feeder catches its backend's panics, so there is no outcome to pass on.
        self.feeder.take().map(thread::JoinHandle::join);
    }
}
