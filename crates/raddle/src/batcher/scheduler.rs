//! Which requests run, which wait, and which give way when the cache is full.
//!
//! Requests begin in the order in which they came, and the youngest gives way first. So the oldest always gets on, and
//! the cache has room for any one of them.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::mpsc::UnboundedSender;
use raddle_text::Tokenizer;

use super::job::Job;
use super::metrics::Metrics;
use super::payoff::Payoff;
use super::response::Update;
use crate::engine::{Engine, PAGE, Prefix};
use crate::error::{Error, Result};
use crate::generator::{Lane, Speculation, Stepper};
use crate::outcome::Stop;

/// Its owner calls [`queue`](Self::queue), [`deliver`](Self::deliver) and [`read`](Self::read) in turn, so that readers
/// are woken while the devices have work.
pub(super) struct Scheduler {
    pub(super) engine: Engine,
    tokenizer: Arc<Tokenizer>,
    stepper: Stepper<'static>,
    payoff: Payoff,
    /// In the order in which they began.
    running: Vec<Job>,
    waiting: VecDeque<Job>,
    outbox: Vec<(UnboundedSender<Update>, Update)>,
    /// All but the gauges.
    counts: Metrics,
}

impl Scheduler {
    pub(super) fn new(
        mut engine: Engine,
        tokenizer: Arc<Tokenizer>,
        speculation: Speculation<'static>,
    ) -> Result<Self> {
        engine.clear();
        let (stepper, counts) = (Stepper::new(speculation, &engine, 1)?, Metrics::default());
        Ok(Self {
            engine,
            tokenizer,
            stepper,
            payoff: Payoff::new(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            outbox: Vec::new(),
            counts,
        })
    }

    pub(super) fn add(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.outbox.is_empty() && self.stepper.is_idle()
    }

    pub(super) fn metrics(&self) -> Metrics {
        Metrics {
            running: self.running.len(),
            waiting: self.waiting.len(),
            cache_tokens: self.engine.all_pages() * PAGE,
            cache_tokens_used: (self.engine.all_pages() - self.engine.free_pages()) * PAGE,
            cache_tokens_kept: self.engine.idle_pages() * PAGE,
            ..self.counts
        }
    }

    /// Lets requests leave and join, and queues as many steps as can be under way.
    pub(super) fn queue(&mut self) {
        self.try_queue().unwrap_or_else(|error| self.fail(error));
    }

    /// Sends the readers what they are owed.
    pub(super) fn deliver(&mut self) {
        // A reader that has gone is noticed before the next step.
        self.outbox.drain(..).for_each(|(reader, update)| drop(reader.unbounded_send(update)));
    }

    /// Sleeps until the oldest step is done, makes pieces of its tokens, and ends the requests that are complete.
    pub(super) fn read(&mut self) {
        if self.stepper.is_idle() {
            return;
        } else if let Err(error) = self.stepper.read(&mut self.engine, &mut self.running) {
            return self.fail(error);
        }
        self.counts.is_failing = false;
        self.running.retain_mut(|job| {
            let Some(drawn) = job.lane.drawn.take() else { return true };
            let has_failed = drawn.is_err();
            let update = job.report(drawn, &self.tokenizer);
            let has_ended = has_failed || update.stop.is_some();
            self.counts.reply_tokens += u64::from(!has_failed);
            self.counts.finished += u64::from(update.stop.is_some());
            self.counts.failed += u64::from(has_failed);
            self.outbox.push((job.reader.clone(), update));
            if has_ended {
                retire(&mut self.engine, job);
            }
            !has_ended
        });
    }

    /// Runs a step of its own while it is idle, to learn whether a failure has passed. A balancer that has seen the
    /// failure sends no request that would show it.
    pub(super) fn probe(&mut self) {
        let sequence = self.engine.new_sequence();
        self.counts.is_failing = self.engine.feed(sequence, &[0]).and_then(|step| self.engine.wait(step)).is_err();
        self.engine.clear();
    }

    fn try_queue(&mut self) -> Result<()> {
        self.drop_cancelled();
        self.finish_empty();
        self.share()?;
        self.admit()?;
        // Room is made no sooner than it is used, since a step that is under way may end a request.
        while !self.stepper.must_read(&self.running) {
            self.make_room()?;
            if !self.stepper.queue(&mut self.engine, &mut self.running)? {
                break;
            }
            self.counts.steps += 1;
        }
        Ok(())
    }

    fn drop_cancelled(&mut self) {
        let before = self.running.len() + self.waiting.len();
        self.waiting.retain(|job| !job.is_cancelled());
        self.running.extract_if(.., |job| job.is_cancelled()).for_each(|job| retire(&mut self.engine, &job));
        self.counts.cancelled += (before - self.running.len() - self.waiting.len()) as u64;
    }

    /// Ends the requests that want no token.
    fn finish_empty(&mut self) {
        for job in self.waiting.iter().filter(|job| job.lane.left == 0) {
            self.outbox.push((job.reader.clone(), Update { piece: None, usage: job.usage, stop: Some(Stop::Limit) }));
            self.counts.finished += 1;
        }
        self.waiting.retain(|job| job.lane.left > 0);
    }

    /// Offers what the running requests have computed to the others.
    fn share(&mut self) -> Result<()> {
        for Job { lane, marks, .. } in &mut self.running {
            self.engine.share(lane.sequence, &lane.history);
            self.payoff.pass(&mut self.engine, lane, marks)?;
        }
        Ok(())
    }

    /// Starts waiting requests while there are sequences, and pages for their prompts.
    fn admit(&mut self) -> Result<()> {
        // Those before `next` wait for a prefix, and a sequence is kept for each.
        let (mut next, sequences) = (0, self.engine.most_sequences());
        while let Some(job) = self.waiting.get(next).filter(|_| self.running.len() + next < sequences) {
            // The last token must run, for its logits.
            let history = &job.lane.history;
            let reusable = &history[..history.len() - 1];
            let prefix = self.engine.find_prefix(reusable, self.payoff.least);
            if let Some((leader, end)) = self.leader(reusable, prefix.len)? {
                if self.engine.needs_snapshots() {
                    let Job { lane, marks, .. } = &mut self.running[leader];
                    marks.add(end, lane);
                }
                next += 1;
                continue;
            }
            // With a page to spare for each that runs, none has to give way again at once.
            let spare = self.running.len() + prefix.idle_pages;
            if self.owed_pages()? + spare + (history.len() - prefix.len).div_ceil(PAGE) > self.engine.free_pages() {
                break;
            }
            self.running.extend(self.waiting.remove(next));
            self.begin(prefix)?;
        }
        Ok(())
    }

    /// The running request that is about to compute most of `tokens` beyond the `cached` ones, and how far it will.
    fn leader(&self, tokens: &[u32], cached: usize) -> Result<Option<(usize, usize)>> {
        let mut best = None;
        for (index, Job { lane, .. }) in self.running.iter().enumerate().filter(|_| self.engine.can_share()) {
            let end = lane.shared(tokens) / PAGE * PAGE;
            if end > self.engine.len(lane.sequence)?
                && end >= best.map_or(cached + self.payoff.least, |(_, end)| end + 1)
            {
                best = Some((index, end));
            }
        }
        Ok(best)
    }

    /// Opens the sequence of the youngest request.
    fn begin(&mut self, prefix: Prefix) -> Result<()> {
        let Some(job) = self.running.last_mut() else { return Ok(()) };
        if !std::mem::replace(&mut job.has_begun, true) {
            job.usage.cached_tokens = prefix.len;
            self.counts.prompt_tokens += job.usage.prompt_tokens as u64;
            self.counts.cached_tokens += prefix.len as u64;
        }
        job.marks = self.payoff.marks(&self.engine, &mut job.lane, prefix);
        self.engine.resume(job.lane.sequence, &job.lane.history[..prefix.len])
    }

    /// The pages that the running requests lack for their next tokens.
    fn owed_pages(&self) -> Result<usize> {
        let owed = |lane: &Lane| {
            let held = self.engine.len(lane.sequence)?.div_ceil(PAGE);
            Ok(lane.reach().div_ceil(PAGE).saturating_sub(held))
        };
        self.running.iter().map(|job| &job.lane).filter(|lane| lane.needs_step()).map(owed).sum()
    }

    /// Sends the youngest requests back to wait until the others have those pages.
    fn make_room(&mut self) -> Result<()> {
        while self.running.len() > 1 && self.owed_pages()? > self.engine.free_pages() {
            let Some(mut job) = self.running.pop() else { break };
            retire(&mut self.engine, &job);
            job.lane.abandon_steps();
            self.waiting.push_front(job);
            self.counts.preempted += 1;
        }
        Ok(())
    }

    /// Ends the running requests. Nothing in the cache can be trusted, but those that wait get their chance.
    fn fail(&mut self, error: Error) {
        let error = Arc::new(error);
        for mut job in self.running.drain(..) {
            let update = job.report(Err(Error::StepFailed(error.clone())), &self.tokenizer);
            self.outbox.push((job.reader, update));
            self.counts.failed += 1;
        }
        self.counts.is_failing = true;
        self.stepper.clear();
        self.engine.clear();
    }
}

/// Closes a job's sequence, and leaves its full pages in the cache.
fn retire(engine: &mut Engine, job: &Job) {
    engine.share(job.lane.sequence, &job.lane.history);
    engine.release(job.lane.sequence);
}
