//! How much of a generator's last prompt and reply the next prompt can reuse.

use std::sync::atomic::{AtomicBool, Ordering};

use super::lane::{HasLane, Lane};
use crate::engine::{Engine, body_len};
use crate::error::{Error, Result};
use crate::sampler::Sampler;

/// The most tokens at the end of a prompt that a chat template is taken to write differently once the turn is over.
const MOST_REWRITTEN: usize = 64;

/// A lane that goes from one prompt to the next, by cutting its sequence back.
pub(super) struct ReusedLane<'a> {
    pub(super) lane: Lane,
    /// While it is set, no more of a prompt is queued.
    pub(super) interrupt: Option<&'a AtomicBool>,
    /// The tokens of the last text that the sequence held already.
    pub(super) kept: usize,
    /// The length of the last prompt.
    prompt_len: usize,
    /// How many tokens at the end of a prompt the next one has replaced, the last time that one went back a little.
    rewritten: Option<usize>,
}

impl ReusedLane<'_> {
    pub(super) fn new(engine: &mut Engine, sampler: Sampler) -> Self {
        let lane = Lane::new(engine.new_sequence(), sampler, Vec::with_capacity(engine.bounds().room_after(0)), 0);
        Self { lane, interrupt: None, kept: 0, prompt_len: 0, rewritten: None }
    }

    /// Turns to `text`, and queues all of it.
    pub(super) fn prefill(&mut self, engine: &mut Engine, text: &[u32]) -> Result<()> {
        let rest = self.turn_to(engine, text, self.lane.shared(text))?;
        if rest.is_empty() { Ok(()) } else { self.feed_first(engine, rest, rest.len()).map(drop) }
    }

    /// Turns to `prompt`, and queues all but its last 1 to `most` tokens.
    pub(super) fn start(&mut self, engine: &mut Engine, prompt: &[u32], most: usize) -> Result<()> {
        // The last token always runs again, since its logits are gone.
        let (sequence, shared) = (self.lane.sequence, self.lane.shared(&prompt[..prompt.len().saturating_sub(1)]));
        let rewritten = std::mem::replace(&mut self.prompt_len, prompt.len()).saturating_sub(shared);
        if engine.most_rewind() == 0 && (1..engine.len(sequence)?).contains(&shared) && rewritten <= MOST_REWRITTEN {
            self.rewritten = Some(rewritten.max(1));
        }
        let mut rest = self.turn_to(engine, prompt, shared)?;
        // A chat that drops a turn's thinking will go back as far each time. Others never pay for a checkpoint.
        if let Some(lasting) = self.rewritten.and_then(|rewritten| rest.len().checked_sub(rewritten)) {
            rest = self.feed_first(engine, rest, lasting)?;
            engine.checkpoint(sequence)?;
        }
        self.lane.sampler.start(prompt);
        self.feed_first(engine, rest, body_len(rest, most)).map(drop)
    }

    /// Makes `text` the history, keeps at most `shared` tokens of the sequence, and gives those that it then lacks.
    fn turn_to<'t>(&mut self, engine: &mut Engine, text: &'t [u32], shared: usize) -> Result<&'t [u32]> {
        self.kept = engine.rewind(self.lane.sequence, shared)?;
        self.lane.history.truncate(self.kept);
        self.lane.history.extend_from_slice(&text[self.kept..]);
        Ok(&text[self.kept..])
    }

    fn feed_first<'t>(&self, engine: &mut Engine, tokens: &'t [u32], count: usize) -> Result<&'t [u32]> {
        let is_interrupted = || self.interrupt.is_some_and(|flag| flag.load(Ordering::Relaxed));
        let go_on = || if is_interrupted() { Err(Error::Interrupted) } else { Ok(()) };
        engine.feed_first(self.lane.sequence, tokens, count, go_on)
    }
}

impl HasLane for ReusedLane<'_> {
    fn lane(&self) -> &Lane {
        &self.lane
    }

    fn lane_mut(&mut self) -> &mut Lane {
        &mut self.lane
    }
}
