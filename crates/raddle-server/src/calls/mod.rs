//! The ways in which model families write calls of tools.

mod cursor;
mod parse;

use serde_json::{Map, Value};

pub(crate) use self::parse::Reading;

pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";
pub(crate) const DEEPSEEK_BEGIN: &str = "<｜tool▁call▁begin｜>";
pub(crate) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
pub(crate) const DEEPSEEK_END: &str = "<｜tool▁call▁end｜>";

/// A function that the model may call.
#[derive(Clone, Debug)]
pub(crate) struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// The schema of its arguments.
    pub parameters: Option<Map<String, Value>>,
    /// Whether arguments that break the schema must never be drawn.
    pub is_strict: bool,
}

/// The tools of one request.
#[derive(Debug)]
pub(crate) struct Toolbox {
    pub format: CallFormat,
    pub tools: Vec<Tool>,
    /// Whether a reply may hold more than one call.
    pub is_parallel: bool,
}

/// A call that the model has written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, of Qwen2.5 and Qwen3.
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, of Qwen3.5.
    Xml,
    /// `<|tool_call>call:f{a:1}<tool_call|>`, of Gemma 4.
    Gemma,
    /// A name and a fenced block of JSON between control tokens, of DeepSeek-R1's distillations.
    DeepSeek,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`.
    Mistral,
    /// `{"name": "f", "parameters": {"a": 1}}` as the whole answer, of Llama 3.
    Llama,
}

impl CallFormat {
    /// Llama's is last, since the others may hold it.
    pub const ALL: [Self; 6] = [Self::Hermes, Self::Xml, Self::Gemma, Self::DeepSeek, Self::Mistral, Self::Llama];

    /// What starts calls anywhere in an answer. Without it, they are the whole answer.
    pub fn opener(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml => Some("<tool_call>"),
            Self::Gemma => Some("<|tool_call>"),
            Self::DeepSeek => Some("<｜tool▁calls▁begin｜>"),
            Self::Mistral => Some("[TOOL_CALLS]"),
            Self::Llama => None,
        }
    }

    /// What ends them. Without it, the end of the turn does.
    pub fn closer(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml => Some("</tool_call>"),
            Self::Gemma => Some("<tool_call|>"),
            Self::DeepSeek => Some("<｜tool▁calls▁end｜>"),
            Self::Mistral | Self::Llama => None,
        }
    }

    /// Every piece of markup that may be a control token.
    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        let inner: &[_] = match self {
            Self::Gemma => &[GEMMA_QUOTE],
            Self::DeepSeek => &[DEEPSEEK_BEGIN, DEEPSEEK_SEPARATOR, DEEPSEEK_END],
            _ => &[],
        };
        inner.iter().copied().chain(self.opener()).chain(self.closer())
    }
}

impl Tool {
    /// The form in which templates expect it.
    pub fn declaration(&self) -> Value {
        let fields = [
            ("name", Some(self.name.clone().into())),
            ("description", self.description.clone().map(Value::from)),
            ("parameters", self.parameters.clone().map(Value::from)),
        ];
        let function: Map<_, _> = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        serde_json::json!({ "type": "function", "function": function })
    }
}

impl Toolbox {
    /// What DeepSeek-R1's template leaves to the system message.
    pub fn instructions(&self) -> String {
        let declarations: String = self.tools.iter().map(|tool| format!("{}\n", tool.declaration())).collect();
        let [opener, closer] = [self.format.opener(), self.format.closer()].map(Option::unwrap_or_default);
        format!(
            "You may call these functions:\n{declarations}\nTo call one, write:\n\
             {opener}{DEEPSEEK_BEGIN}function{DEEPSEEK_SEPARATOR}NAME\n```json\nARGUMENTS\n```{DEEPSEEK_END}{closer}"
        )
    }
}
