//! Each parameter is honoured, or refused by its name.

use raddle::text::Tokenizer;
use serde_json::{Value, json};

use super::client::{CHAT, MODEL, Reply, Running, TEXT};
use super::fixture;
use crate::{Naming, ServerOptions};

/// A short greedy request with these fields too.
fn request(path: &str, more: &Value) -> Value {
    let mut body = json!({ "max_tokens": 24, "temperature": 0 });
    match path {
        CHAT => body["messages"] = json!([{ "role": "user", "content": "Hello" }]),
        _ => body["prompt"] = json!("Hello"),
    }
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn schema(schema: Value) -> Value {
    json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "a", "schema": schema } } })
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Running::new(ServerOptions::default());
    let turn = |turn: Value| json!({ "messages": [turn] });
    let tool = json!({ "type": "function", "function": { "name": "f" } });
    let alone = json!({
        "n": 0, "temperature": 3, "top_p": "high", "max_tokens": -1, "seed": 1.5, "stop": [""], "presence_penalty": 9,
        "logit_bias": { "99999": 1 }, "top_logprobs": 2, "reasoning_effort": "high", "store": true, "verbosity": "low",
        "modalities": ["audio"], "audio": {}, "web_search_options": {}, "moderation": {}, "functions": [],
        "function_call": "auto", "tools": [tool], "tool_choice": "required", "messages": [], "echo": true,
        "max_completion_tokens": 7, "temprature": 1, "grammar": "", "repeat_penalty": 0,
    });
    let alone = alone.as_object().unwrap().iter().map(|(name, value)| (CHAT, json!({ name: value }), name.as_str()));
    let custom = json!({ "mode": "auto", "tools": [{ "type": "custom", "function": { "name": "f" } }] });
    let custom = json!({ "tools": [tool], "tool_choice": { "type": "allowed_tools", "allowed_tools": custom } });
    let others = [
        (CHAT, custom, "tool_choice.allowed_tools.tools[0].type"),
        (CHAT, turn(json!({ "role": "user", "content": [{ "type": "image_url" }] })), "messages[0].content[0].type"),
        (CHAT, turn(json!({ "role": "user" })), "messages[0].content"),
        (CHAT, turn(json!({ "role": "tool", "content": "", "tool_call_id": "a" })), "messages[0].role"),
        (CHAT, turn(json!({ "role": "assistant", "function_call": {} })), "messages[0].function_call"),
        (CHAT, json!({ "tools": [{ "type": "custom" }] }), "tools[0].type"),
        (CHAT, json!({ "tools": [tool, tool] }), "tools[1].function.name"),
        (CHAT, json!({ "tool_choice": tool }), "tool_choice.function.name"),
        (CHAT, json!({ "chat_template_kwargs": { "enable_thinking": true } }), "chat_template_kwargs.enable_thinking"),
        (CHAT, json!({ "chat_template_kwargs": { "bos_token": "" } }), "chat_template_kwargs.bos_token"),
        (CHAT, json!({ "response_format": { "type": "json_object" }, "ignore_eos": true }), "ignore_eos"),
        (CHAT, json!({ "response_format": { "type": "regex" } }), "response_format.type"),
        (TEXT, json!({ "suffix": "a" }), "suffix"),
        (TEXT, json!({ "best_of": 2 }), "best_of"),
        (TEXT, json!({ "echo": true, "logprobs": 0 }), "echo"),
        (TEXT, json!({ "prompt": [] }), "prompt"),
        (TEXT, json!({ "prompt": ["a", "b"], "n": 60 }), "prompt"),
    ];
    for (path, more, name) in alone.chain(others) {
        let error = server.post(path, &request(path, &more)).error(400);
        assert!(error["param"] == name && error["message"].as_str().unwrap().starts_with(name), "{more}: {error}");
    }
    let code = |body: Value| server.post(TEXT, &body).error(400)["code"].take();
    let too_long = server.post(TEXT, &json!({ "prompt": vec![5; 513] })).error(400);
    assert_eq!(too_long["code"], "context_length_exceeded");
    assert!(too_long["message"].to_string().contains("This model's maximum context length is 512 tokens"));
    let endless = "word ".repeat(100_000);
    for (path, more) in
        [(TEXT, json!({ "prompt": endless })), (CHAT, turn(json!({ "role": "user", "content": endless })))]
    {
        let error = server.post(path, &request(path, &more)).error(400);
        assert!(error["code"] == "context_length_exceeded" && error["message"].to_string().contains("has more"));
    }
    assert_eq!(code(json!({ "prompt": [9999] })), "invalid_value");
    for body in ["", "{", "[]", &"[".repeat(100_000)] {
        assert_eq!(Reply::read(server.send(&format!("POST {CHAT}"), &[], body)).error(400)["code"], "invalid_json");
    }
    server.get("/v1/models/%FF", &[]).error(400);
    server.get(CHAT, &[]).error(405);
    server.get("/v1/embeddings", &[]).error(404);
}

#[test]
fn a_schema_is_enforced_in_full_or_refused() {
    let server = Running::new(ServerOptions::default());
    let chain = |links: usize| {
        let link = |at| (format!("{at}"), json!({ "$ref": format!("#/d/{}", (at + 1) % links) }));
        json!({ "$ref": "#/d/0", "d": Value::from_iter((0..links).map(link)) })
    };
    // Each level holds the one before it twice, written out since it has a keyword beside it.
    let level = |at: usize| json!({ "type": "object", "$ref": format!("#/d/{at}") });
    let levels = (0..40).map(|at| json!({ "properties": { "a": level(at + 1), "b": level(at + 1) } }));
    let doubling = json!({ "$ref": "#/d/0", "d": Value::from_iter(levels.chain([json!({})])) });
    let either = json!([{ "required": ["a"] }, { "required": ["b"] }]);
    let branching = (0..40).fold(json!({}), |inner, _| json!({ "properties": { "a": inner }, "anyOf": either }));
    let names = |count| Value::from_iter((0..count).map(|at: usize| (format!("^{at}$"), json!({}))));
    let refused = [
        (doubling, "multiply out"),
        (branching, "multiply out"),
        (json!({ "patternProperties": names(100) }), "patternProperties"),
        (json!({ "properties": names(2000), "minProperties": 1, "additionalProperties": false }), "minProperties"),
        (json!({ "pattern": r"\p{L}".repeat(10_000) }), "its patterns"),
        (json!({ "type": ["object", "object"] }), "twice"),
        (json!({ "multipleOf": 1e-9 }), "multipleOf is limited"),
        (json!({ "properties": { "const": { "multipleOf": 999_999_937 } } }), "multipleOf is limited"),
        (json!({ "allOf": [{ "multipleOf": 65_521 }, { "multipleOf": 65_519 }, { "multipleOf": 7 }] }), "common"),
        (json!({ "multipleOf": 1e-8, "$ref": "#/d", "d": { "multipleOf": 60_000 } }), "common"),
        (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        (json!({ "not": { "type": "null" }, "x-guidance": { "lenient": true } }), "not"),
        (json!({ "$schema": "http://json-schema.org/draft-04/schema#", "if": true, "then": false }), "then"),
        (json!({ "type": "string", "format": "colour" }), "colour"),
        (json!({ "$ref": "other.json" }), "other.json"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "minimum"),
        (json!({ "type": "string", "pattern": "(?=a)" }), "cannot be enforced"),
        (json!({ "anyOf": [{ "type": "integer", "minimum": -1e19, "maximum": -1e19 }] }), "minimum is limited"),
        (json!({ "type": "integer", "multipleOf": 999_999_937 }), "multipleOf is limited"),
        (json!({ "type": "integer", "minimum": (1u64 << 53) + 1 }), "minimum is limited"),
        (json!({ "enum": [1, (1u64 << 53) + 1] }), "enum is limited"),
        (json!({ "const": { "ids": [u64::MAX] } }), "const is limited"),
        (chain(1), "cannot be enforced"),
        (chain(2400), "cannot be enforced"),
    ];
    for (refused, reason) in refused {
        let error = server.post(CHAT, &request(CHAT, &schema(refused))).error(400);
        assert!(error["param"] == "response_format" && error["message"].to_string().contains(reason), "{error}");
    }
    let mut pair = schema(
        json!({ "type": "array", "prefixItems": [{ "const": "é" }, { "enum": [7] }], "minItems": 2, "items": false }),
    );
    (pair["n"], pair["max_tokens"], pair["temperature"]) = (json!(3), json!(300), json!(2));
    for choice in server.post(CHAT, &request(CHAT, &pair)).json()["choices"].as_array().unwrap() {
        let content: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert_eq!((content, &choice["finish_reason"]), (json!(["é", 7]), &json!("stop")));
    }
    let price = json!({ "properties": { "cents": { "multipleOf": 0.01 }, "lots": { "multipleOf": 1000 } } });
    let tree = json!({ "type": "object", "properties": { "kids": { "type": "array", "items": { "$ref": "#" } } } });
    let heir = json!({ "allOf": [{ "properties": names(300) }, { "properties": names(400) }, { "anyOf": either }] });
    let choice = |name: &str| json!({ "properties": { name: { "enum": Value::from_iter(100..600) } } });
    let two_choices = json!({ "allOf": [choice("country"), choice("nationality")] });
    for taken in [price, tree, heir, two_choices, json!({ "type": "integer", "enum": Value::from_iter(0..1000) })] {
        server.post(CHAT, &request(CHAT, &schema(taken))).json();
    }
    let huge =
        json!({ "type": "array", "minItems": 1u64 << 40, "items": { "type": "string", "minLength": 1u64 << 31 } });
    assert!(server.post(CHAT, &request(CHAT, &schema(huge))).status < 500);
}

#[test]
fn what_changes_nothing_is_taken() {
    let server = Running::new(ServerOptions::default());
    let answer = |more: Value| server.post(CHAT, &request(CHAT, &more)).json()["choices"].take();
    let parts = json!([{ "type": "text", "text": "Hel", "cache_control": {} }, { "type": "text", "text": "lo" }]);
    let neutral = json!({
        "model": "any", "messages": [{ "role": "user", "content": parts, "name": null }], "n": 1, "stop": null, "tools": [],
        "tool_choice": "none", "parallel_tool_calls": true, "logit_bias": {}, "logprobs": false, "user": "a", "store": false,
        "reasoning_effort": "none", "response_format": { "type": "text" }, "max_completion_tokens": 24, "audio": null,
    });
    assert_eq!(answer(neutral), answer(json!({})));
    let marked = format!("\u{feff}{}", request(CHAT, &json!({})));
    assert_eq!(Reply::read(server.send(&format!("POST {CHAT}"), &[], &marked)).json()["choices"], answer(json!({})));
    let instructed = |turns: &[(&str, &str)]| {
        answer(
            json!({ "messages": Value::from_iter(turns.iter().map(|(role, text)| json!({ "role": role, "content": text }))) }),
        )
    };
    assert_eq!(instructed(&[("developer", "A"), ("system", "B")]), instructed(&[("system", "A\n\nB")]));

    let named = Running::new(ServerOptions { naming: Naming::Only("a/b".into()), ..ServerOptions::default() });
    assert_eq!(named.post(CHAT, &request(CHAT, &json!({ "model": "c" }))).error(404)["code"], "model_not_found");
    assert_eq!(named.get("/v1/models/a/b", &[]).json(), named.get("/v1/models", &[]).json()["data"][0]);
}

#[test]
fn each_parameter_has_its_effect() {
    let server = Running::new(ServerOptions::default());
    let complete = |more: Value| server.post(TEXT, &request(TEXT, &more)).json();
    let text = |more: Value| complete(more)["choices"][0]["text"].as_str().unwrap().to_owned();
    let plain = text(json!({}));
    for name in ["temperature", "presence_penalty", "frequency_penalty", "repetition_penalty"] {
        let long = |value| text(json!({ "max_tokens": 200, "ignore_eos": true, "seed": 1, name: value }));
        assert_ne!(long(json!(2)), long(if name == "temperature" { json!(0) } else { json!(null) }), "{name}");
    }
    for (name, value) in [("top_k", 1), ("top_p", 0), ("min_p", 1)] {
        assert_eq!(text(json!({ "temperature": 2, name: value })), plain, "{name}");
    }
    assert_eq!(text(json!({ "echo": true })), format!("Hello{plain}"));
    assert_eq!(text(json!({ "echo": true, "max_tokens": 0 })), "Hello");

    let token = Tokenizer::open(fixture(MODEL)).unwrap().id_of("z").unwrap();
    let biased = complete(json!({ "logit_bias": { token.to_string(): 100 }, "max_tokens": 3, "logprobs": 1 }));
    let (logprobs, usage) = (&biased["choices"][0]["logprobs"], &biased["usage"]);
    assert_eq!((&logprobs["tokens"], &logprobs["text_offset"]), (&json!(["z", "z", "z"]), &json!([0, 1, 2])));
    assert_eq!(logprobs["top_logprobs"][2]["z"], logprobs["token_logprobs"][2]);
    assert_eq!((&usage["completion_tokens"], &biased["choices"][0]["finish_reason"]), (&json!(3), &json!("length")));
    let stopped = complete(json!({ "logit_bias": { token.to_string(): 100 }, "stop": "zz" }));
    assert_eq!(stopped["choices"][0], json!({ "index": 0, "text": "", "logprobs": null, "finish_reason": "stop" }));
    assert_eq!(stopped["usage"]["completion_tokens"], 2);

    let many = complete(json!({ "prompt": ["Hello", [5, 6]], "n": 2, "temperature": 1, "seed": -1 }));
    let texts = [0, 1, 2, 3].map(|index| many["choices"][index]["text"].as_str().unwrap());
    assert_eq!(texts[0], text(json!({ "temperature": 1, "seed": -1 })));
    assert_eq!(texts[3], text(json!({ "prompt": [5, 6], "temperature": 1, "seed": 0 })));
    assert!(texts[0] != texts[1] && many["usage"]["prompt_tokens"] == usage["prompt_tokens"].as_u64().unwrap() + 2);
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let server = Running::new(ServerOptions::default());
    let mut body = request(CHAT, &json!({ "n": 2, "temperature": 1, "seed": 3, "logprobs": true, "top_logprobs": 2 }));
    let whole = server.post(CHAT, &body).json();
    (body["stream"], body["stream_options"]) = (json!(true), json!({ "include_usage": true }));
    let chunks = server.post(CHAT, &body).chunks();
    assert_eq!(chunks[chunks.len() - 1]["usage"], whole["usage"]);
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let own = Vec::from_iter(chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|it| it["index"] == index));
        let content: String = own.iter().filter_map(|it| it["delta"]["content"].as_str()).collect();
        let scores: Value =
            own.iter().filter_map(|it| it["logprobs"]["content"].as_array()).flatten().cloned().collect();
        assert_eq!((&json!(content), &scores), (&choice["message"]["content"], &choice["logprobs"]["content"]));
        assert_eq!(choice["message"].get("refusal"), Some(&Value::Null));
        assert_eq!(own[0]["delta"]["role"], "assistant");
        assert_eq!(own.iter().position(|it| !it["finish_reason"].is_null()), Some(own.len() - 1));
    }
}
