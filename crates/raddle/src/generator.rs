//! Streaming a model's reply as text.

use raddle_text::{StreamDecoder, Tokenizer};

use crate::engine::{Engine, SequenceId, Step};
use crate::error::Result;
use crate::sampler::{Sampler, Sampling};

/// Continues prompts in one sequence of an engine. What a prompt shares with the last prompt and reply, as in a chat,
/// is not computed again.
pub struct Generator<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    sampler: Sampler,
    sequence: SequenceId,
    /// The tokens that the sequence holds.
    history: Vec<u32>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The model ended its turn.
    EndOfTurn,
    /// The reply has as many tokens as were asked for.
    Limit,
    /// The context has no room for more.
    ContextFull,
}

impl<'a> Generator<'a> {
    /// Starts a sequence in `engine`, which is released when the generator is dropped.
    pub fn new(engine: &'a mut Engine, tokenizer: &'a Tokenizer, sampling: Sampling) -> Result<Self> {
        let (sampler, history) = (Sampler::new(sampling)?, Vec::with_capacity(engine.context() as usize));
        Ok(Self { sequence: engine.new_sequence(), engine, tokenizer, sampler, history })
    }

    /// Queues `prompt`, and gives the reply to it, of at most `limit` tokens.
    pub fn reply(&mut self, prompt: &[u32], limit: Option<usize>) -> Result<Reply<'_, 'a>> {
        // The last token always runs again, since its logits are gone.
        let shared =
            self.history.iter().zip(prompt).take(prompt.len().saturating_sub(1)).take_while(|(old, new)| old == new);
        self.history.truncate(shared.count());
        self.engine.truncate(self.sequence, self.history.len())?;
        let step = self.feed(&prompt[self.history.len()..])?;
        let (decoder, left) = (self.tokenizer.decoder(), limit.unwrap_or(usize::MAX));
        Ok(Reply { generator: self, decoder, step, left, stop: (left == 0).then_some(Stop::Limit), is_finished: false })
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<Step> {
        let step = self.engine.feed(self.sequence, tokens)?;
        self.history.extend_from_slice(tokens);
        Ok(step)
    }
}

impl Drop for Generator<'_> {
    fn drop(&mut self) {
        self.engine.release(self.sequence);
    }
}

/// A reply that is generated as it is read.
pub struct Reply<'g, 'a> {
    generator: &'g mut Generator<'a>,
    decoder: StreamDecoder,
    /// The step whose logits give the next token.
    step: Step,
    left: usize,
    stop: Option<Stop>,
    is_finished: bool,
}

impl Reply<'_, '_> {
    /// The text of the next token, which is empty if the token completes no character, or `None` at the end. The
    /// devices work on the token after it while the caller uses this one.
    pub fn next_piece(&mut self) -> Result<Option<&str>> {
        if self.stop.is_none() {
            let generator = &mut *self.generator;
            let token = generator.sampler.sample(&generator.engine.logits(self.step)?)?;
            self.left -= 1;
            if !generator.tokenizer.is_end_of_turn(token) {
                if self.left == 0 {
                    self.stop = Some(Stop::Limit);
                } else if generator.history.len() == generator.engine.context() as usize {
                    self.stop = Some(Stop::ContextFull);
                } else {
                    self.step = generator.feed(&[token])?;
                }
                return Ok(Some(self.decoder.push(token)));
            }
            self.stop = Some(Stop::EndOfTurn);
        }
        let was_finished = std::mem::replace(&mut self.is_finished, true);
        Ok(Some(self.decoder.finish()).filter(|rest| !was_finished && !rest.is_empty()))
    }

    /// Why the reply ended, once its last token has been given.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }
}
