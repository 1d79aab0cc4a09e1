//! Writes replies as OpenAI's objects.

use std::sync::Arc;
use std::time::SystemTime;

use raddle::Usage;
use raddle::text::Tokenizer;
use serde_json::{Map, Value, json};

use crate::reply::{Delta, Score};
use crate::request::{Delivery, Endpoint};

/// JSON has no minus infinity. This is what OpenAI writes for it.
const LEAST_LOGPROB: f32 = -9999.0;

/// Mistral's templates want ids of this length, and no other minds.
const CALL_ID_LENGTH: usize = 9;

/// Writes the objects of one request.
pub(crate) struct Wire {
    endpoint: Endpoint,
    delivery: Delivery,
    tokenizer: Arc<Tokenizer>,
    /// The fields that every object starts with.
    head: Value,
    usage: Usage,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

impl Wire {
    pub fn new(endpoint: Endpoint, delivery: Delivery, model: &str, tokenizer: Arc<Tokenizer>) -> Self {
        let (prefix, object) = match (endpoint, delivery) {
            (Endpoint::Chat, Delivery::Whole) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, _) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Text, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", random_id(24));
        let head = json!({ "id": id, "object": object, "created": unix_time(), "model": model });
        Self { endpoint, delivery, tokenizer, head, usage: Usage::default() }
    }

    /// All the replies, each as one delta.
    pub fn whole(&mut self, replies: Vec<Delta>) -> Value {
        let choices = replies.into_iter().map(|reply| self.choice(reply)).collect();
        self.object(choices, self.usage())
    }

    /// The chunks that come before any token.
    pub fn opening(&self, replies: usize) -> Vec<Value> {
        let role =
            |index| json!({ "index": index, "delta": { "role": "assistant", "content": "" }, "finish_reason": null });
        let indices = (0..replies).filter(|_| self.endpoint == Endpoint::Chat);
        indices.map(|index| self.object(vec![role(index)], Value::Null)).collect()
    }

    pub fn chunk(&mut self, delta: Delta) -> Value {
        let choice = self.choice(delta);
        self.object(vec![choice], Value::Null)
    }

    /// The chunk that comes after all the replies.
    pub fn closing(&self) -> Option<Value> {
        (self.delivery == Delivery::StreamWithUsage).then(|| self.object(Vec::new(), self.usage()))
    }

    fn object(&self, choices: Vec<Value>, usage: Value) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        if self.delivery != Delivery::Stream {
            object["usage"] = usage;
        }
        object
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.reply_tokens,
            "total_tokens": self.usage.prompt_tokens + self.usage.reply_tokens,
            "prompt_tokens_details": { "cached_tokens": self.usage.cached_tokens },
        })
    }

    fn choice(&mut self, delta: Delta) -> Value {
        if let Some(end) = delta.end {
            self.usage.prompt_tokens += end.usage.prompt_tokens;
            self.usage.cached_tokens += end.usage.cached_tokens;
            self.usage.reply_tokens += end.usage.reply_tokens;
        }
        let logprobs = delta.scores.as_deref().map(|scores| match self.endpoint {
            Endpoint::Chat => self.chat_logprobs(scores),
            Endpoint::Text => self.text_logprobs(scores),
        });
        let (index, reason) = (delta.index, delta.end.map(|end| end.reason));
        let (key, body) = match (self.endpoint, self.delivery) {
            (Endpoint::Text, _) => ("text", delta.parts.content.into()),
            (Endpoint::Chat, Delivery::Whole) => ("message", self.message(delta)),
            (Endpoint::Chat, _) => ("delta", self.message(delta)),
        };
        json!({ "index": index, key: body, "logprobs": logprobs, "finish_reason": reason })
    }

    fn message(&self, Delta { parts, earlier_calls, .. }: Delta) -> Value {
        let is_whole = self.delivery == Delivery::Whole;
        let mut message =
            if is_whole { json!({ "role": "assistant", "content": null, "refusal": null }) } else { json!({}) };
        if !parts.content.is_empty() || (is_whole && parts.calls.is_empty()) {
            message["content"] = parts.content.into();
        }
        if !parts.reasoning.is_empty() {
            message["reasoning_content"] = parts.reasoning.into();
        }
        if !parts.calls.is_empty() {
            let calls = parts.calls.into_iter().zip(earlier_calls..).map(|(call, index)| {
                let function = json!({ "name": call.name, "arguments": Value::from(call.arguments).to_string() });
                let mut call = json!({ "id": random_id(CALL_ID_LENGTH), "type": "function", "function": function });
                if !is_whole {
                    call["index"] = index.into();
                }
                call
            });
            message["tool_calls"] = calls.collect();
        }
        message
    }

    fn chat_logprobs(&self, scores: &[Score]) -> Value {
        let entry = |token, logprob: f32| {
            let (spelling, bytes) = (self.tokenizer.spelling(token), self.tokenizer.bytes_of(token));
            json!({ "token": spelling, "logprob": logprob.max(LEAST_LOGPROB), "bytes": bytes })
        };
        let content = scores.iter().map(|score| {
            let mut chosen = entry(score.token, score.logprobs.chosen);
            chosen["top_logprobs"] = score.logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            chosen
        });
        json!({ "content": content.collect::<Value>(), "refusal": null })
    }

    fn text_logprobs(&self, scores: &[Score]) -> Value {
        let column = |cell: &dyn Fn(&Score) -> Value| scores.iter().map(cell).collect::<Value>();
        let top = |score: &Score| {
            let mut top = Map::new();
            // Parts of characters share a spelling, and the likeliest keeps it.
            for &(token, logprob) in score.logprobs.top.iter().chain([&(score.token, score.logprobs.chosen)]) {
                top.entry(self.tokenizer.spelling(token)).or_insert(logprob.max(LEAST_LOGPROB).into());
            }
            top.into()
        };
        json!({
            "tokens": column(&|score| self.tokenizer.spelling(score.token).into()),
            "token_logprobs": column(&|score| score.logprobs.chosen.max(LEAST_LOGPROB).into()),
            "top_logprobs": column(&top),
            "text_offset": column(&|score| score.offset.into()),
        })
    }
}
