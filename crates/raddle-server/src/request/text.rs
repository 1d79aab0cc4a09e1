//! The parameters of `/v1/completions`.

use raddle::text::ControlTokens;
use serde::Deserialize;

use super::fields::Fields;
use super::{MAX_TOP_LOGPROBS, Prompt, Reception, Task, max_tokens, response_format};
use crate::dialect::Thought;
use crate::grammar::Answer;
use crate::refusal::{Answered, Refusal};

/// OpenAI's default for this endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
enum Prompts {
    One(Source),
    Many(Vec<Source>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    Text(String),
    Tokens(Vec<u32>),
}

impl Reception<'_> {
    pub(super) fn text(self, mut fields: Fields, copies: usize) -> Answered<Task> {
        let sources = match fields.require("prompt")? {
            Prompts::One(source) => vec![source],
            Prompts::Many(sources) => sources,
        };
        if sources.len() * copies > self.capacity {
            return Err(fields.invalid("prompt", format!("the prompts times n are limited to {}", self.capacity)));
        }
        let limit = max_tokens(&mut fields)?.or(Some(DEFAULT_MAX_TOKENS));
        let (echoes, logprobs) = (fields.flag("echo")?, fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?);
        if echoes && logprobs.is_some() {
            return Err(fields.unsupported("echo", "the prompt's tokens have no logprobs: leave out echo or logprobs"));
        }
        let schema = response_format(&mut fields)?;
        fields.only("best_of", copies)?;
        fields.only("suffix", "")?;
        fields.finish()?;

        let tokenizer = &self.language.tokenizer;
        let invalid = |reason: &dyn std::fmt::Display| Refusal::invalid("prompt", reason);
        let prompt = |source| {
            let (tokens, text) = match source {
                // Whoever writes a raw prompt writes the template's part too.
                Source::Text(text) => (tokenizer.encode_prompt(&text, ControlTokens::Parse), Some(text)),
                Source::Tokens(tokens) => (Ok(tokens), None),
            };
            let tokens = tokens.map_err(|error| invalid(&error))?;
            let echo = if echoes { text.unwrap_or_else(|| tokenizer.decode(&tokens)) } else { String::new() };
            if tokens.is_empty() { Err(invalid(&"it is empty")) } else { Ok(Prompt { tokens, echo }) }
        };
        let prompts = sources.into_iter().map(prompt).collect::<Answered<_>>()?;
        let guide = schema.map(|schema| self.guide(Thought::Absent, Answer::Json(&schema), None)).transpose()?;
        Ok(Task { prompts, limit, logprobs, thought: Thought::Absent, toolbox: None, guide })
    }
}
