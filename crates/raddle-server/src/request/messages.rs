//! The `messages` of a chat.

use std::collections::HashMap;

use raddle::text::{Message, Role, ToolCall};
use serde_json::{Map, Value};

use super::fields::Fields;
use super::tools::NO_TOOLS;
use crate::calls::CallFormat;
use crate::dialect::Dialect;
use crate::refusal::Answered;

/// Hints for a provider's cache.
const CACHE_HINTS: [&str; 2] = ["cache_control", "prompt_cache_breakpoint"];

pub(super) fn read(fields: &mut Fields, dialect: &Dialect) -> Answered<Vec<Message>> {
    let mut messages = Vec::new();
    for turn in fields.objects("messages")? {
        let message = message(turn, dialect)?;
        if is_system(&message) && (!dialect.takes_later_system || messages.iter().all(is_system)) {
            add_instructions(&mut messages, &message.content);
        } else {
            messages.push(message);
        }
    }
    if dialect.calls == Some(CallFormat::Mistral) {
        shorten_ids(&mut messages);
    }
    if messages.is_empty() { Err(fields.invalid("messages", "at least one is required")) } else { Ok(messages) }
}

fn is_system(message: &Message) -> bool {
    message.role == Role::System
}

/// Adds a paragraph to the system message that opens a conversation.
pub(super) fn add_instructions(messages: &mut Vec<Message>, text: &str) {
    match messages.first_mut().filter(|first| is_system(first)) {
        Some(first) => first.content.extend(["\n\n", text]),
        None => messages.insert(0, Message::system(text)),
    }
}

fn message(mut turn: Fields, dialect: &Dialect) -> Answered<Message> {
    let (role, name) = (turn.require::<String>("role")?, turn.take::<String>("name")?);
    let content = match content(&mut turn)? {
        None if role != "assistant" => return Err(turn.invalid("content", "it is required")),
        content => content.unwrap_or_default(),
    };
    // Templates have no place for a participant's name. A tool's is in its call.
    let content = match name {
        Some(name) if role != "tool" && !content.is_empty() => format!("{name}: {content}"),
        _ => content,
    };
    let message = match role.as_str() {
        "system" | "developer" => Message::system(content),
        "user" => Message::user(content),
        "assistant" => assistant(&mut turn, content, dialect)?,
        "tool" if dialect.calls.is_none() => return Err(turn.unsupported("role", NO_TOOLS)),
        "tool" => Message::tool(turn.require::<String>("tool_call_id")?, content),
        _ => {
            let reason = format!("expected system, developer, user, assistant or tool, found {role}");
            return Err(turn.unsupported("role", reason));
        }
    };
    turn.skip(&CACHE_HINTS);
    turn.finish().map(|()| message)
}

fn content(turn: &mut Fields) -> Answered<Option<String>> {
    if turn.is_text("content") {
        return turn.take("content");
    }
    let text = |mut part: Fields| {
        let text: String = match part.require::<String>("type")?.as_str() {
            key @ ("text" | "refusal") => part.require(key)?,
            other => return Err(part.unsupported("type", format!("only text is supported, found {other}"))),
        };
        part.skip(&CACHE_HINTS);
        part.finish().map(|()| text)
    };
    let parts = turn.objects("content")?;
    (!parts.is_empty()).then(|| parts.into_iter().map(text).collect()).transpose()
}

fn assistant(turn: &mut Fields, content: String, dialect: &Dialect) -> Answered<Message> {
    let mut message = Message::assistant(content + &turn.take::<String>("refusal")?.unwrap_or_default());
    message.reasoning = turn.either("reasoning_content", "reasoning").and_then(|name| turn.take(name))?;
    message.tool_calls = turn.objects("tool_calls")?.into_iter().map(call).collect::<Answered<_>>()?;
    if dialect.calls.is_none() && !message.tool_calls.is_empty() {
        return Err(turn.unsupported("tool_calls", NO_TOOLS));
    }
    // Clients send a reply back as their library holds it, with what they have derived from it.
    turn.skip(&["annotations", "parsed"]);
    Ok(message)
}

fn call(mut call: Fields) -> Answered<ToolCall> {
    call.only("type", "function")?;
    let (id, mut function) = (call.require("id")?, call.require_object("function")?);
    let arguments: Map<String, Value> = match function.take("arguments")? {
        Some(Value::String(source)) if !source.trim().is_empty() => serde_json::from_str(&source),
        Some(Value::String(_)) | None => Ok(Map::new()),
        Some(value) => serde_json::from_value(value),
    }
    .map_err(|error| function.invalid("arguments", format!("expected the text of a JSON object: {error}")))?;
    let name = function.require("name")?;
    call.skip(&["index"]);
    function.skip(&["parsed_arguments"]);
    call.finish().and(function.finish()).map(|()| ToolCall { id, name, arguments: arguments.into() })
}

/// Mistral's templates refuse ids that are not nine letters or digits, as those of other servers are not.
fn shorten_ids(messages: &mut [Message]) {
    let mut numbers = HashMap::new();
    for message in messages {
        let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
        for id in ids.filter(|id| id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            let next = numbers.len();
            *id = format!("id{:07}", numbers.entry(id.clone()).or_insert(next));
        }
    }
}
