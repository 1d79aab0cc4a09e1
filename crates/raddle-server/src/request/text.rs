//! The parameters of `/v1/completions`.

use raddle::text::ControlTokens;
use serde_json::Value;

use super::fields::Fields;
use super::{MAX_TOP_LOGPROBS, Prompt, Reception, Task, max_tokens, response_format};
use crate::dialect::Thought;
use crate::grammar::Answer;
use crate::refusal::{Answered, Refusal};

/// OpenAI's default for this endpoint.
const DEFAULT_MAX_TOKENS: usize = 16;

enum Source {
    Text(String),
    Tokens(Vec<u32>),
}

/// An untagged enum would copy a long list several times.
fn sources(prompt: Value) -> Option<Vec<Source>> {
    let source = |value| match value {
        Value::String(text) => Some(Source::Text(text)),
        ids => serde_json::from_value(ids).ok().map(Source::Tokens),
    };
    match prompt {
        Value::Array(many) if many.first().is_some_and(|it| !it.is_number()) => many.into_iter().map(source).collect(),
        one => source(one).map(|source| vec![source]),
    }
}

impl Reception<'_> {
    pub(super) fn text(self, mut fields: Fields, copies: usize) -> Answered<Task> {
        let sources = sources(fields.require_value("prompt")?)
            .ok_or_else(|| fields.invalid("prompt", "expected a text, a list of token ids, or a list of either"))?;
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
        let prompt = |source| {
            let (tokens, text) = match source {
                // Whoever writes a raw prompt writes the template's part too.
                Source::Text(text) => {
                    (tokenizer.encode_prompt_within(&text, ControlTokens::Parse, self.context), Some(text))
                }
                Source::Tokens(tokens) => (Ok(tokens), None),
            };
            let tokens = tokens.map_err(|error| Refusal::of_text("prompt", error))?;
            if tokens.is_empty() {
                return Err(Refusal::invalid("prompt", "it is empty"));
            } else if tokens.len() > self.context {
                return Err(Refusal::too_long(self.context, tokens.len()));
            }
            let echo = if echoes { text.unwrap_or_else(|| tokenizer.decode(&tokens)) } else { String::new() };
            Ok(Prompt { tokens, echo })
        };
        let prompts = sources.into_iter().map(prompt).collect::<Answered<_>>()?;
        let guide = schema.map(|schema| self.guide(Thought::Absent, Answer::Json(&schema), None)).transpose()?;
        Ok(Task { prompts, limit, logprobs, thought: Thought::Absent, toolbox: None, guide })
    }
}
