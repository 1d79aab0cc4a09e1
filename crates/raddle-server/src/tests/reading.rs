//! Replies that a template would not write, but a model does.

use std::sync::Arc;

use raddle::StopStrings;
use serde_json::{Value, json};

use crate::calls::{Call, CallFormat, Tool, Toolbox};
use crate::dialect::{Thought, ThoughtMarks};
use crate::reader::{Parts, Reader};

const THINK: ThoughtMarks = ThoughtMarks { opener: "<think>", label: "", closer: "</think>" };
const CALL: &str = r#"<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>"#;

/// Reads a text whole, in two pieces at every place, and letter by letter. All must agree.
pub(super) fn read_at_every_split(reader: impl Fn() -> Reader, text: &str) -> Parts {
    let read = |pieces: &[&str]| {
        let (mut reader, mut parts) = (reader(), Parts::default());
        pieces.iter().for_each(|piece| reader.push(piece, &mut parts));
        reader.finish(&mut parts);
        parts
    };
    let whole = read(&[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(read(&[&text[..at], &text[at..]]), whole, "{text:?} cut at {at}");
    }
    assert_eq!(read(&Vec::from_iter(text.split(""))), whole, "{text:?} by letters");
    whole
}

fn toolbox(format: CallFormat) -> Toolbox {
    let properties =
        json!({ "a": { "type": "string" }, "b": { "anyOf": [{ "$ref": "#/$defs/t" }, { "type": "null" }] } });
    let parameters = json!({ "properties": properties, "$defs": { "t": { "enum": ["1"] } } }).as_object().cloned();
    Toolbox {
        format,
        tools: vec![Tool { name: "f".into(), description: None, parameters, is_strict: false }],
        is_parallel: true,
    }
}

fn stops() -> StopStrings {
    StopStrings::new(vec!["END".to_owned()]).unwrap()
}

fn read(thought: Thought, toolbox: Option<Toolbox>, text: &str) -> Parts {
    let toolbox = toolbox.map(Arc::new);
    read_at_every_split(|| Reader::new(thought, toolbox.clone(), stops()), text)
}

fn parts(reasoning: &str, content: &str, calls: &[Value]) -> Parts {
    let call = |arguments: &Value| Call { name: "f".into(), arguments: arguments.as_object().unwrap().clone() };
    Parts { reasoning: reasoning.into(), content: content.into(), calls: calls.iter().map(call).collect() }
}

#[test]
fn reasoning_comes_apart_from_content() {
    let cases = [
        (Thought::Possible(THINK), "\n<think>\nso \n so\n</think>\n\nYes. ", ("so \n so", "Yes. ")),
        (Thought::Open(THINK), "so</think>a <think>b</think>", ("so", "a <think>b</think>")),
        (Thought::Open(THINK), "cut off at </thi", ("cut off at </thi", "")),
        (Thought::Possible(THINK), " <thin", ("", " <thin")),
        (Thought::Possible(THINK), " Use <think>.\n", ("", " Use <think>.\n")),
        (Thought::Absent, "<think>a</think>b", ("", "<think>a</think>b")),
        (Thought::Open(THINK), "the END</think>not EN but END here", ("the END", "not EN but ")),
        (Thought::Absent, "nearly EN", ("", "nearly EN")),
    ];
    for (thought, text, (reasoning, content)) in cases {
        assert_eq!(read(thought, None, text), parts(reasoning, content, &[]));
    }
}

#[test]
fn what_is_no_call_stays_content() {
    let cases = [
        (CallFormat::Hermes, " Write <tool_call> and </tool_call>, or <tool_c \n"),
        (CallFormat::Hermes, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (CallFormat::Hermes, "Well:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"cut off"),
        (CallFormat::Xml, "<tool_call><function=f><parameter=a>cut off"),
        (CallFormat::Gemma, &format!("<|tool_call>call:f{{a:{}{}}}<tool_call|>", "[".repeat(70), "]".repeat(70))),
        (CallFormat::Mistral, "[TOOL_CALLS][]"),
        (CallFormat::Llama, r#" {"name": "f", "age": 3} "#),
        (CallFormat::Llama, r#"Say {"name": "f", "parameters": {}}"#),
        (CallFormat::Llama, " \n"),
    ];
    for (format, text) in cases {
        assert_eq!(read(Thought::Absent, Some(toolbox(format)), text), parts("", text, &[]));
    }
}

#[test]
fn what_is_no_call_hides_neither_a_later_call_nor_a_stop_string() {
    let xml = "<tool_call><function=f><parameter=a>END</parameter></function></tool_call>";
    let gemma = "<|tool_call>call:f{a:<|\"|>END<|\"|>}<tool_call|>";
    let example = "<tool_call><function=f></function></tool_call>".repeat(2);
    let cases = [
        (CallFormat::Hermes, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#, CALL),
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, CALL),
        (CallFormat::Hermes, "I will use <tool_call> for it.", CALL),
        (CallFormat::Gemma, "<|tool_call>call:g{a:1}<tool_call|>", gemma),
        (
            CallFormat::Xml,
            &format!("<tool_call><function=g><parameter=a>{example}</parameter></function></tool_call>"),
            xml,
        ),
    ];
    for (format, text, call) in cases {
        let read = read(Thought::Absent, Some(toolbox(format)), &format!("{text}\n{call}"));
        assert_eq!(read, parts("", text, &[json!({ "a": "END" })]));
    }
    let mut reader = Reader::new(Thought::Absent, Some(toolbox(CallFormat::Hermes).into()), stops());
    reader.push("Write <tool_call></tool_call> at the END", &mut Parts::default());
    assert!(reader.is_done());
}

#[test]
fn loosely_written_calls_are_read() {
    let xml = |key, value| format!("<parameter={key}>\n{value}\n</parameter>");
    let cases = [
        (CallFormat::Hermes, r#"<tool_call>{"name": "f"}"#.to_owned(), vec![json!({})]),
        (
            CallFormat::Hermes,
            r#"<tool_call>{"arguments": "{\"a\": 1}", "name": "f"}</tool_call>"#.into(),
            vec![json!({ "a": 1 })],
        ),
        (CallFormat::Llama, r#"{"name": "f", "parameters": {}}; {"name": "f"}"#.into(), vec![json!({}), json!({})]),
        (CallFormat::Gemma, r#"<|tool_call>call:f{ "a": "x", b : [ ] }"#.into(), vec![json!({ "a": "x", "b": [] })]),
        (
            CallFormat::Xml,
            format!("<tool_call><function=f>{}{}{}</function>", xml("a", "null"), xml("b", "1"), xml("c", "1")),
            vec![json!({ "a": "null", "b": "1", "c": 1 })],
        ),
        (
            CallFormat::Xml,
            format!("<tool_call><function=f>{}</function>", xml("b", "null")),
            vec![json!({ "b": null })],
        ),
    ];
    for (format, text, calls) in cases {
        assert_eq!(read(Thought::Absent, Some(toolbox(format)), &text), parts("", "", &calls));
    }
}

#[test]
fn stop_strings_spare_calls_and_a_single_call_ends_the_reply() {
    let (hermes, call) = (|| toolbox(CallFormat::Hermes), json!({ "a": "END" }));
    let twice = format!("Now EN\n{CALL}\n{CALL}\n");
    assert_eq!(read(Thought::Absent, Some(hermes()), &twice), parts("", "Now EN", &[call.clone(), call.clone()]));
    let single = Toolbox { is_parallel: false, ..hermes() };
    assert_eq!(read(Thought::Absent, Some(single), &twice), parts("", "Now EN", &[call]));
    assert_eq!(read(Thought::Absent, Some(hermes()), &format!("The END {CALL}")), parts("", "The ", &[]));
    assert_eq!(read(Thought::Open(THINK), Some(hermes()), &format!("{CALL}</think>No")), parts(CALL, "No", &[]));
}
