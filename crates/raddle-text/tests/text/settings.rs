//! What the files say beside the vocabulary.

use std::fs;

use raddle_text::{SamplingDefaults, TextData};
use serde_json::{Value, json};

use crate::{data, fixture};

fn folder_with(file: &str, content: &Value) -> TextData {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture("tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    fs::write(folder.path().join(file), content.to_string()).unwrap();
    TextData::read(folder.path()).unwrap()
}

#[test]
fn sampling_defaults_are_those_of_the_files() {
    let fields = |it: SamplingDefaults| (it.temperature, it.top_k, it.top_p, it.min_p, it.repetition_penalty);
    let folder = |config: Value| fields(folder_with("generation_config.json", &config).sampling);
    assert_eq!(fields(data("llama.gguf").sampling), (Some(0.5), Some(0), None, Some(0.25), None));
    let all = json!({ "temperature": 1, "top_k": 20, "top_p": 1.5, "min_p": null, "repetition_penalty": 1.25 });
    assert_eq!(folder(all), (Some(1.0), Some(20), Some(1.0), None, Some(1.25)));
    assert_eq!(folder(json!({ "do_sample": false, "temperature": 0.7 })).0, Some(0.0));
    assert_eq!([data("").sampling, data("gpt-2.gguf").sampling], [SamplingDefaults::default(); 2]);
}

#[test]
fn templates_are_found_by_name() {
    let named = json!([{ "name": "tool_use", "template": "tools" }, { "name": "default", "template": "plain" }]);
    let data = folder_with("tokenizer_config.json", &json!({ "chat_template": named }));
    assert_eq!([data.chat_template.unwrap(), data.tool_template.unwrap()], ["plain", "tools"]);
}

#[test]
fn a_folders_files_may_have_a_byte_order_mark_but_no_other_encoding() {
    let folder = tempfile::tempdir().unwrap();
    let read = || TextData::read(folder.path()).map_err(|error| error.to_string());
    assert!(read().unwrap_err().contains("holds no tokenizer.json"));
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::write(folder.path().join(name), format!("\u{feff}{}", fs::read_to_string(fixture(name)).unwrap())).unwrap();
    }
    assert_eq!(format!("{:?}", read().unwrap()), format!("{:?}", data("")));
    fs::write(folder.path().join("config.json"), b"\xff\xfe{\0}\0").unwrap();
    assert!(read().unwrap_err().contains("config.json: the file is not text in UTF-8"));
}
