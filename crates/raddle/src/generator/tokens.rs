//! Generating tokens, with the devices kept busy.

use super::lane::Lane;
use super::speculation::{Speculation, Speculator};
use crate::engine::{Engine, Feed, Step, Want};
use crate::error::{Error, Result};
use crate::sampler::{Sampler, Sampling};

/// Continues some sequences of an engine in lockstep, with a token for each in every round.
///
/// Where the engine can draw the tokens, each step is queued before the one before it is done. Otherwise the host
/// draws from the logits, and can then also check a [`Speculation`]. All these ways use the same random number for the
/// same token.
pub struct TokenGenerator<'a> {
    engine: &'a mut Engine,
    lanes: Vec<Lane>,
    speculator: Option<Box<Speculator<'a>>>,
    /// The step that has the next round, if it has been queued.
    queued: Option<Step>,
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
        let lane = |sampler| Lane::new(engine, sampler);
        let (lanes, round) = (samplers.into_iter().map(lane).collect(), Vec::with_capacity(samplings.len()));
        Ok(Self { engine, lanes, speculator: None, queued: None, round, left: 0 })
    }

    /// Speculates from the next prompt on. Only a generator of one sequence can.
    pub fn with_speculation(mut self, speculation: Speculation<'a>) -> Result<Self> {
        self.speculator = Speculator::new(speculation, self.engine, self.lanes.len())?.map(Box::new);
        self.left = 0;
        Ok(self)
    }

    /// The engine, for what does not concern the generator's own sequences.
    pub fn engine(&mut self) -> &mut Engine {
        self.engine
    }

    /// Has another thread prepare the steps that follow a prompt.
    pub(super) fn prepare_rounds(&mut self) {
        let guesses = self.speculator.as_ref().map_or(0, |speculator| speculator.most_guesses);
        self.engine.prepare_to_generate(self.lanes.len() + guesses);
    }

    /// The most rounds that are still to come.
    pub fn left(&self) -> usize {
        self.left
    }

    /// Queues what it takes for each sequence to hold just its text, so that a prompt that begins with it starts sooner.
    pub fn prefill(&mut self, texts: &[&[u32]]) -> Result<()> {
        self.end_rounds(texts)?;
        for (lane, text) in self.lanes.iter_mut().zip(texts) {
            let rest = lane.turn_to(self.engine, text, lane.shared(text))?;
            if !rest.is_empty() {
                self.engine.feed_first(lane.sequence, rest, rest.len())?;
            }
        }
        Ok(())
    }

    /// Queues a prompt for each sequence, to be continued for `limit` rounds or until one fills the context. What a
    /// prompt shares with the tokens that its sequence holds is not computed again, if the model can be cut back.
    pub fn start(&mut self, prompts: &[&[u32]], limit: usize) -> Result<()> {
        self.end_rounds(prompts)?;
        // The ends of all prompts share the step that gives the first round.
        let share = (self.engine.micro_batch() / prompts.len().max(1)).max(1);
        let ends = self.lanes.iter_mut().zip(prompts).map(|(lane, prompt)| lane.start(self.engine, prompt, share));
        let ends: Vec<&[u32]> = ends.collect::<Result<_>>()?;
        self.queued = Some(self.step(|lane| ends[lane], 0)?);
        self.speculator.iter_mut().for_each(|speculator| speculator.start(prompts[0]));
        let longest = prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0);
        self.left = limit.min(self.engine.context() as usize + 1 - longest);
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
        let step = self.queued.take().map_or_else(|| self.follow_round(left + 1), Ok)?;
        // The step after a prompt may have to be compiled first, and the first token must not wait for that.
        let looks_ahead = left > 0 && !self.round.is_empty();
        if self.draws_on_device() {
            // The token is fed before anyone knows whether it is the last. The next prompt keeps it or cuts it off.
            self.queued = looks_ahead.then(|| self.step(|_| &[Feed::DRAWN], 1)).transpose()?;
            self.read_tokens(step)?;
        } else {
            self.sample_logits(step)?;
        }
        if !self.round.iter().any(|&token| is_last(token)) {
            if looks_ahead && self.queued.is_none() {
                self.queued = Some(self.follow_round(left)?);
            }
            self.left = left;
        }
        Ok(Some(&self.round))
    }

    /// Makes way for a new text in each sequence.
    fn end_rounds(&mut self, texts: &[&[u32]]) -> Result<()> {
        if texts.len() != self.lanes.len() {
            return Err(Error::Usage(format!("the generator has {} sequences, not {}", self.lanes.len(), texts.len())));
        }
        (self.left, self.queued) = (0, None);
        self.round.clear();
        Ok(())
    }

    fn draws_on_device(&self) -> bool {
        self.speculator.is_none() && self.lanes.iter().all(|lane| self.engine.can_draw(&lane.sampler.peek(0)))
    }

    /// Queues each lane's `tokens`, in a step that gives the round that is `ahead` after the next.
    fn step<'t>(&mut self, tokens: impl Fn(usize) -> &'t [u32] + Clone, ahead: usize) -> Result<Step> {
        let draws_on_device = self.draws_on_device();
        self.engine.step_over(self.lanes.iter().enumerate().map(move |(index, lane)| {
            let logits = if draws_on_device { Want::Token(lane.sampler.peek(ahead)) } else { Want::Last };
            Feed { sequence: lane.sequence, tokens: tokens(index), logits }
        }))
    }

    /// Queues the last round, in a step that gives the next, and with a speculator perhaps up to `most` rounds.
    fn follow_round(&mut self, most: usize) -> Result<Step> {
        if let (Some(speculator), [Lane { sequence, history, .. }]) = (&mut self.speculator, &self.lanes[..]) {
            let tokens = speculator.propose(history, most)?;
            return self.engine.step(&[Feed { sequence: *sequence, tokens, logits: Want::All }]);
        }
        let round = std::mem::take(&mut self.round);
        let step = self.step(|lane| &round[lane..=lane], 0);
        self.round = round;
        step
    }

    fn read_tokens(&mut self, step: Step) -> Result<()> {
        self.round.clear();
        for (lane, token) in self.lanes.iter_mut().zip(self.engine.tokens(step)?) {
            let token = token.ok_or(Error::NotANumber)?;
            lane.sampler.advance();
            lane.history.push(token);
            self.round.push(token);
        }
        Ok(())
    }

    fn sample_logits(&mut self, step: Step) -> Result<()> {
        self.round.clear();
        let (logits, row) = (self.engine.logits(step)?, self.speculator.as_ref().map_or(0, |it| it.confirmed()));
        for (lane, logits) in self.lanes.iter_mut().zip(logits.chunks(self.engine.vocab()).skip(row)) {
            let token = lane.sampler.sample(logits)?;
            lane.history.push(token);
            self.round.push(token);
        }
        drop(logits);
        if let (Some(speculator), [Lane { sequence, history, .. }]) = (&mut self.speculator, &self.lanes[..]) {
            if speculator.confirms(history) {
                self.queued = Some(step);
            } else {
                self.engine.truncate(*sequence, history.len() - 1)?;
            }
        }
        Ok(())
    }
}

impl Drop for TokenGenerator<'_> {
    fn drop(&mut self) {
        self.lanes.iter().for_each(|lane| self.engine.release(lane.sequence));
    }
}
