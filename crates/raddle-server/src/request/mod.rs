//! From a request's body to what is to be generated. Every field is honoured, refused, or known to change nothing.

mod chat;
mod fields;
mod messages;
mod text;
mod tools;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use raddle::{Sampling, StopStrings};
use serde_json::{Map, Value};

use self::fields::Fields;
use crate::dialect::Thought;
use crate::grammar::{Answer, Enforce, Grammar};
use crate::guide::Guide;
use crate::language::Language;
use crate::options::{Naming, ServerOptions};
use crate::reader::Toolbox;
use crate::refusal::{Answered, Refusal};

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 20;

/// They are for a provider's accounts and caches.
const WITHOUT_EFFECT: [&str; 8] = [
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Chat,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Whole,
    Stream,
    StreamWithUsage,
}

/// What a request asks for.
pub(crate) struct Order {
    pub settings: Settings,
    pub task: Task,
}

/// The parameters that both endpoints read alike.
pub(crate) struct Settings {
    pub delivery: Delivery,
    /// The replies to each prompt.
    pub copies: usize,
    pub sampling: Sampling,
    pub logit_bias: Vec<(u32, f32)>,
    pub stop_strings: StopStrings,
    pub ignores_end_of_turn: bool,
}

/// What each endpoint reads in its own way.
pub(crate) struct Task {
    pub prompts: Vec<Prompt>,
    pub limit: Option<usize>,
    pub logprobs: Option<usize>,
    pub thought: Thought,
    pub toolbox: Option<Arc<Toolbox>>,
    pub guide: Option<Guide>,
}

pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// What the reply's text starts with.
    pub echo: String,
}

/// What requests are read against.
#[derive(Clone, Copy)]
pub(crate) struct Reception<'a> {
    pub language: &'a Language,
    pub options: &'a ServerOptions,
    /// The most replies that a request may ask for.
    pub capacity: usize,
}

impl Reception<'_> {
    /// This tokenizes, renders and compiles, so it may take a while.
    pub fn read(self, endpoint: Endpoint, body: &[u8]) -> Answered<Order> {
        let object = serde_json::from_slice(body).map_err(|error| {
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        let mut fields = Fields::new(String::new(), object);
        fields.take::<String>("model")?.map_or(Ok(()), |name| check_model(&self.options.naming, &name))?;
        fields.skip(&WITHOUT_EFFECT);
        let settings = self.settings(&mut fields)?;
        let task = match endpoint {
            Endpoint::Chat => self.chat(fields)?,
            Endpoint::Text => self.text(fields, settings.copies)?,
        };
        if settings.ignores_end_of_turn && task.guide.is_some() {
            return Err(Refusal::unsupported("ignore_eos", "a reply that is held to a schema must be able to end"));
        }
        Ok(Order { settings, task })
    }

    fn settings(self, fields: &mut Fields) -> Answered<Settings> {
        Ok(Settings {
            delivery: delivery(fields)?,
            copies: fields.within("n", 1..=self.capacity)?.unwrap_or(1),
            sampling: sampling(fields, self.options.sampling)?,
            logit_bias: self.logit_bias(fields)?,
            stop_strings: stop_strings(fields)?,
            ignores_end_of_turn: fields.flag("ignore_eos")?,
        })
    }

    fn logit_bias(self, fields: &mut Fields) -> Answered<Vec<(u32, f32)>> {
        let (biases, vocab) = (fields.take("logit_bias")?, self.language.tokenizer.vocab_size());
        let read = |(key, bias): (String, f32)| match key.parse::<u32>() {
            Ok(token) if (token as usize) < vocab && bias.abs() <= 100.0 => Ok((token, bias)),
            _ => Err(fields.invalid(
                "logit_bias",
                format!("expected token ids below {vocab} with biases from -100 to 100, found {key:?}: {bias}"),
            )),
        };
        biases.into_iter().flat_map(BTreeMap::into_iter).map(read).collect()
    }

    /// Compiles the grammar of a reply. Tools that are not strict get their schemas too, if those can be enforced.
    fn guide(self, thought: Thought, answer: Answer<'_>, toolbox: Option<&Toolbox>) -> Answered<Guide> {
        let limit = self.options.limits.schema_bytes;
        let compile = |toolbox, enforce| {
            let grammar = Grammar::new(&self.language.tokenizer, thought, answer, toolbox, enforce);
            let bytes = grammar.schema_bytes();
            if bytes > limit {
                return Err(format!("schemas are limited to {limit} bytes, found {bytes}"));
            }
            let guide = grammar.into_source().and_then(|source| self.language.guides()?.compile(source));
            guide.map_err(|reason| format!("the schema cannot be enforced: {reason}"))
        };
        let guide = match toolbox {
            Some(_) => compile(toolbox, Enforce::All).or_else(|_| compile(toolbox, Enforce::Strict)),
            None => compile(None, Enforce::All),
        };
        guide.map_err(|reason| {
            let is_format_at_fault =
                toolbox.is_none() || (matches!(answer, Answer::Json(_)) && compile(None, Enforce::All).is_err());
            let parameter = if is_format_at_fault { "response_format" } else { "tools" };
            Refusal::new(StatusCode::BAD_REQUEST, "invalid_schema", reason).of(parameter)
        })
    }
}

pub(crate) fn check_model(naming: &Naming, asked: &str) -> Answered<()> {
    match naming {
        Naming::Only(name) if name != asked => {
            let message = format!("this server has {name:?}, and not {asked:?}");
            Err(Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).of("model"))
        }
        _ => Ok(()),
    }
}

fn delivery(fields: &mut Fields) -> Answered<Delivery> {
    let mut has_usage = false;
    if let Some(mut options) = fields.object("stream_options")? {
        has_usage = options.flag("include_usage")?;
        options.only("include_obfuscation", false)?;
        options.finish()?;
    }
    Ok(match (fields.flag("stream")?, has_usage) {
        (false, _) => Delivery::Whole,
        (true, false) => Delivery::Stream,
        (true, true) => Delivery::StreamWithUsage,
    })
}

fn sampling(fields: &mut Fields, defaults: Sampling) -> Answered<Sampling> {
    let repetition = fields.either("repetition_penalty", "repeat_penalty")?;
    // Other servers' clients turn top-k off with -1.
    let top_k = fields.within("top_k", -1..=i32::MAX)?.map(|top_k| top_k.max(0) as usize);
    let seed = fields.within("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?.map(|seed| seed as u64);
    let mut number = |name, range, default| Answered::Ok(fields.within(name, range)?.unwrap_or(default));
    Ok(Sampling {
        top_k: top_k.unwrap_or(defaults.top_k),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        temperature: number("temperature", 0.0..=2.0, defaults.temperature)?,
        repetition_penalty: number(repetition, 0.01..=100.0, defaults.repetition_penalty)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, defaults.frequency_penalty)?,
        seed: seed.or(defaults.seed),
    })
}

fn stop_strings(fields: &mut Fields) -> Answered<StopStrings> {
    let strings: Vec<String> =
        if fields.is_text("stop") { vec![fields.require("stop")?] } else { fields.take("stop")?.unwrap_or_default() };
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|it| !(1..=MAX_STOP_BYTES).contains(&it.len())) {
        let reason = format!("expected at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes");
        return Err(fields.invalid("stop", reason));
    }
    Ok(StopStrings::new(strings)?)
}

fn max_tokens(fields: &mut Fields) -> Answered<Option<usize>> {
    let name = fields.either("max_tokens", "max_completion_tokens")?;
    Ok(fields.within(name, 0..=i64::MAX)?.map(|limit| limit.try_into().unwrap_or(usize::MAX)))
}

/// The schema of the answer, if it is to be JSON.
fn response_format(fields: &mut Fields) -> Answered<Option<Map<String, Value>>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(Map::from_iter([("type".to_owned(), "object".into())])),
        "json_schema" => {
            let mut named = format.require_object("json_schema")?;
            // Every schema is enforced, whether strict or not.
            named.skip(&["name", "description", "strict"]);
            let schema = named.require("schema")?;
            named.finish()?;
            Some(schema)
        }
        other => {
            return Err(format.unsupported("type", format!("expected text, json_object or json_schema, found {other}")));
        }
    };
    format.finish().map(|()| schema)
}
