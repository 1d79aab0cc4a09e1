//! The threads, and the protocol by which they share out a phase of work.
//!
//! The caller opens a phase of some number of tasks, and works on it as worker 0. The tasks are dealt out in *lanes*,
//! one for each thread, so that each makes one long run through memory. A thread claims a share of what is left in its
//! lane, again and again, and then does the same in the others' lanes, so that cores of unequal speed finish together.
//! The phase ends when its tasks are done. Threads never check in, so one that is asleep or descheduled delays nobody
//! unless it holds a claim. While it waits, a thread prefetches the weights that it is going to read next.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crossbeam::utils::CachePadded;
use raddle_backend::Fault;
use raddle_backend::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use raddle_backend::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use raddle_backend::sync::{Condvar, Mutex, thread};

use crate::memory::{Notice, Upcoming};

/// Threads that sleep until they are given a phase. Dropping it ends them.
pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<thread::JoinHandle<()>>,
    /// For each thread.
    upcoming: Box<[Upcoming]>,
}

/// What the threads share.
struct Board {
    /// The open [`Phase`]. Only a thread with an unfinished claim may follow it.
    phase: AtomicPtr<()>,
    lanes: Box<[CachePadded<Lane>]>,
    unfinished: CachePadded<AtomicUsize>,
    closed: AtomicBool,
    opened: CachePadded<Bell>,
    finished: CachePadded<Bell>,
}

#[derive(Default)]
struct Lane {
    /// How many of its last tasks are left.
    unclaimed: AtomicUsize,
    upcoming: Notice,
}

/// Tasks that a thread has claimed.
pub(crate) struct Claim {
    pub(crate) tasks: Range<usize>,
    /// The task after these if the same thread is likely to claim it next, or else none.
    pub(crate) next: Range<usize>,
}

struct Phase<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, Claim) + Sync),
    fault: Mutex<Option<Fault>>,
}

impl Pool {
    /// A pool of `threads`, counting the caller of [`run`](Self::run).
    pub(crate) fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let board = Board {
            phase: AtomicPtr::new(std::ptr::null_mut()),
            lanes: (0..threads.get()).map(|_| CachePadded::default()).collect(),
            unfinished: CachePadded::default(),
            closed: AtomicBool::new(false),
            opened: CachePadded::default(),
            finished: CachePadded::default(),
        };
        let upcoming = vec![Upcoming::default(); threads.get()].into();
        let mut pool = Self { board: Arc::new(board), workers: Vec::new(), upcoming };
        for worker in 1..threads.get() {
            let board = pool.board.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("raddle cpu {worker}")).spawn(move || board.serve(worker))?);
        }
        Ok(pool)
    }

    /// Tells each thread what to prefetch once it has run out of tasks, from the next phase on.
    pub(crate) fn expect(&mut self, upcoming: &[Upcoming]) {
        self.upcoming.copy_from_slice(upcoming);
    }

    /// Calls `work(worker, range)` for disjoint ranges that cover `0..items` and begin at multiples of `grain`, and
    /// returns when all are done and visible. Calls that overlap in time have different workers.
    pub(crate) fn run(
        &mut self,
        items: usize,
        grain: usize,
        work: impl Fn(usize, Range<usize>) + Sync,
    ) -> Result<(), Fault> {
        self.share(items.div_ceil(grain), |worker, Claim { tasks, .. }| {
            work(worker, tasks.start * grain..items.min(tasks.end * grain));
        })
    }

    /// As [`run`](Self::run) with a grain of one, for work that prefetches.
    pub(crate) fn share(&mut self, tasks: usize, work: impl Fn(usize, Claim) + Sync) -> Result<(), Fault> {
        self.board.lead(&Phase { tasks, work: &work, fault: Mutex::new(None) }, &self.upcoming)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.board.opened.ring();
        // Workers catch their tasks' panics, so there is no outcome to pass on.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Board {
    fn lead(&self, phase: &Phase<'_>, upcoming: &[Upcoming]) -> Result<(), Fault> {
        if phase.tasks <= 1 || self.lanes.len() == 1 {
            phase.perform(0, Claim { tasks: 0..phase.tasks, next: 0..0 });
        } else {
            self.phase.store(std::ptr::from_ref(phase).cast_mut().cast(), Relaxed);
            self.unfinished.store(phase.tasks, Relaxed);
            for (index, (lane, upcoming)) in self.lanes.iter().zip(upcoming).enumerate() {
                lane.upcoming.post(*upcoming);
                lane.unclaimed.store(deal(phase.tasks, index, self.lanes.len()).len(), Release);
            }
            self.opened.ring();
            self.help(0);
            self.wait(0, &self.finished, || self.unfinished.load(Acquire) == 0);
        }
        phase.fault.lock().take().map_or(Ok(()), Err)
    }

    fn serve(&self, worker: usize) {
        while !self.closed.load(Relaxed) {
            self.help(worker);
            self.wait(worker, &self.opened, || {
                self.lanes[worker].unclaimed.load(Relaxed) > 0 || self.closed.load(Relaxed)
            });
        }
    }

    fn wait(&self, worker: usize, bell: &Bell, ready: impl Fn() -> bool) {
        self.lanes[worker].upcoming.read().prefetch_until(&ready);
        bell.wait(ready);
    }

    /// Works until nothing is left to claim.
    fn help(&self, worker: usize) {
        for lane in (worker..self.lanes.len()).chain(0..worker) {
            let done = self.drain(worker, lane);
            if done > 0 && self.unfinished.fetch_sub(done, Release) == done {
                self.finished.ring();
            }
        }
    }

    /// Works until nothing is left in one lane, and gives the number of tasks that it did. A claim depends on nothing
    /// but the count that it replaces, so it is valid even if another phase has opened since the count was read.
    fn drain(&self, worker: usize, lane: usize) -> usize {
        let mut done = 0;
        while let Ok(left) =
            self.lanes[lane].unclaimed.fetch_update(Acquire, Relaxed, |left| (left > 0).then(|| left - share(left)))
        {
            // SAFETY: the claim saw the phase being opened, and `lead` keeps the phase until the claim is finished.
            let phase = unsafe { self.phase.load(Relaxed).cast::<Phase<'_>>().as_ref() }.expect("a phase is open");
            let end = deal(phase.tasks, lane, self.lanes.len()).end;
            let tasks = end - left..end - left + share(left);
            done += tasks.len();
            phase.perform(worker, Claim { next: tasks.end..end.min(tasks.end + 1), tasks });
        }
        done
    }
}

/// The part of `tasks` tasks that falls to one of `lanes` lanes.
pub(crate) fn deal(tasks: usize, lane: usize, lanes: usize) -> Range<usize> {
    let start = |lane: usize| (lane * tasks).div_ceil(lanes);
    start(lane)..start(lane + 1)
}

/// How many of the tasks that are left in a lane are claimed: a quarter, so that a slow core never holds much. It is
/// rounded up to fours, which a matmul takes at a time, until the last few.
fn share(left: usize) -> usize {
    left.div_ceil(4).next_multiple_of(4).min(left.div_ceil(2))
}

impl Phase<'_> {
    fn perform(&self, worker: usize, claim: Claim) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(worker, claim))) {
            self.fault.lock().get_or_insert_with(|| Fault::from_panic(&*panic));
        }
    }
}

/// Lets threads sleep until a condition on atomics holds.
#[derive(Default)]
struct Bell {
    lock: Mutex<()>,
    sleepers: Condvar,
}

impl Bell {
    fn wait(&self, ready: impl Fn() -> bool) {
        if !spin(&ready) {
            drop(self.sleepers.wait_until(self.lock.lock(), |()| ready()));
        }
    }

    /// To be called after making the condition true.
    fn ring(&self) {
        // A thread that has found the condition false holds the lock until it is asleep.
        drop(self.lock.lock());
        self.sleepers.notify_all();
    }
}

/// Polls for long enough to bridge the gap between two tokens, or a GPU's turn within one, yielding the core to any
/// thread that wants it. Waking 15 threads takes a virtual Xeon 200 to 300 microseconds.
#[cfg(not(loom))]
fn spin(ready: impl Fn() -> bool) -> bool {
    const LIMIT: std::time::Duration = std::time::Duration::from_micros(2000);
    // The gap between two phases is some microseconds, to which backing off or a system call would add one more.
    const EAGER_POLLS: usize = 512;
    let (mut polls, mut start) = (0..EAGER_POLLS, None);
    while !ready() {
        if polls.next().is_some() {
            std::hint::spin_loop();
        } else if start.get_or_insert_with(std::time::Instant::now).elapsed() > LIMIT {
            return false;
        } else {
            thread::yield_now();
        }
    }
    true
}

/// One poll has every outcome that many have.
#[cfg(loom)]
fn spin(ready: impl Fn() -> bool) -> bool {
    ready()
}

#[cfg(test)]
mod tests;
