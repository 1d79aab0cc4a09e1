//! Reads calls from the text that a model has written.

use serde_json::{Map, Value};

use super::cursor::Cursor;
use super::{Call, CallFormat, DEEPSEEK_BEGIN, DEEPSEEK_END, DEEPSEEK_SEPARATOR, GEMMA_QUOTE, Tool};
use crate::schema::items;

/// How deep Gemma's values and a schema's references are followed.
const MAX_DEPTH: usize = 64;

/// What a text after an opener starts with.
pub(crate) enum Reading<'a> {
    /// Calls of offered tools, and the text after them.
    Calls(Vec<Call>, &'a str),
    /// No call, whatever may follow. The rest is beyond any value that was read, so another call may start in it.
    Text { rest: &'a str },
    /// It ends within a value, so what looks like markup there is not.
    Unfinished,
}

impl CallFormat {
    /// Reads the text after an opener. A call of a function that is not among `tools` is none.
    pub fn parse<'a>(self, text: &'a str, tools: &[Tool]) -> Reading<'a> {
        let text = &mut Cursor::new(text);
        let calls = self.calls(text, tools).unwrap_or_default();
        // Small models end their turn without the closer.
        let is_closed = self.closer().is_none_or(|closer| text.skips(closer) || text.rest.trim().is_empty());
        let are_offered = calls.iter().all(|call| tools.iter().any(|tool| tool.name == call.name));
        if is_closed && are_offered && !calls.is_empty() {
            Reading::Calls(calls, text.rest)
        } else if text.has_run_out {
            Reading::Unfinished
        } else {
            Reading::Text { rest: text.rest }
        }
    }

    fn calls(self, text: &mut Cursor<'_>, tools: &[Tool]) -> Option<Vec<Call>> {
        Some(match self {
            Self::Hermes => vec![json_call(text, "arguments")?],
            Self::Xml => vec![xml_call(text, tools)?],
            Self::Gemma => vec![gemma_call(text)?],
            Self::DeepSeek => repeated(text, deepseek_call),
            Self::Mistral => text.expect("[").and_then(|()| text.list("]", |text| json_call(text, "arguments")))?,
            Self::Llama => repeated(text, llama_call),
        })
    }
}

fn repeated(text: &mut Cursor<'_>, call: fn(&mut Cursor<'_>) -> Option<Call>) -> Vec<Call> {
    let (mut calls, mut after) = (Vec::new(), text.rest);
    while let Some(call) = call(text) {
        calls.push(call);
        after = text.rest;
    }
    text.rest = after;
    calls
}

fn json_call(text: &mut Cursor<'_>, arguments_key: &str) -> Option<Call> {
    let mut object: Map<String, Value> = text.json()?;
    let arguments = match object.remove(arguments_key) {
        Some(Value::Object(arguments)) => arguments,
        // Models that have seen OpenAI's own form write the arguments as a string.
        Some(Value::String(source)) => serde_json::from_str(&source).ok()?,
        None if object.len() == 1 => Map::new(),
        _ => return None,
    };
    Some(Call { name: object.get("name")?.as_str()?.to_owned(), arguments })
}

fn llama_call(text: &mut Cursor<'_>) -> Option<Call> {
    text.skips(";");
    json_call(text, "parameters")
}

fn deepseek_call(text: &mut Cursor<'_>) -> Option<Call> {
    [DEEPSEEK_BEGIN, "function", DEEPSEEK_SEPARATOR].into_iter().try_for_each(|part| text.expect(part))?;
    let call = Call { name: text.until("```json")?.trim().to_owned(), arguments: text.json()? };
    text.expect("```")?;
    text.expect(DEEPSEEK_END).map(|()| call)
}

fn xml_call(text: &mut Cursor<'_>, tools: &[Tool]) -> Option<Call> {
    text.expect("<function=")?;
    let name = text.until(">")?;
    let root = tools.iter().find(|tool| tool.name == name).and_then(|tool| tool.parameters.clone());
    let root = root.map_or(Value::Null, Value::from);
    // A strict tool's arguments are drawn as JSON.
    let mut arguments: Map<String, Value> = text.json().unwrap_or_default();
    while text.skips("<parameter=") {
        let key = text.until(">")?;
        arguments.insert(key.to_owned(), typed(xml_value(text)?, &root["properties"][key], &root));
    }
    text.expect("</function>").map(|()| Call { name: name.to_owned(), arguments })
}

/// Nothing in a value is escaped, so it ends at the first closing tag that the call can go on from.
fn xml_value<'a>(text: &mut Cursor<'a>) -> Option<&'a str> {
    let goes_on = |after: &str| ["<parameter=", "</function>"].iter().any(|tag| after.trim_start().starts_with(tag));
    let value = text.until_followed("</parameter>", goes_on)?;
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some(value.strip_suffix('\n').unwrap_or(value))
}

/// Only the schema tells the text `12` from the number.
fn typed(source: &str, schema: &Value, root: &Value) -> Value {
    let value = match source.trim() {
        // Templates write these as Python does.
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok().filter(|value: &Value| !value.is_string()),
    };
    let types = types_of(schema, root);
    let is_admitted = |value: &Value| {
        let names: &[_] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::Array(_) => &["array"],
            _ => &["object"],
        };
        !types.contains(&"string") || names.iter().any(|name| types.contains(name))
    };
    value.filter(is_admitted).unwrap_or_else(|| source.into())
}

/// The types that a schema names, through its alternatives and references.
fn types_of<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let (mut types, mut pending) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_DEPTH {
        let Some(schema) = pending.pop() else { break };
        types.extend(items(&schema["type"]).filter_map(Value::as_str));
        types.extend(
            ["enum", "const"].iter().flat_map(|key| items(&schema[key])).any(Value::is_string).then_some("string"),
        );
        pending.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten());
        pending.extend(schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
    }
    types
}

fn gemma_call(text: &mut Cursor<'_>) -> Option<Call> {
    text.expect("call:")?;
    Some(Call { name: text.until("{")?.trim().to_owned(), arguments: gemma_object(text, 0)? })
}

/// From after the opening brace. Plain JSON passes too, as which a strict tool's arguments are drawn.
fn gemma_object(text: &mut Cursor<'_>, depth: usize) -> Option<Map<String, Value>> {
    let fields = text.list("}", |text| {
        let key = match gemma_string(text) {
            Some(key) => text.expect(":").map(|()| key)?,
            None => text.until(":")?.trim().to_owned(),
        };
        Some((key, gemma_value(text, depth + 1)?))
    });
    fields.map(Map::from_iter)
}

fn gemma_string(text: &mut Cursor<'_>) -> Option<String> {
    if text.skips(GEMMA_QUOTE) { text.until(GEMMA_QUOTE).map(str::to_owned) } else { text.json() }
}

fn gemma_value(text: &mut Cursor<'_>, depth: usize) -> Option<Value> {
    match () {
        () if depth > MAX_DEPTH => None,
        () if text.skips("{") => gemma_object(text, depth).map(Value::from),
        () if text.skips("[") => text.list("]", |text| gemma_value(text, depth + 1)).map(Value::from),
        () if text.skips("None") => Some(Value::Null),
        () => gemma_string(text).map(Value::from).or_else(|| text.json()),
    }
}
