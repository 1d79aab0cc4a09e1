//! Feeds one backend its jobs, in order and after their waits.
//!
//! Each queue has a feeder, a thread that sleeps through foreign waits and runs blocking backends. Waking it can take
//! longer than a layer's work on a GPU, so a job that need not block goes to its backend on the thread that made it
//! ready: the one that pushed it, or the one that has just finished the processor's work that it waited for.

use std::collections::VecDeque;
use std::sync::Arc;

use raddle_ir::Extents;
use smallvec::SmallVec;

use crate::error::{Error, Fault};
use crate::program::Compiled;
use crate::sync::{Condvar, Mutex, MutexGuard, thread};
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

/// A queue as its threads see it.
pub(crate) struct Shared {
    timeline: Arc<Timeline>,
    backlog: Mutex<Backlog>,
    called: Condvar,
}

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    /// How many jobs have been pushed.
    pushed: u64,
    duty: Duty,
    closed: bool,
}

/// Who is to hand over the next job.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Duty {
    /// There is none.
    #[default]
    Nobody,
    Feeder,
    /// A thread that must not block here.
    Passer,
}

impl Queue {
    pub(crate) fn new(timeline: Arc<Timeline>) -> Result<Self, Error> {
        let backlog = Backlog { jobs: VecDeque::with_capacity(RESERVED_JOBS), ..Backlog::default() };
        let shared = Arc::new(Shared { timeline, backlog: Mutex::new(backlog), called: Condvar::default() });
        let for_feeder = shared.clone();
        let feeder = thread::Builder::new()
            .name(format!("raddle {}", shared.timeline.backend.info().name))
            .spawn(move || for_feeder.feed())
            .map_err(|error| shared.timeline.error("starting its thread", Fault::Failed(error.to_string())))?;
        Ok(Self { shared, feeder: Some(feeder) })
    }

    /// Queues `job` and gives its timepoint, which `announce` is told before the job can start.
    pub(crate) fn push(&self, job: Job, announce: impl FnOnce(&Job, &Timepoint)) -> Timepoint {
        let mut backlog = self.shared.backlog.lock();
        backlog.pushed += 1;
        let timepoint = Timepoint { timeline: self.shared.timeline.clone(), value: backlog.pushed };
        announce(&job, &timepoint);
        backlog.jobs.push_back(job);
        if backlog.duty == Duty::Nobody {
            self.shared.advance(backlog, Duty::Passer);
        }
        timepoint
    }
}

impl Shared {
    fn feed(self: &Arc<Self>) {
        let is_called = |it: &Backlog| it.duty == Duty::Feeder || (it.closed && it.duty == Duty::Nobody);
        loop {
            let backlog = self.called.wait_until(self.backlog.lock(), is_called);
            if backlog.duty == Duty::Nobody {
                return;
            }
            self.advance(backlog, Duty::Feeder);
        }
    }

    /// Goes on with a queue that was [left](Timeline::leave) to this thread.
    pub(crate) fn resume(self: &Arc<Self>) {
        self.advance(self.backlog.lock(), Duty::Passer);
    }

    /// Hands over jobs until there are no more, or until the duty has passed from the `caller` to another thread.
    fn advance<'a>(self: &'a Arc<Self>, mut backlog: MutexGuard<'a, Backlog>, caller: Duty) {
        let is_queued = !self.timeline.is_blocking();
        backlog.duty = loop {
            let Some(job) = backlog.jobs.front() else { break Duty::Nobody };
            if is_queued && job.waits.iter().any(|wait| wait.timeline.leave(wait.value, self)) {
                break Duty::Passer;
            }
            let is_ready = || job.waits.iter().all(|wait| wait.timeline.has_reached(wait.value));
            if caller == Duty::Passer && !(is_queued && is_ready() && job.program.work.relays.is_empty()) {
                break Duty::Feeder;
            }
            let Some(job) = backlog.jobs.pop_front() else { break Duty::Nobody };
            let value = backlog.pushed - backlog.jobs.len() as u64;
            backlog.duty = caller;
            drop(backlog);
            self.hand_over(job, value);
            backlog = self.backlog.lock();
        };
        let calls_feeder = backlog.duty == Duty::Feeder || backlog.closed;
        drop(backlog);
        if calls_feeder {
            self.called.notify_all();
        }
    }

    fn hand_over(&self, job: Job, value: u64) {
        let outcome = (|| {
            self.timeline.failure().map_or(Ok(()), Err)?;
            if self.timeline.is_blocking() {
                job.waits.iter().for_each(|wait| wait.timeline.poll(wait.value));
            }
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
        self.shared.called.notify_all();
        // The feeder catches its backend's panics, so there is no outcome to pass on.
        self.feeder.take().map(thread::JoinHandle::join);
    }
}
