//! Generating tokens on the caller's thread, for a fixed number of sequences.

use std::sync::atomic::AtomicBool;

use super::reuse::ReusedLane;
use super::speculation::Speculation;
use super::stepper::Stepper;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sampler::{Sampler, Sampling};

/// Continues some sequences of an engine in lockstep, with a token for each in every round.
///
/// Where the engine can draw the tokens, each step is queued before the one before it is done. Otherwise the host
/// draws from the logits, and can then also check a [`Speculation`]. All these ways use the same random number for the
/// same token.
pub struct TokenGenerator<'a> {
    engine: &'a mut Engine,
    lanes: Vec<ReusedLane<'a>>,
    stepper: Stepper<'a>,
    /// The last round.
    round: Vec<u32>,
    /// Rounds that may still come.
    left: usize,
}

impl<'a> TokenGenerator<'a> {
    /// Starts a sequence in `engine` for each of `samplings`. They are released when the generator is dropped. It does
    /// not speculate.
    pub fn new(engine: &'a mut Engine, samplings: &[Sampling]) -> Result<Self> {
        let samplers: Vec<Sampler> = samplings.iter().copied().map(Sampler::new).collect::<Result<_>>()?;
        let lane = |sampler| ReusedLane::new(engine, sampler);
        let (lanes, round) = (samplers.into_iter().map(lane).collect(), Vec::with_capacity(samplings.len()));
        Ok(Self { engine, lanes, stepper: Stepper::default(), round, left: 0 })
    }

    /// Speculates from the next prompt on. Only a generator of one sequence can.
    pub fn with_speculation(mut self, speculation: Speculation<'a>) -> Result<Self> {
        self.stepper = Stepper::new(speculation, self.engine, self.lanes.len())?;
        self.left = 0;
        Ok(self)
    }

    /// The engine, for what does not concern the generator's own sequences.
    pub fn engine(&mut self) -> &mut Engine {
        self.engine
    }

    pub(super) fn set_interrupt(&mut self, flag: &'a AtomicBool) {
        self.lanes.iter_mut().for_each(|lane| lane.interrupt = Some(flag));
    }

    /// Has another thread prepare the steps that follow a prompt.
    pub(super) fn prepare_rounds(&mut self) {
        self.engine.prepare_to_generate(self.lanes.len() + self.stepper.most_guesses());
    }

    /// The tokens of the last prompts that were not computed again.
    pub(super) fn kept(&self) -> usize {
        self.lanes.iter().map(|lane| lane.kept).sum()
    }

    /// The most rounds that are still to come.
    pub fn left(&self) -> usize {
        self.left
    }

    /// Queues what it takes for each sequence to hold just its text, so that a prompt that begins with it starts sooner.
    pub fn prefill(&mut self, texts: &[&[u32]]) -> Result<()> {
        self.end_rounds(texts)?;
        self.lanes.iter_mut().zip(texts).try_for_each(|(lane, text)| lane.prefill(self.engine, text))
    }

    /// Queues a prompt for each sequence, to be continued for `limit` rounds or until one fills the context. What a
    /// prompt shares with the tokens that its sequence holds is not computed again, if the model can be cut back.
    pub fn start(&mut self, prompts: &[&[u32]], limit: usize) -> Result<()> {
        self.end_rounds(prompts)?;
        let longest = prompts.iter().map(|prompt| prompt.len()).max();
        let longest = longest.ok_or_else(|| Error::Usage("the generator has no sequences".to_owned()))?;
        // The ends of all prompts share the step that gives the first round.
        let share = (self.engine.micro_batch() / prompts.len()).max(1);
        self.lanes.iter_mut().zip(prompts).try_for_each(|(lane, prompt)| lane.start(self.engine, prompt, share))?;
        let left = limit.min(self.engine.bounds().room_after(longest));
        self.lanes.iter_mut().for_each(|it| it.lane.left = left);
        self.queue()?;
        self.left = left;
        Ok(())
    }

    /// Sleeps until the next round is known, and gives a token for each sequence, or `None` at the end. The devices
    /// work on the round after it while the caller uses this one.
    pub fn next_round(&mut self) -> Result<Option<&[u32]>> {
        self.next_until(|_| false)
    }

    /// Like [`next_round`](Self::next_round), but a round with a token that `is_last` is the last.
    pub(super) fn next_until(&mut self, is_last: impl Fn(u32) -> bool) -> Result<Option<&[u32]>> {
        // An error also ends the rounds.
        let Some(left) = std::mem::take(&mut self.left).checked_sub(1) else { return Ok(None) };
        // The step after a prompt may have to be compiled first, and the first token must not wait for that.
        let looks_ahead = !self.round.is_empty();
        while looks_ahead && self.queue()? {}
        self.stepper.read(self.engine, &mut self.lanes)?;
        self.round.clear();
        for drawn in self.lanes.iter_mut().filter_map(|it| it.lane.drawn.take()) {
            self.round.push(drawn?);
        }
        if !self.round.iter().any(|&token| is_last(token)) {
            if looks_ahead && self.stepper.is_idle() {
                self.queue()?;
            }
            self.left = left;
        }
        Ok(Some(&self.round))
    }

    fn queue(&mut self) -> Result<bool> {
        self.stepper.queue(self.engine, &mut self.lanes)
    }

    /// Makes way for a new text in each sequence. It keeps or cuts off the token of a step that was queued ahead.
    fn end_rounds(&mut self, texts: &[&[u32]]) -> Result<()> {
        if texts.len() != self.lanes.len() {
            return Err(Error::Usage(format!("the generator has {} sequences, not {}", self.lanes.len(), texts.len())));
        }
        self.left = 0;
        self.round.clear();
        self.stepper.clear();
        self.lanes.iter_mut().for_each(|it| it.lane.abandon_steps());
        Ok(())
    }
}

impl Drop for TokenGenerator<'_> {
    fn drop(&mut self) {
        self.lanes.iter().for_each(|it| self.engine.release(it.lane.sequence));
    }
}
