//! A model on its devices, stepping over sequences of tokens.

mod batch;
mod blueprint;
mod bounds;
mod checkpoint;
mod drawing;
mod feed;
mod loading;
mod options;
mod pages;
mod planning;
mod prefixes;
mod report;
mod shape;
mod sharing;

use std::iter::once;

use raddle_backend::{DeviceKind, Timing};
use raddle_ir::{Draw, Extents};
use raddle_sched::{ClassId, Machine, Output, Packing, Plan, Progress, Session, SessionOptions, Ticket, Trace};

use self::batch::Batch;
pub use self::blueprint::Blueprint;
pub(crate) use self::bounds::Bounds;
use self::checkpoint::Checkpoint;
pub(crate) use self::feed::Entry;
pub use self::feed::{Feed, Want};
pub use self::loading::Loading;
pub use self::options::{DEFAULT_CONTEXT, EngineOptions, Workload};
pub use self::pages::SequenceId;
use self::pages::{Pages, Sequence};
use self::planning::Placement;
pub(crate) use self::prefixes::PAGE;
pub use self::report::{Choice, PoolUse, Prediction, Queue, Report};
use self::shape::Shape;
pub(crate) use self::sharing::Prefix;
use crate::error::{Error, Result};
use crate::memory::Reservation;

/// A step that has been queued. Its results can be read until two more steps have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The sequences whose drawn tokens the device keeps, by place.
    drawn: Vec<SequenceId>,
    pub(crate) timing: Timing,
    /// It is the last to be dropped, once the memory is free.
    _reservation: Reservation,
}

impl Engine {
    /// Loads the weights, and allocates the KV cache. Unlike [`load`](Self::load), it cannot plan again.
    pub fn new(blueprint: Blueprint) -> Result<Self> {
        let reservation = blueprint.reserve();
        Self::load_blueprint(blueprint, reservation, &mut |_| {})
    }

    fn load_blueprint(
        blueprint: Blueprint,
        reservation: Reservation,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let (Placement { planner, shape, .. }, timing) = (blueprint.placement, blueprint.options.timing);
        let options = SessionOptions { timing, packing: Packing::Deferred, ..SessionOptions::default() };
        let session = Session::load(planner, options, progress)?;
        let (pages, batch) = (Pages::new(&shape), Batch::new(&shape));
        Ok(Self { session, pages, batch, drawn: Vec::new(), timing, shape, _reservation: reservation })
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> u32 {
        self.shape.context
    }

    /// The number of logits for each token.
    pub fn vocab(&self) -> usize {
        self.shape.vocab as usize
    }

    /// The devices that it runs on.
    pub fn machine(&self) -> &Machine {
        self.session.planner().machine()
    }

    /// Whether a step can make this draw, as [`Want::Token`] asks. That takes one GPU that has both the embedding and
    /// the output, and a `top_k` of at most [`Draw::MAX_TOP_K`].
    pub fn can_draw(&self, draw: &Draw) -> bool {
        self.shape.drawing.is_some() && draw.top_k <= Draw::MAX_TOP_K
    }

    pub(crate) fn bounds(&self) -> Bounds {
        let Shape { context, trained_context, vocab, .. } = self.shape;
        Bounds { context, trained_context, vocab }
    }

    /// The most sequences in a step.
    pub fn most_sequences(&self) -> usize {
        self.shape.limit[self.shape.io.sequences] as usize
    }

    pub(crate) fn micro_batch(&self) -> usize {
        self.shape.micro_batch()
    }

    pub(crate) fn most_outputs(&self) -> usize {
        self.shape.most_outputs()
    }

    /// The most tokens that can always be taken back after a step.
    pub(crate) fn most_rewind(&self) -> usize {
        self.shape.rewind()
    }

    pub(crate) fn has_only_cpu(&self) -> bool {
        self.machine().devices().iter().all(|device| device.info().kind == DeviceKind::Cpu)
    }

    /// Finishes packing the CPU's weights into the layout that it reads fastest. Otherwise that happens between the
    /// first 16 or so steps, which give the same logits a little later.
    pub fn pack(&mut self) -> Result<()> {
        Ok(self.session.pack()?)
    }

    /// [Packs](Self::pack) the weights, and plans and compiles every size class now, so that no step has to.
    pub fn prepare(&mut self) -> Result<()> {
        self.pack()?;
        self.shape.classes().into_iter().try_for_each(|class| Ok(self.session.prepare(class).map(drop)?))
    }

    /// Has other threads do so, beginning with the smallest class. A step waits at most for its own class, and for a
    /// turn of the packing, about a sixteenth, each time that it comes to the CPU.
    pub fn prepare_in_background(&mut self) {
        self.session.pack_in_background();
        self.session.prepare_in_background(&self.shape.classes());
    }

    /// The same for just the steps of up to `most` tokens that want logits for each.
    pub(crate) fn prepare_to_generate(&mut self, most: usize) {
        let (mut classes, io) = (self.shape.classes(), &self.shape.io);
        classes.retain(|class| class[io.tokens] == class[io.outputs] && class[io.tokens] as usize <= most);
        self.session.prepare_in_background(&classes);
    }

    /// The plan of each size class that has been used.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.session.plans()
    }

    /// Starts an empty sequence.
    pub fn new_sequence(&mut self) -> SequenceId {
        let sequence = SequenceId::unique();
        self.pages.open(sequence);
        sequence
    }

    /// The tokens in a sequence, with those of the steps that are only queued.
    pub fn len(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.pages.get(sequence)?.len)
    }

    /// Keeps at most the first `len` tokens of a sequence. It fails where the model cannot go back so far; see
    /// [`rewind`](Self::rewind).
    pub fn truncate(&mut self, sequence: SequenceId, len: usize) -> Result<()> {
        if self.pages.keepable(sequence, len)? < len.min(self.len(sequence)?) {
            return Err(Error::Usage(format!(
                "this model keeps too little of the past to go back to token {len}, or by more than {} tokens: cut the \
                 sequence to 0 and feed it again",
                self.most_rewind()
            )));
        }
        self.pages.truncate(sequence, len)
    }

    /// Cuts a sequence back to at most `len` tokens, and gives how many it still has.
    ///
    /// A sliding window has lost what came before it, and a recurrent state only moves on. A model that cannot go back
    /// so far returns to the sequence's [checkpoint](Self::checkpoint) if that is early enough, or else to the start.
    pub fn rewind(&mut self, sequence: SequenceId, len: usize) -> Result<usize> {
        let kept = self.pages.keepable(sequence, len)?;
        match self.pages.get(sequence)? {
            Sequence { checkpoint: Some(checkpoint), slot: Some(slot), .. }
                if (kept + 1..=len).contains(&checkpoint.len) =>
            {
                let kept = checkpoint.len;
                // Half a checkpoint is worse than none.
                checkpoint.restore(&mut self.session, *slot).inspect_err(|_| drop(self.pages.truncate(sequence, 0)))?;
                self.pages.return_to(sequence, kept).map(|()| kept)
            }
            _ => self.pages.truncate(sequence, kept).map(|()| kept),
        }
    }

    /// If the model has recurrent layers, sleeps until the steps so far are done and copies the sequence's state to the
    /// host, in place of any earlier copy, so that [`rewind`](Self::rewind) can return to here.
    pub fn checkpoint(&mut self, sequence: SequenceId) -> Result<()> {
        let &Sequence { len, slot, .. } = self.pages.get(sequence)?;
        let Some(slot) = slot.filter(|_| self.most_rewind() == 0) else { return Ok(()) };
        self.pages.keep(sequence, None)?;
        self.pages.keep(sequence, Some(Checkpoint::take(&self.session, &self.shape, slot, len)?))
    }

    /// Ends a sequence, and frees its pages.
    pub fn release(&mut self, sequence: SequenceId) {
        self.pages.close(sequence);
    }

    /// Queues one step over any sequences, each at most once, with at most a micro-batch of tokens in all. After an
    /// error, the sequences are as they were.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Step> {
        let keeps_logits = feeds.iter().any(|feed| feed.logits.has_logits());
        self.step_over(feeds.iter().map(|&feed| Entry { feed, penalty: None, keeps_logits }))
    }

    pub(crate) fn step_over<'a>(&mut self, entries: impl Iterator<Item = Entry<'a>> + Clone) -> Result<Step> {
        let feeds = entries.clone().map(|entry| entry.feed);
        self.check(feeds.clone())?;
        let sum = |count: fn(Feed<'_>) -> usize| feeds.clone().map(count).sum::<usize>();
        let live = self.shape.live(sum(|feed| feed.tokens.len()), sum(|_| 1), sum(|feed| feed.rows()).max(1))?;
        let class = self.session.prepare(self.shape.capacity(live))?;

        feeds.clone().for_each(|feed| self.pages.grow(feed.sequence, feed.tokens.len()));
        let ticket = self.submit(entries.clone(), class, live).inspect_err(|_| {
            feeds.clone().for_each(|feed| self.pages.shrink(feed.sequence, feed.tokens.len()));
        })?;
        if !self.batch.drawers.is_empty() {
            self.drawn.clone_from(&self.batch.drawers);
        }
        Ok(Step { ticket, has_logits: entries.clone().any(|entry| entry.keeps_logits) })
    }

    fn submit<'a>(
        &mut self,
        entries: impl Iterator<Item = Entry<'a>>,
        class: ClassId,
        live: Extents,
    ) -> Result<Ticket> {
        self.batch.fill(entries, &self.drawn, &self.pages, &self.shape)?;
        let mut run = self.session.begin(class, live)?;
        self.batch.write(&mut run, &self.pages, &self.shape)?;
        Ok(run.submit()?)
    }

    /// Sleeps until `step` is done, and gives a row of logits for each token that wanted logits or a draw, in order.
    pub fn logits(&self, step: Step) -> Result<Output<'_>> {
        if !step.has_logits {
            return Err(Error::Usage("the step was not asked for logits".to_owned()));
        }
        Ok(self.session.read(step.ticket, self.shape.io.logits)?)
    }

    /// Sleeps until `step` is done, and gives the token that it drew from each row of its [logits](Self::logits).
    /// There is none where no draw was asked for, or where the logits are not numbers.
    pub fn tokens(&self, step: Step) -> Result<impl Iterator<Item = Option<u32>> + '_> {
        let drawing = self.shape.drawing.ok_or_else(|| Error::Usage("this engine draws no tokens".to_owned()))?;
        let tokens = self.session.read(step.ticket, drawing.tokens)?;
        Ok((0..tokens.len()).map(move |row| (tokens[row] >= 0.0).then_some(tokens[row] as u32)))
    }

    /// Queues any number of tokens, a micro-batch at a time, and gives the step that has the last one's logits. The
    /// host fills each micro-batch while the devices work on the one before.
    pub fn feed(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<Step> {
        let tokens = self.feed_first(sequence, tokens, body_len(tokens, self.micro_batch()), || Ok(()))?;
        self.step(&[Feed { sequence, tokens, logits: Want::Last }])
    }

    /// Checks all of `tokens`, queues the first `count`, and gives the others. Before each step it asks `go_on`.
    pub(crate) fn feed_first<'t>(
        &mut self,
        sequence: SequenceId,
        tokens: &'t [u32],
        count: usize,
        go_on: impl Fn() -> Result<()>,
    ) -> Result<&'t [u32]> {
        self.check(once(Feed { sequence, tokens, logits: Want::Last }))?;
        for tokens in tokens[..count].chunks(self.micro_batch()) {
            go_on()?;
            self.step(&[Feed { sequence, tokens, logits: Want::Nothing }])?;
        }
        Ok(&tokens[count..])
    }

    /// Runs any number of tokens, and gives `take` the logits of all of them, some rows at a time.
    pub fn score<E: From<Error>>(
        &mut self,
        sequence: SequenceId,
        tokens: &[u32],
        mut take: impl FnMut(&[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.check(once(Feed { sequence, tokens, logits: Want::All }))?;
        let mut running = None;
        for tokens in tokens.chunks(self.shape.most_outputs()) {
            let next = self.step(&[Feed { sequence, tokens, logits: Want::All }])?;
            running.replace(next).map_or(Ok(()), |step| take(&self.logits(step)?))?;
        }
        running.map_or(Ok(()), |step| take(&self.logits(step)?))
    }

    /// Sleeps until `step` is done.
    pub(crate) fn wait(&self, step: Step) -> Result<()> {
        Ok(self.session.read(step.ticket, self.shape.io.logits).map(drop)?)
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
    fn check<'a>(&self, feeds: impl Iterator<Item = Feed<'a>> + Clone) -> Result<()> {
        for (index, Feed { sequence, tokens, logits }) in feeds.clone().enumerate() {
            let is_drawn = |token: u32| token == Feed::DRAWN && self.drawn.contains(&sequence);
            self.bounds().check_len(self.len(sequence)?, tokens.len())?;
            self.bounds().check_ids(tokens.iter().copied().filter(|&token| !is_drawn(token)))?;
            if feeds.clone().take(index).any(|earlier| earlier.sequence == sequence) {
                return Err(Error::Usage("a step may feed each sequence only once".to_owned()));
            } else if matches!(logits, Want::Token(draw) if !self.can_draw(&draw)) {
                return Err(Error::Usage("the engine cannot make this draw: ask for the logits instead".to_owned()));
            }
        }
        self.pages.check_room(feeds.map(|feed| (feed.sequence, feed.tokens.len())))
    }
}

/// How many of `tokens` come before the last chunk of up to `chunk`.
pub(crate) fn body_len(tokens: &[u32], chunk: usize) -> usize {
    tokens.len().saturating_sub(1) / chunk * chunk
}
