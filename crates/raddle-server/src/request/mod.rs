//! From a request's body to what is to be generated. Every field is honoured, refused, or known to change nothing.

mod chat;
mod fields;
mod messages;
mod settings;
mod text;
mod tools;

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Map, Value};

use self::fields::Fields;
pub(crate) use self::settings::Delivery;
use self::settings::Settings;
use crate::calls::Toolbox;
use crate::dialect::Thought;
use crate::grammar::{Answer, Enforce, Grammar};
use crate::guide::Guide;
use crate::language::Language;
use crate::options::{Naming, ServerOptions};
use crate::refusal::{Answered, Refusal};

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

/// What a request asks for.
pub(crate) struct Order {
    pub settings: Settings,
    pub task: Task,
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
    /// The most tokens in a prompt.
    pub context: usize,
}

impl Reception<'_> {
    /// This tokenizes, renders and compiles, so it may take a while.
    pub fn read(self, endpoint: Endpoint, body: &[u8]) -> Answered<Order> {
        // A file that was saved on Windows is sent with its byte-order mark.
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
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

    /// Compiles the grammar of a reply. Tools that are not strict get their schemas too, if those can be enforced.
    fn guide(self, thought: Thought, answer: Answer<'_>, toolbox: Option<&Toolbox>) -> Answered<Guide> {
        let limit = self.options.limits.schema_bytes;
        let compile = |toolbox, enforce| {
            let grammar = Grammar::new(&self.language.tokenizer, thought, answer, toolbox, enforce);
            let bytes = grammar.schema_bytes();
            if bytes > limit {
                return Err(format!("schemas are limited to {limit} bytes, found {bytes}"));
            }
            let guide = grammar.into_source(limit).and_then(|source| self.language.guides()?.compile(source));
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
