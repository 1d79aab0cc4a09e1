//! Finds out from a chat template how its model marks reasoning and calls.

use raddle::text::{ChatOptions, ChatTemplate, Message, TextData, Tokenizer, ToolCall};
use serde_json::{Map, json};

use crate::calls::{Call, CallFormat, Reading, Tool};

/// The prompt's last tokens, among which a template opens or closes the reasoning.
const TAIL_TOKENS: usize = 32;

/// The markup around reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThoughtMarks {
    pub opener: &'static str,
    /// Text that follows the opener and is no part of the reasoning.
    pub label: &'static str,
    pub closer: &'static str,
}

const THOUGHT_MARKS: [ThoughtMarks; 2] = [
    ThoughtMarks { opener: "<think>", label: "", closer: "</think>" },
    ThoughtMarks { opener: "<|channel>", label: "thought", closer: "<channel|>" },
];

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thought {
    /// The model does not reason, or the prompt has closed the block.
    Absent,
    /// The model may open a block.
    Possible(ThoughtMarks),
    /// The prompt has opened one.
    Open(ThoughtMarks),
}

/// A chat template, with what it shows of the model's habits.
#[derive(Debug)]
pub(crate) struct Dialect {
    pub template: ChatTemplate,
    pub calls: Option<CallFormat>,
    /// Whether the template tells the model of the tools. DeepSeek-R1's only writes calls.
    pub declares_tools: bool,
    /// Whether it takes a system message within a conversation. Others refuse it, or drop it or the first one.
    pub takes_later_system: bool,
    pub marks: Option<ThoughtMarks>,
    /// Whether `enable_thinking` changes the prompt.
    pub has_thinking_switch: bool,
    /// Whether `reasoning_effort` does.
    pub has_effort: bool,
}

impl Dialect {
    /// A template's text is no guide to its format, since many share their tags. So it is given a call to write, and
    /// the format is the one that reads that call back.
    pub fn new(template: ChatTemplate, data: &TextData, tokenizer: &Tokenizer) -> Self {
        let render = |messages: &[Message], options: ChatOptions| {
            template.render_with(tokenizer, messages, &options).unwrap_or_default()
        };
        let question = [Message::user("Well?")];
        let with_effort = |effort: &str| {
            let variables = Map::from_iter([("reasoning_effort".to_owned(), effort.into())]);
            render(&question, ChatOptions { variables, ..ChatOptions::default() })
        };

        let parameters = json!({ "type": "object", "properties": { "key": { "type": "string", "description": "" } } });
        let (name, parameters) = ("probe_function".to_owned(), parameters.as_object().cloned());
        let tools = [Tool { name: name.clone(), description: Some("Probes.".into()), parameters, is_strict: false }];
        let offer = || ChatOptions { tools: vec![tools[0].declaration()], ..ChatOptions::default() };
        let call = Call { name: name.clone(), arguments: Map::from_iter([("key".to_owned(), "value".into())]) };
        let turn = ToolCall { id: "probe0000".into(), name: name.clone(), arguments: call.arguments.clone().into() };
        let written = render(&[question[0].clone(), Message::assistant("").with_tool_call(turn)], offer());
        let reads_back = |format: &CallFormat| {
            let starts = written.match_indices(format.opener().unwrap_or("{"));
            let mut texts = starts.map(|(at, _)| &written[at + format.opener().map_or(0, str::len)..]);
            texts.any(|text| matches!(format.parse(text, &tools), Reading::Calls(calls, _) if calls[0] == call))
        };

        let orders = ["probe_first", "probe_later"];
        let [first, later] = orders.map(Message::system);
        let turns = [first, Message::user("Well?"), Message::assistant("Well."), later, Message::user("Well?")];
        let instructed = render(&turns, ChatOptions::default());

        let source = data.chat_template.as_deref().unwrap_or_default();
        Self {
            calls: CallFormat::ALL.into_iter().find(reads_back),
            declares_tools: render(&question, offer()).contains(&name),
            takes_later_system: orders.iter().all(|order| instructed.contains(order)),
            marks: THOUGHT_MARKS
                .into_iter()
                .find(|marks| source.contains(marks.closer) || source.contains(marks.opener)),
            has_thinking_switch: template.has_thinking_switch(tokenizer),
            has_effort: with_effort("low") != with_effort("high"),
            template,
        }
    }

    /// How the reply to this prompt starts.
    pub fn thought_after(&self, prompt: &[u32], tokenizer: &Tokenizer) -> Thought {
        let Some(marks) = self.marks else { return Thought::Absent };
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        let tail: String = tail.iter().map(|&token| tokenizer.spelling(token)).collect();
        match tail.trim_end() {
            tail if tail.ends_with(marks.closer) => Thought::Absent,
            tail if tail.ends_with(&[marks.opener, marks.label].concat()) => Thought::Open(marks),
            _ => Thought::Possible(marks),
        }
    }
}
