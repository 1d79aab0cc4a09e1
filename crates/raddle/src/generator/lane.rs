//! One sequence of a generator, and how much of it the next prompt can reuse.

use crate::engine::{Engine, SequenceId, body_len};
use crate::error::Result;
use crate::sampler::Sampler;

/// The most tokens at the end of a prompt that a chat template is taken to write differently once the turn is over.
const MOST_REWRITTEN: usize = 64;

pub(super) struct Lane {
    pub(super) sequence: SequenceId,
    pub(super) sampler: Sampler,
    /// The prompt and the tokens given since. The sequence may be behind or ahead of it, but never differs from it.
    pub(super) history: Vec<u32>,
    /// The length of that prompt.
    prompt_len: usize,
    /// How many tokens at the end of a prompt the next one has replaced, the last time that one went back a little.
    rewritten: Option<usize>,
}

impl Lane {
    pub(super) fn new(engine: &mut Engine, sampler: Sampler) -> Self {
        let history = Vec::with_capacity(engine.context() as usize + 1);
        Self { sequence: engine.new_sequence(), sampler, history, prompt_len: 0, rewritten: None }
    }

    /// How many tokens `text` begins with that the history does too.
    pub(super) fn shared(&self, text: &[u32]) -> usize {
        self.history.iter().zip(text).take_while(|(old, new)| old == new).count()
    }

    /// Makes `text` the history, keeps at most `shared` tokens of the sequence, and gives those that it then lacks.
    pub(super) fn turn_to<'t>(&mut self, engine: &mut Engine, text: &'t [u32], shared: usize) -> Result<&'t [u32]> {
        let kept = engine.rewind(self.sequence, shared)?;
        self.history.truncate(kept);
        self.history.extend_from_slice(&text[kept..]);
        Ok(&text[kept..])
    }

    /// Turns to `prompt`, queues all but its last 1 to `most` tokens, and gives those.
    pub(super) fn start<'t>(&mut self, engine: &mut Engine, prompt: &'t [u32], most: usize) -> Result<&'t [u32]> {
        // The last token always runs again, since its logits are gone.
        let shared = self.shared(&prompt[..prompt.len().saturating_sub(1)]);
        let rewritten = std::mem::replace(&mut self.prompt_len, prompt.len()).saturating_sub(shared);
        if engine.most_rewind() == 0 && (1..engine.len(self.sequence)?).contains(&shared) && rewritten <= MOST_REWRITTEN
        {
            self.rewritten = Some(rewritten.max(1));
        }
        let mut rest = self.turn_to(engine, prompt, shared)?;
        // A chat that drops a turn's thinking will go back as far each time. Others never pay for a checkpoint.
        if let Some(lasting) = self.rewritten.and_then(|rewritten| rest.len().checked_sub(rewritten)) {
            rest = engine.feed_first(self.sequence, rest, lasting)?;
            engine.checkpoint(self.sequence)?;
        }
        engine.feed_first(self.sequence, rest, body_len(rest, most))
    }
}
