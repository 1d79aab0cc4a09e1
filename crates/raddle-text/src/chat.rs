//! Conversations to prompts.

use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use raddle_model::TextData;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::escape::Segment;
use crate::jinja;
use crate::tokenizer::{ControlTokens, Tokenizer};

/// The name under which errors give a line of the template.
const NAME: &str = "chat_template";

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Whoever instructs the model.
    System,
    /// The person who asks.
    User,
    /// The model.
    Assistant,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
}

impl Message {
    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: Role::System, content: content.into() }
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: Role::User, content: content.into() }
    }

    /// An earlier turn of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: Role::Assistant, content: content.into() }
    }
}

/// The Jinja template that lays a conversation out as the model saw them in training.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Compiles a model's template. Fails with [`Error::NoChatTemplate`] if it has none.
    pub fn new(data: &TextData) -> Result<Self> {
        Self::from_source(data.chat_template.as_deref().ok_or(Error::NoChatTemplate)?)
    }

    /// Compiles a template from its Jinja source.
    pub fn from_source(source: &str) -> Result<Self> {
        let mut environment = jinja::environment().map_err(Error::template)?;
        // Jinja reads every kind of line ending as a newline.
        environment.add_template_owned(NAME, source.replace("\r\n", "\n")).map_err(Error::template)?;
        Ok(Self { environment })
    }

    /// The prompt for the assistant's next turn, as text. It cannot tell the template's control tokens from their
    /// spelling in a message, so it is for reading: [`encode`](Self::encode) makes the ids.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        let spelling = |id: Option<u32>| id.map_or(Value::UNDEFINED, |id| tokenizer.spelling(id).into());
        let variables = context! {
            messages => Serde(messages),
            tools => (),
            documents => (),
            add_generation_prompt => true,
            bos_token => spelling(tokenizer.bos()),
            eos_token => spelling(tokenizer.eos()),
        };
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(Error::template)
    }

    /// The prompt for the assistant's next turn. Only the template makes control tokens, BOS among them; whatever
    /// a message holds stays text.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        // Escaping also hides markup such as `</think>` from a template that looks for it. So the plain rendering is
        // preferred, as long as the messages add no control token to it.
        let plain = tokenizer.encode(&self.render(tokenizer, messages)?, ControlTokens::Parse)?;
        let escape = |message: &Message| Message { content: tokenizer.escaper.escape(&message.content), ..*message };
        let escaped = self.render(tokenizer, &messages.iter().map(escape).collect::<Vec<_>>())?;
        let segments = tokenizer.escaper.split(&escaped);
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
                Segment::Text(text) => ids.extend(tokenizer.encode(&text, ControlTokens::AsText)?),
            }
        }
        Ok(ids)
    }
}
