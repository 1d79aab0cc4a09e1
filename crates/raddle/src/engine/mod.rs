//! A model on its devices, stepping over sequences of tokens.

mod blueprint;
mod offload;
mod options;
mod pages;
mod shape;

use raddle_backend::PageOwner;
use raddle_ir::{Extents, PAGE_TOKENS};
use raddle_model::Model;
use raddle_sched::{ClassId, Output, Plan, Session, SessionOptions, Ticket, Trace};

pub use self::blueprint::Blueprint;
pub use self::options::{DEFAULT_CONTEXT, EngineOptions};
use self::pages::Pages;
pub use self::pages::SequenceId;
use self::shape::Shape;
use crate::error::{Error, Result};

/// Which of a feed's tokens get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// None.
    Nothing,
    /// The last one.
    Last,
    /// Each one.
    All,
}

/// Tokens to append to a sequence.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// The sequence.
    pub sequence: SequenceId,
    /// At least one token.
    pub tokens: &'a [u32],
    /// Which of them get logits.
    pub logits: Want,
}

/// A step that has been queued. Its logits can be read until two more steps have been.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    ticket: Ticket,
    has_logits: bool,
}

/// A loaded model with a paged KV cache. Steps are queued, and return before the devices have done them.
pub struct Engine {
    session: Session,
    shape: Shape,
    pages: Pages,
    batch: Batch,
}

/// The inputs of a step. They keep their capacity, so that a step allocates nothing.
#[derive(Default)]
struct Batch {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    sequence_rows: Vec<u32>,
    page_table: Vec<u32>,
    output_rows: Vec<u32>,
}

impl Engine {
    /// Opens the devices that `options` name, and loads `model` on them.
    pub fn load(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::new(Blueprint::new(model, options)?)
    }

    /// Loads the weights, and allocates the KV cache.
    pub fn new(blueprint: Blueprint) -> Result<Self> {
        let Blueprint { planner, shape, timing } = blueprint;
        let session = Session::new(planner, SessionOptions { timing, ..SessionOptions::default() })?;
        Ok(Self { session, pages: Pages::new(shape.cache), shape, batch: Batch::default() })
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> u32 {
        self.shape.context
    }

    /// The number of logits for each token.
    pub fn vocab(&self) -> usize {
        self.shape.vocab as usize
    }

    /// Plans and compiles every size class now, so that no step has to.
    pub fn prepare(&mut self) -> Result<()> {
        self.shape.classes().into_iter().try_for_each(|class| Ok(self.session.prepare(class).map(drop)?))
    }

    /// The plan of each size class that has been used.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.session.plans()
    }

    /// Starts an empty sequence.
    pub fn new_sequence(&mut self) -> SequenceId {
        self.pages.open()
    }

    /// Keeps at most the first `len` tokens of a sequence.
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        self.pages.truncate(sequence, len)
    }

    /// Ends a sequence, and frees its pages.
    pub fn release(&mut self, sequence: SequenceId) {
        self.pages.close(sequence);
    }

    /// Queues one step over any sequences, each at most once, with at most a micro-batch of tokens in all. After an
    /// error, the sequences are as they were.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Step> {
        self.check(feeds)?;
        let batch = &mut self.batch;
        for input in [&mut batch.tokens, &mut batch.positions, &mut batch.sequence_rows, &mut batch.output_rows] {
            input.clear();
        }
        for (row, feed) in (0..).zip(feeds) {
            let (start, count) = (self.pages.len(feed.sequence)? as u32, feed.tokens.len() as u32);
            let end = batch.tokens.len() as u32 + count;
            batch.tokens.extend_from_slice(feed.tokens);
            batch.positions.extend(start..start + count);
            batch.sequence_rows.resize(end as usize, row);
            batch.output_rows.extend(match feed.logits {
                Want::Nothing => end..end,
                Want::Last => end - 1..end,
                Want::All => end - count..end,
            });
        }
        // A run has at least one row of everything, and one row of logits is cheap beside a micro-batch.
        let has_logits = !batch.output_rows.is_empty();
        batch.output_rows.extend((!has_logits).then_some(0));
        let live = self.shape.live(batch.tokens.len(), feeds.len(), batch.output_rows.len())?;
        let class = self.session.prepare(self.shape.capacity(live))?;

        for feed in feeds {
            self.pages.grow(feed.sequence, feed.tokens.len())?;
        }
        let ticket = self.submit(feeds, class, live).inspect_err(|_| {
            feeds.iter().for_each(|feed| self.pages.shrink(feed.sequence, feed.tokens.len()));
        })?;
        Ok(Step { ticket, has_logits })
    }

    /// Writes the batch, and the page table of the feeds' sequences, into a ring slot and queues it.
    fn submit(&mut self, feeds: &[Feed<'_>], class: ClassId, live: Extents) -> Result<Ticket> {
        let (batch, width) = (&mut self.batch, self.shape.cache.pages_per_sequence as usize);
        batch.page_table.clear();
        for (row, feed) in feeds.iter().enumerate() {
            batch.page_table.extend_from_slice(self.pages.of(feed.sequence)?);
            batch.page_table.resize((row + 1) * width, u32::MAX);
        }
        let (io, mut run) = (&self.shape.io, self.session.begin(class, live)?);
        run.set(io.token_ids, &batch.tokens)?;
        run.set(io.positions, &batch.positions)?;
        run.set(io.sequence_rows, &batch.sequence_rows)?;
        run.set(io.output_rows, &batch.output_rows)?;
        run.set(io.page_table, &batch.page_table)?;
        run.declare_page_owners(io.page_table, || {
            let owner = |(entry, &page): (usize, &u32)| match self.pages.owner(page) {
                Some(owner) if owner == feeds[entry / width].sequence => PageOwner::Own,
                _ => PageOwner::Other,
            };
            batch.page_table.iter().enumerate().map(owner).collect()
        });
        Ok(run.submit()?)
    }

    /// Sleeps until `step` is done, and gives a row of logits for each token that wanted one, in order.
    pub fn logits(&self, step: Step) -> Result<Output<'_>> {
        if !step.has_logits {
            return Err(Error::Usage("the step was not asked for logits".to_owned()));
        }
        Ok(self.session.read(step.ticket, self.shape.io.logits)?)
    }

    /// Queues any number of tokens, a micro-batch at a time, and gives the step that has the last one's logits. The
    /// host fills each micro-batch while the devices work on the one before.
    pub fn feed(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<Step> {
        self.check(&[Feed { sequence, tokens, logits: Want::Last }])?;
        let micro_batch = self.shape.micro_batch();
        let (body, last) = tokens.split_at((tokens.len() - 1) / micro_batch * micro_batch);
        for tokens in body.chunks(micro_batch) {
            self.step(&[Feed { sequence, tokens, logits: Want::Nothing }])?;
        }
        self.step(&[Feed { sequence, tokens: last, logits: Want::Last }])
    }

    /// Runs any number of tokens, and gives `take` the logits of all of them, some rows at a time.
    pub fn score<E: From<Error>>(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
        mut take: impl FnMut(&[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.check(&[Feed { sequence, tokens, logits: Want::All }])?;
        let mut running = None;
        for tokens in tokens.chunks(self.shape.most_outputs()) {
            let next = self.step(&[Feed { sequence, tokens, logits: Want::All }])?;
            running.replace(next).map_or(Ok(()), |step| take(&self.logits(step)?))?;
        }
        running.map_or(Ok(()), |step| take(&self.logits(step)?))
    }

    /// Sleeps until every step so far is done.
    pub fn drain(&self) -> Result<()> {
        Ok(self.session.drain()?)
    }

    /// What the host and the devices have done since the last call, if the engine [is timed](EngineOptions::timing).
    pub fn take_trace(&mut self) -> Result<Trace> {
        Ok(self.session.take_trace()?)
    }

    /// Whether the feeds' tokens exist, and fit their sequences and the cache.
    fn check(&self, feeds: &[Feed<'_>]) -> Result<()> {
        let Shape { context, trained_context, vocab, .. } = self.shape;
        let mut needed = 0;
        for (index, &Feed { sequence, tokens, .. }) in feeds.iter().enumerate() {
            let before = self.pages.len(sequence)?;
            let after = before + tokens.len();
            if tokens.is_empty() {
                return Err(Error::Usage("the prompt has no tokens".to_owned()));
            } else if feeds[..index].iter().any(|earlier| earlier.sequence == sequence) {
                return Err(Error::Usage("a step may feed each sequence only once".to_owned()));
            } else if after > context as usize {
                return Err(Error::ContextExceeded { tokens: after, context, trained: trained_context });
            } else if let Some(&token) = tokens.iter().find(|&&token| token >= vocab) {
                return Err(Error::UnknownToken { token, vocab });
            }
            needed += after.div_ceil(PAGE_TOKENS as usize) - before.div_ceil(PAGE_TOKENS as usize);
        }
        let free = self.pages.free();
        if needed > free { Err(Error::CacheFull { needed, free }) } else { Ok(()) }
    }
}
