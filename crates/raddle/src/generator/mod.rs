//! Streaming a model's reply as text.

mod lane;
mod ngrams;
mod pace;
mod reuse;
mod speculation;
mod stepper;
mod tokens;

use std::sync::atomic::AtomicBool;

use raddle_text::{StreamDecoder, Tokenizer};

pub(crate) use self::lane::{HasLane, Lane};
pub use self::speculation::Speculation;
pub(crate) use self::stepper::Stepper;
pub use self::tokens::TokenGenerator;
use crate::engine::Engine;
use crate::error::Result;
use crate::outcome::{Stop, Usage};
use crate::sampler::Sampling;

/// Continues prompts in one sequence of an engine, on the caller's thread. What a prompt shares with the last prompt and
/// reply, as in a chat, is not computed again.
///
/// ```no_run
/// use raddle::text::{ChatTemplate, Message, TextData, Tokenizer};
/// use raddle::{Engine, EngineOptions, Generator, Model, Sampling};
///
/// let text = TextData::read("model.gguf")?;
/// let tokenizer = Tokenizer::new(&text)?;
/// let prompt = ChatTemplate::new(&text)?.encode(&tokenizer, &[Message::user("What is the capital of France?")])?;
///
/// let mut engine = Engine::load(&Model::open("model.gguf")?, &EngineOptions::default())?;
/// let mut generator = Generator::new(&mut engine, &tokenizer, Sampling::default())?;
/// let mut reply = generator.reply(&prompt, None)?;
/// while let Some(piece) = reply.next_piece()? {
///     print!("{piece}");
/// }
/// # Ok::<(), raddle::Error>(())
/// ```
pub struct Generator<'a> {
    tokens: TokenGenerator<'a>,
    tokenizer: &'a Tokenizer,
}

impl<'a> Generator<'a> {
    /// Starts a sequence in `engine`, which is released when the generator is dropped. It speculates as
    /// [`Speculation::Auto`] says.
    pub fn new(engine: &'a mut Engine, tokenizer: &'a Tokenizer, sampling: Sampling) -> Result<Self> {
        Self { tokens: TokenGenerator::new(engine, &[sampling])?, tokenizer }.with_speculation(Speculation::Auto)
    }

    /// Speculates in another way.
    pub fn with_speculation(self, speculation: Speculation<'a>) -> Result<Self> {
        Ok(Self { tokens: self.tokens.with_speculation(speculation)?, ..self })
    }

    /// Looks at `flag` between the micro-batches of a prompt, and gives up with
    /// [`Error::Interrupted`](crate::Error::Interrupted) if it is set. What has been computed is kept.
    #[must_use]
    pub fn with_interrupt(mut self, flag: &'a AtomicBool) -> Self {
        self.tokens.set_interrupt(flag);
        self
    }

    /// Queues `prompt`, and gives the reply to it, of at most `limit` tokens. Once the prompt is on its way, the engine
    /// [prepares](Engine::prepare_in_background) for prompts of other lengths.
    pub fn reply(&mut self, prompt: &[u32], limit: Option<usize>) -> Result<Reply<'_, 'a>> {
        let reply = self.last_reply(prompt, limit)?;
        reply.generator.tokens.engine().prepare_in_background();
        Ok(reply)
    }

    /// Like [`reply`](Self::reply), but spends nothing on later prompts.
    pub fn last_reply(&mut self, prompt: &[u32], limit: Option<usize>) -> Result<Reply<'_, 'a>> {
        let limit = limit.unwrap_or(usize::MAX);
        if limit > 1 {
            self.tokens.prepare_rounds();
        }
        self.tokens.start(&[prompt], limit)?;
        let cut_short = Stop::at_the_latest(limit, self.tokens.left());
        let usage = Usage { prompt_tokens: prompt.len(), cached_tokens: self.tokens.kept(), reply_tokens: 0 };
        let (decoder, stop) = (self.tokenizer.decoder(), (limit == 0).then_some(Stop::Limit));
        Ok(Reply { generator: self, decoder, cut_short, stop, usage, is_finished: false })
    }
}

/// A reply that is generated as it is read.
pub struct Reply<'g, 'a> {
    generator: &'g mut Generator<'a>,
    decoder: StreamDecoder,
    /// Why it will end unless the model ends it.
    cut_short: Stop,
    stop: Option<Stop>,
    usage: Usage,
    is_finished: bool,
}

impl Reply<'_, '_> {
    /// The text of the next token, which is empty if the token completes no character, or `None` at the end. The
    /// devices work on the token after it while the caller uses this one.
    pub fn next_piece(&mut self) -> Result<Option<&str>> {
        let Generator { tokens, tokenizer } = &mut *self.generator;
        if let Some(&[token]) = tokens.next_until(|token| tokenizer.is_end_of_turn(token))? {
            self.usage.reply_tokens += 1;
            if !tokenizer.is_end_of_turn(token) {
                self.stop = (tokens.left() == 0).then_some(self.cut_short);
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

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}
