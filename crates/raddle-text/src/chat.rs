//! Conversations to prompts.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::Environment;
use minijinja::value::Serde;
use raddle_model::TextData;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::escape::Segment;
use crate::jinja;
use crate::message::Message;
use crate::tokenizer::{ControlTokens, Tokenizer};

/// The names under which errors give a line of a template.
const DEFAULT: &str = "chat_template";
const FOR_TOOLS: &str = "tool_use";

/// What a template is told beside the messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatOptions {
    /// The functions that the model may call, each as `{"type": "function", "function": {"name": ..., "description":
    /// ..., "parameters": SCHEMA}}`.
    pub tools: Vec<Value>,
    /// Whether the model thinks before it answers, if it has the choice. `None` leaves that to the template.
    pub thinking: Option<bool>,
    /// Further variables, such as `date_string`. With `add_generation_prompt` false, no turn is opened at the end.
    pub variables: Map<String, Value>,
}

/// The Jinja template that lays a conversation out as the model saw them in training.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
}

impl ChatTemplate {
    /// Compiles a model's template. Fails with [`Error::NoChatTemplate`] if it has none.
    pub fn new(data: &TextData) -> Result<Self> {
        Self::compile(data.chat_template.as_deref().ok_or(Error::NoChatTemplate)?, data.tool_template.as_deref())
    }

    /// Compiles a template from its Jinja source.
    pub fn from_source(source: &str) -> Result<Self> {
        Self::compile(source, None)
    }

    fn compile(default: &str, for_tools: Option<&str>) -> Result<Self> {
        let mut environment = jinja::environment().map_err(Error::template)?;
        for (name, source) in [(DEFAULT, default)].into_iter().chain(for_tools.map(|source| (FOR_TOOLS, source))) {
            jinja::compile(&mut environment, name, source).map_err(Error::template)?;
        }
        Ok(Self { environment: Arc::new(environment) })
    }

    /// Whether [`ChatOptions::thinking`] changes a prompt.
    pub fn has_thinking_switch(&self, tokenizer: &Tokenizer) -> bool {
        let [on, off] = [true, false].map(|thinks| {
            let options = ChatOptions { thinking: Some(thinks), ..ChatOptions::default() };
            self.render_with(tokenizer, &[Message::user("Well?")], &options).ok()
        });
        on != off
    }

    /// [`render_with`](Self::render_with) with the default options.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        self.render_with(tokenizer, messages, &ChatOptions::default())
    }

    /// [`encode_with`](Self::encode_with) with the default options.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_with(tokenizer, messages, &ChatOptions::default())
    }

    /// The prompt for the assistant's next turn, as text. It cannot tell the template's control tokens from their
    /// spelling in a message, so it is for reading: [`encode_with`](Self::encode_with) makes the ids.
    pub fn render_with(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.fill(tokenizer, &variables(messages, options))
    }

    /// The prompt for the assistant's next turn. Only the template makes control tokens, BOS among them; whatever
    /// the messages and the options hold stays text.
    pub fn encode_with(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        self.encode_within(tokenizer, messages, options, usize::MAX)
    }

    /// The same, but it gives up as [`Tokenizer::encode_prompt_within`] does.
    pub fn encode_within(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
        most: usize,
    ) -> Result<Vec<u32>> {
        let given = variables(messages, options);
        let plain = tokenizer.encode_within(&self.fill(tokenizer, &given)?, ControlTokens::Parse, most)?;
        let escaped = tokenizer.escaper.escape_all(&given);
        if escaped == given {
            return Ok(plain);
        }
        // A template may look into a text, and escaping could mislead it. So the plain rendering is preferred, as long
        // as the texts add no control token to it.
        let segments = tokenizer.escaper.split(&self.fill(tokenizer, &escaped)?, &tokenizer.controls);
        let own_controls = segments.iter().filter_map(|segment| match segment {
            Segment::Control(id) => Some(id),
            Segment::Text(_) => None,
        });
        if plain.iter().filter(|&&id| tokenizer.is_control(id)).eq(own_controls) {
            return Ok(plain);
        }
        let mut ids = Vec::new();
        for segment in segments {
            match segment {
                Segment::Control(id) => ids.push(id),
                Segment::Text(text) => ids.extend(tokenizer.encode_within(&text, ControlTokens::AsText, most)?),
            }
        }
        Ok(ids)
    }

    fn fill(&self, tokenizer: &Tokenizer, variables: &Map<String, Value>) -> Result<String> {
        let is_for_tools = !variables["tools"].is_null() && self.environment.get_template(FOR_TOOLS).is_ok();
        let tokens = [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())];
        let tokens = tokens.into_iter().filter_map(|(name, id)| Some((name, tokenizer.spelling(id?).into())));
        let given = variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
        let all: BTreeMap<&str, minijinja::Value> = tokens.chain(given).collect();
        let name = if is_for_tools { FOR_TOOLS } else { DEFAULT };
        jinja::render(&self.environment, name, all.into(), jinja::DEADLINE).map_err(Error::template)
    }
}

fn variables(messages: &[Message], options: &ChatOptions) -> Map<String, Value> {
    let defaults = [("documents", Value::Null), ("add_generation_prompt", true.into())];
    let tools = Some(&options.tools).filter(|tools| !tools.is_empty());
    let thinking = options.thinking.map(|thinking| ("enable_thinking", thinking.into()));
    let given =
        [("messages", messages.iter().map(turn).collect()), ("tools", json!(tools))].into_iter().chain(thinking);
    let owned = |(name, value): (&str, Value)| (name.to_owned(), value);
    defaults.into_iter().map(owned).chain(options.variables.clone()).chain(given.map(owned)).collect()
}

/// `transformers` offers the reasoning under a second name too.
fn turn(message: &Message) -> Value {
    let mut turn = json!(message);
    if let Some((fields, reasoning)) = turn.as_object_mut().zip(message.reasoning.as_deref()) {
        fields.shift_insert(0, "thinking".to_owned(), reasoning.into());
    }
    turn
}
