//! The turns so far, and the prompt for the next.

use anyhow::Result;
use raddle::text::{ChatOptions, ChatTemplate, ControlTokens, Message, Tokenizer};

/// Turns each of the user's texts into the tokens of the conversation so far.
pub struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    /// `None` under `--raw`, where each text stands alone.
    pub template: Option<&'a ChatTemplate>,
    pub options: ChatOptions,
    pub system: Option<Message>,
    /// Each message of the user, with its reply.
    pub turns: Vec<[Message; 2]>,
}

impl Conversation<'_> {
    /// The prompt for a reply to `text`, without the `skipped` oldest turns.
    pub fn prompt(&self, text: &str, skipped: usize) -> Result<Vec<u32>> {
        let Some(template) = self.template else {
            return Ok(self.tokenizer.encode_prompt(text, ControlTokens::Parse)?);
        };
        let earlier = self.system.iter().chain(self.turns[skipped..].as_flattened()).cloned();
        let messages: Vec<Message> = earlier.chain([Message::user(text)]).collect();
        Ok(template.encode_with(self.tokenizer, &messages, &self.options)?)
    }

    /// A prompt that leaves an eighth of the `context` for the reply if it can, and how many turns it skips for that.
    ///
    /// Whatever follows a skipped turn must be computed again. So that this is seldom, turns then go until half is free,
    /// but the latest one only if it must.
    pub fn prompt_within(&self, text: &str, context: usize) -> Result<(Vec<u32>, usize)> {
        let mut skipped = 0;
        loop {
            let (prompt, kept) = (self.prompt(text, skipped)?, self.turns.len() - skipped);
            let free = if skipped > 0 && kept > 1 { context / 2 } else { context / 8 };
            if kept == 0 || prompt.len() + free <= context {
                return Ok((prompt, skipped));
            }
            skipped += 1;
        }
    }

    /// Adds a turn, and forgets the `skipped` oldest ones.
    pub fn record(&mut self, text: String, reply: String, skipped: usize) {
        self.turns.drain(..skipped);
        self.turns.extend(self.template.map(|_| [Message::user(text), Message::assistant(reply)]));
    }
}
