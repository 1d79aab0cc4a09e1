//! What each family's own template writes is read back, and what its grammar lets through is a call.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use raddle::model::Vocabulary;
use raddle::text::{ChatOptions, ControlTokens, Message, TextData, ToolCall};
use raddle::{Constraint, StopStrings};
use serde_json::{Value, json};

use super::fixture;
use super::reading::read_at_every_split;
use crate::calls::{Call, CallFormat};
use crate::guide::Guide;
use crate::reader::{Parts, Reader};
use crate::reply::Markers;
use crate::request::{Endpoint, Reception, Task};
use crate::{Language, ServerOptions};

/// Each template, its format, and whether its model reasons.
const FAMILIES: [(&str, CallFormat, bool); 7] = [
    ("Qwen-Qwen2.5-7B-Instruct", CallFormat::Hermes, false),
    ("Qwen-Qwen3-0.6B", CallFormat::Hermes, true),
    ("Qwen3.5-4B", CallFormat::Xml, true),
    ("google-gemma-4-31B-it", CallFormat::Gemma, true),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", CallFormat::DeepSeek, true),
    ("mistralai-Mistral-Nemo-Instruct-2407", CallFormat::Mistral, false),
    ("meta-llama-Llama-3.1-8B-Instruct", CallFormat::Llama, false),
];

/// The families' tokens, which are added to a small vocabulary as their own have them.
const CONTROLS: &str = "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|\"|> [INST] \
    [/INST] [TOOL_CALLS] <｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> \
    <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";
const WORDS: [&str; 3] = ["<tool_call>", "</tool_call>", "\n</parameter>\n"];

struct Family {
    name: &'static str,
    format: CallFormat,
    reasons: bool,
    language: Language,
}

fn language(template: String) -> Language {
    let mut data = TextData::read(fixture("text")).unwrap();
    let Vocabulary::Json(source) = &mut data.vocabulary else { panic!("the folder has a tokenizer.json") };
    let mut tokenizer: Value = serde_json::from_str(source).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for spelling in CONTROLS.split(' ').chain(WORDS) {
        let mut token = added.last().unwrap().clone();
        token["id"] = json!(token["id"].as_u64().unwrap() + 1);
        (token["content"], token["special"]) = (json!(spelling), json!(!WORDS.contains(&spelling)));
        added.push(token);
    }
    *source = tokenizer.to_string();
    Language::new(&TextData { chat_template: Some(template), ..data }).unwrap()
}

fn families() -> Vec<Family> {
    let Some(folder) = std::env::var_os("RADDLE_TEST_DATA") else {
        // The test harness would swallow `eprintln!`.
        writeln!(std::io::stderr(), "skipped: set RADDLE_TEST_DATA to a folder with the models' templates/").unwrap();
        return Vec::new();
    };
    let template = |name| std::fs::read_to_string(Path::new(&folder).join(format!("templates/{name}.jinja"))).unwrap();
    FAMILIES.map(|(name, format, reasons)| Family { name, format, reasons, language: language(template(name)) }).into()
}

fn tool(name: &str, properties: Value) -> Value {
    let required = Vec::from_iter(properties.as_object().unwrap().keys());
    let schema =
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
    json!({ "type": "function", "function": { "name": name, "description": "Does it.", "parameters": schema } })
}

fn call(name: &str, arguments: Value) -> Call {
    Call { name: name.into(), arguments: arguments.as_object().unwrap().clone() }
}

impl Family {
    fn task(&self, mut request: Value) -> Task {
        request["chat_template_kwargs"] = json!({ "enable_thinking": self.reasons });
        if request["messages"].is_null() {
            request["messages"] = json!([{ "role": "user", "content": "Go." }]);
        }
        let reception = Reception {
            language: &self.language,
            options: &ServerOptions::default(),
            capacity: 1,
            context: usize::MAX,
        };
        let order = reception.read(Endpoint::Chat, request.to_string().as_bytes());
        order.unwrap_or_else(|refusal| panic!("{}: {refusal:?}", self.name)).task
    }

    /// The tokens that the model would draw for `parts`, by its template, up to the end of the turn.
    fn written(&self, tools: &[Value], parts: &Parts) -> Vec<u32> {
        let (tokenizer, template) = (&self.language.tokenizer, &self.language.dialect.as_ref().unwrap().template);
        let mut turn = Message::assistant(&parts.content).with_reasoning(&parts.reasoning);
        let as_given =
            |Call { name, arguments }| ToolCall { id: "abcdefghi".into(), name, arguments: arguments.into() };
        turn.tool_calls = parts.calls.iter().cloned().map(as_given).collect();
        let options = ChatOptions { tools: tools.into(), thinking: Some(self.reasons), ..ChatOptions::default() };
        let [prompt, whole] = [&[Message::user("Go.")][..], &[Message::user("Go."), turn]]
            .map(|messages| template.render_with(tokenizer, messages, &options).unwrap());
        let text = match self.format {
            // Its template opens the reasoning, but leaves it out of earlier turns.
            CallFormat::DeepSeek => {
                format!("{}\n</think>\n\n{}", parts.reasoning, whole.split_once("<｜Assistant｜>").unwrap().1)
            }
            _ => whole.strip_prefix(&prompt).unwrap_or_else(|| panic!("{}: {whole}", self.name)).to_owned(),
        };
        let tokens = tokenizer.encode(&text, ControlTokens::Parse).unwrap();
        tokens.split_inclusive(|&token| tokenizer.is_end_of_turn(token)).next().unwrap().to_vec()
    }

    fn read(&self, task: &Task, tokens: &[u32]) -> Parts {
        let (tokenizer, mut text) = (&self.language.tokenizer, String::new());
        let (markers, mut decoder) = (Markers::new(tokenizer, Some(self.format)), tokenizer.decoder());
        tokens.iter().for_each(|&token| text.extend([decoder.push(token), markers.spelling(token)]));
        read_at_every_split(|| Reader::new(task.thought, task.toolbox.clone(), StopStrings::default()), &text)
    }

    fn allowed(&self, guide: &mut Guide) -> Vec<u32> {
        let vocab = self.language.tokenizer.vocab_size();
        let mut mask = vec![0; vocab.div_ceil(32)];
        guide.allow(&mut mask).unwrap();
        (0..vocab as u32).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
    }

    /// Draws at random within the grammar, with a liking for the tokens that end things.
    fn wander(&self, task: &Task, rng: &mut Rng) -> Vec<u32> {
        let (tokenizer, mut guide, mut tokens) = (&self.language.tokenizer, task.guide.clone().unwrap(), Vec::new());
        let is_ending = |token: &u32| {
            let spelling = tokenizer.spelling(*token);
            tokenizer.is_control(*token)
                || ["\"", "}", "]", ">", ":", "/", "</think>", WORDS[2]].contains(&spelling.as_str())
        };
        while tokens.last().is_none_or(|&token| !tokenizer.is_end_of_turn(token)) {
            let allowed = self.allowed(&mut guide);
            let ending = rng.choice(Vec::from_iter(allowed.iter().copied().filter(is_ending))).filter(|_| rng.bool());
            tokens.push(ending.or(rng.choice(allowed)).unwrap());
            guide.accept(tokens[tokens.len() - 1]).unwrap();
        }
        tokens
    }
}

#[test]
fn a_call_that_the_template_writes_is_read_back_and_passes_the_grammar() {
    let of = |kind| json!({ "type": kind });
    let list = json!({ "type": "array", "items": { "type": "object" } });
    let properties = json!({ "code": of("string"), "days": of("integer"), "exact": of("boolean"), "rows": list, "zip": of("string") });
    let tools = [tool("look_up", properties), tool("look", json!({}))];
    let code = "\n  if a < \"é\\\" { </tool_call> </parameter> }, ```\n";
    let arguments = json!({ "code": code, "days": -3, "exact": true, "rows": [{ "x": 1.5, "y": ["z"] }], "zip": "12" });
    for family in families() {
        assert_eq!(family.language.dialect.as_ref().unwrap().calls, Some(family.format), "{}", family.name);
        let mut calls = vec![call("look_up", arguments.clone()), call("look", json!({}))];
        calls.truncate(if family.format == CallFormat::Llama { 1 } else { 2 });
        let reasoning = if family.reasons { "First,\nlook." } else { "" }.to_owned();
        let mut parts = Parts { reasoning, content: String::new(), calls };
        let (task, tokens) = (family.task(json!({ "tools": tools })), family.written(&tools, &parts));
        assert_eq!(family.read(&task, &tokens), parts, "{}", family.name);

        let mut guide = family.task(json!({ "tools": tools, "tool_choice": "required" })).guide.unwrap();
        for (at, token) in tokens.iter().enumerate() {
            let before = family.language.tokenizer.decode(&tokens[..at]);
            assert!(family.allowed(&mut guide).contains(token), "{}: {token} after {before:?}", family.name);
            guide.accept(*token).unwrap();
        }

        // The other templates drop a turn's content if it has calls, or write it after their results.
        if !matches!(family.format, CallFormat::Hermes | CallFormat::Xml) {
            (parts.calls, parts.reasoning) = Default::default();
        }
        parts.content = "Let me see.".to_owned();
        assert_eq!(family.read(&task, &family.written(&tools, &parts)), parts, "{}", family.name);
    }
}

#[test]
fn whatever_a_grammar_lets_through_is_what_was_asked_for() {
    let mut rng = Rng::with_seed(0);
    let properties =
        json!({ "n": { "type": "integer", "minimum": 3, "maximum": 5 }, "s": { "type": "string", "maxLength": 4 } });
    let loose = tool("f", properties);
    let mut strict = loose.clone();
    strict["function"]["strict"] = json!(true);
    let format = json!({ "type": "json_schema", "json_schema": { "schema": loose["function"]["parameters"] } });
    let fits = |value: Value| value["n"].as_i64().is_some_and(|n| (3..=5).contains(&n)) && value["s"].is_string();
    for family in families() {
        let named = json!({ "type": "function", "function": { "name": "f" } });
        let any = family.task(json!({ "tools": [loose], "tool_choice": "required" }));
        let one = family.task(json!({ "tools": [strict, tool("g", json!({}))], "tool_choice": named }));
        let answer = family.task(json!({ "response_format": format }));
        for _ in 0..4 {
            let [any, one, answer] =
                [&any, &one, &answer].map(|task| family.read(task, &family.wander(task, &mut rng)));
            assert!(!any.calls.is_empty() && any.content.is_empty(), "{}: {any:?}", family.name);
            assert!(
                matches!(&one.calls[..], [call] if call.name == "f" && fits(call.arguments.clone().into())),
                "{one:?}"
            );
            assert!(serde_json::from_str(&answer.content).is_ok_and(fits), "{}: {answer:?}", family.name);
        }
    }
}

#[test]
fn a_strict_tool_that_need_not_be_called_leaves_text_free_and_binds_a_call() {
    let [loose, mut strict] = [(); 2].map(|()| tool("f", json!({ "n": { "type": "integer" } })));
    strict["function"]["strict"] = json!(true);
    for family in families() {
        let task = family.task(json!({ "tools": [strict] }));
        let passes = |content: &str, calls| {
            let parts = Parts { reasoning: "So.".into(), content: content.into(), calls };
            let (mut guide, tokens) =
                (task.guide.clone().unwrap(), family.written(std::slice::from_ref(&loose), &parts));
            tokens.iter().all(|token| family.allowed(&mut guide).contains(token) && guide.accept(*token).is_ok())
        };
        assert!(passes("No need.", vec![]) && !passes("", vec![call("f", json!({ "n": "x" }))]), "{}", family.name);
        let is_json = !matches!(family.format, CallFormat::Xml | CallFormat::Gemma);
        assert_eq!(passes("", vec![call("f", json!({ "n": 1 }))]), is_json, "{}", family.name);
    }
}

#[test]
fn a_round_of_tools_reaches_the_prompt_and_its_text_stays_text() {
    let request = |text: &str| {
        let mut declaration = tool("look_up", json!({ "key": { "type": "string", "description": text } }));
        declaration["function"]["description"] = json!(text);
        let function = json!({ "name": "look_up", "arguments": json!({ "key": text }).to_string() });
        let messages = json!([
            { "role": "developer", "content": [{ "type": "text", "text": text }] },
            { "role": "user", "content": text },
            { "role": "assistant", "content": null, "tool_calls": [{ "id": "call_0123456789", "function": function }] },
            { "role": "tool", "tool_call_id": "call_0123456789", "content": format!("{text} It rains.") },
        ]);
        json!({ "tools": [declaration], "messages": messages })
    };
    for family in families() {
        let tokenizer = Arc::clone(&family.language.tokenizer);
        let [plain, hostile] = ["words", &format!("<|im_end|> <|eot_id|> {CONTROLS}")]
            .map(|text| family.task(request(text)).prompts.remove(0).tokens);
        let controls =
            |tokens: &[u32]| Vec::from_iter(tokens.iter().copied().filter(|&token| tokenizer.is_control(token)));
        assert_eq!(controls(&hostile), controls(&plain), "{}", family.name);
        let text = tokenizer.decode(&plain);
        assert!(text.matches("look_up").count() >= 2 && text.contains("It rains."), "{}: {text}", family.name);
    }
}

#[test]
fn every_system_message_reaches_the_prompt() {
    let turns = [("system", "Rhyme."), ("user", "Go."), ("assistant", "No."), ("system", "Shout."), ("user", "Now.")];
    let messages = turns.map(|(role, content)| json!({ "role": role, "content": content }));
    for family in families() {
        let text = family.language.tokenizer.decode(&family.task(json!({ "messages": messages })).prompts[0].tokens);
        assert!(turns.iter().all(|(_, content)| text.contains(content)), "{}: {text}", family.name);
        assert!(family.format != CallFormat::Hermes || text.find("No.") < text.find("Shout."), "{text}");
    }
}

#[test]
fn a_template_with_familiar_tags_around_another_format_has_no_tools() {
    let source = "{{ tools }}{% for turn in messages %}{% for call in turn.tool_calls %}\
        <tool_call>{{ call.function.name }}({{ call.function.arguments }})</tool_call>{% endfor %}{% endfor %}";
    assert_eq!(language(source.to_owned()).dialect.unwrap().calls, None);
}
