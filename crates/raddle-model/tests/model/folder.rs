//! Safetensors folders.

use std::fs;

use raddle_model::{Error, ErrorKind, Model, RopeScaling, TextData, TokenRef};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refuses, fixture};

/// A copy of a folder, to be edited.
struct Folder(TempDir);

impl Folder {
    fn of(family: &str) -> Self {
        let copy = TempDir::new().unwrap();
        for file in fs::read_dir(fixture(family)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
        }
        Self(copy)
    }

    fn edit(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        let path = self.0.path().join(file);
        fs::write(&path, edit(fs::read(&path).unwrap())).unwrap();
        self
    }

    fn set_in(self, file: &str, key: &str, value: Value) -> Self {
        self.edit(file, |bytes| {
            let mut settings: Value = serde_json::from_slice(&bytes).unwrap();
            settings[key] = value;
            settings.to_string().into_bytes()
        })
    }

    fn set(self, key: &str, value: Value) -> Self {
        self.set_in("config.json", key, value)
    }

    fn without(self, file: &str) -> Self {
        fs::remove_file(self.0.path().join(file)).unwrap();
        self
    }

    fn open(&self) -> Result<Model, Error> {
        Model::open(&self.0)
    }

    fn fault(&self) -> ErrorKind {
        self.open().unwrap_err().kind
    }
}

const SHARD: &str = "model-00002-of-00002.safetensors";

#[test]
fn a_weights_file_stands_for_its_folder() {
    for (folder, file) in [("llama", "model.safetensors"), ("llama3", SHARD)] {
        let [by_folder, by_file] = [fixture(folder), fixture(folder).join(file)].map(|path| Model::open(path).unwrap());
        assert_eq!(by_file.config(), by_folder.config());
    }
    let renamed = Folder::of("llama");
    fs::rename(renamed.0.path().join("model.safetensors"), renamed.0.path().join("weights")).unwrap();
    assert!(matches!(renamed.fault(), ErrorKind::NoWeights));
    Model::open(renamed.0.path().join("weights")).unwrap();
}

#[test]
fn a_missing_or_truncated_file_is_named() {
    for file in ["config.json", SHARD] {
        let error = Folder::of("llama3").without(file).open().unwrap_err();
        assert!(matches!(error.kind, ErrorKind::NotFound) && error.path.ends_with(file), "{error}");
    }
    let whole = fs::metadata(fixture("llama/model.safetensors")).unwrap().len();
    let cut = |len: u64| Folder::of("llama").edit("model.safetensors", |bytes| bytes[..len as usize].to_vec()).fault();
    let ErrorKind::Truncated { part, needed, size } = cut(whole - 1) else { panic!("not seen as truncated") };
    assert_eq!((part.as_str(), needed, size), ("model.norm.weight", whole, whole - 1));
    assert!(matches!(cut(100), ErrorKind::Truncated { part, .. } if part == "the header"));
}

#[test]
fn a_shard_must_lie_in_the_folder() {
    let outside = json!({ "lm_head.weight": fixture("llama/model.safetensors") });
    let folder = Folder::of("llama3").set_in("model.safetensors.index.json", "weight_map", outside);
    assert!(matches!(folder.fault(), ErrorKind::Malformed(fault) if fault.contains("not in the folder")));
}

#[test]
fn weights_that_do_not_fit_the_settings_are_named() {
    let fault = |family, key, value| Folder::of(family).set(key, value).fault();
    assert!(matches!(fault("llama", "model_type", json!("gpt2")), ErrorKind::UnknownArchitecture(n) if n == "gpt2"));
    assert!(matches!(fault("qwen2", "model_type", json!("llama")), ErrorKind::UnusedTensor(n) if n.ends_with("bias")));
    let untied = fault("llama", "tie_word_embeddings", json!(false));
    assert!(matches!(untied, ErrorKind::MissingTensor(name) if name == "lm_head.weight"));
    assert!(matches!(fault("qwen3", "head_dim", json!(64)), ErrorKind::WrongShape { .. }));
    assert!(matches!(fault("llama", "hidden_size", json!(null)), ErrorKind::MissingSetting(n) if n == "hidden_size"));
    assert!(matches!(fault("llama", "hidden_size", json!(-1)), ErrorKind::Malformed(f) if f.contains("hidden_size")));

    let integers = Folder::of("qwen2").edit("model.safetensors", |mut bytes| {
        let dtype = bytes.windows(3).position(|window| window == b"F16").unwrap();
        bytes[dtype] = b'I';
        bytes
    });
    assert!(matches!(integers.fault(), ErrorKind::UnsupportedWeightType { found, .. } if found == "I16"));
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_refused() {
    for (family, key, value) in [
        ("llama", "hidden_act", json!("gelu")),
        ("llama", "attention_bias", json!(true)),
        ("llama", "mlp_bias", json!(true)),
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "sliding_window", json!(64)),
        ("llama", "quantization_config", json!({ "quant_method": "gptq" })),
        ("qwen2", "use_sliding_window", json!(true)),
        ("qwen3", "layer_types", json!(["full_attention", "sliding_attention"])),
    ] {
        assert_refuses(Folder::of(family).set(key, value).open(), key);
    }
    for key in ["rope_scaling", "rope_parameters"] {
        assert_refuses(Folder::of("qwen2").set(key, json!({ "type": "yarn", "factor": 4 })).open(), "rope_type");
    }
    Folder::of("qwen2").set("sliding_window", json!(64)).open().unwrap();
}

#[test]
fn rope_is_read_as_older_versions_wrote_it() {
    let rope = |scaling| {
        let folder = Folder::of("llama3").set("rope_parameters", json!(null)).set("rope_theta", json!(50_000));
        folder.set("rope_scaling", scaling).open().unwrap().config().rope.clone()
    };
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    assert_eq!(rope(llama3), Model::open(fixture("llama3")).unwrap().config().rope);
    assert_eq!(rope(json!({ "type": "linear", "factor": 2 })).scaling, RopeScaling::Linear(2.0));
}

#[test]
fn text_settings_are_gathered_from_every_file() {
    let templates = json!([{ "name": "tools", "template": "a" }, { "name": "default", "template": "b" }]);
    let folder = Folder::of("llama")
        .set_in("generation_config.json", "eos_token_id", json!([7, 8]))
        .set_in("tokenizer_config.json", "bos_token", json!({ "content": "<|endoftext|>" }))
        .set_in("tokenizer_config.json", "chat_template", templates);
    let data = TextData::read(&folder.0).unwrap();
    assert_eq!(data.bos, Some(TokenRef::Text("<|endoftext|>".to_owned())));
    assert!(data.other_ends.ends_with(&[7, 8]));
    assert_eq!(data.chat_template, fs::read_to_string(fixture("llama/chat_template.jinja")).ok());
    assert_eq!(TextData::read(&folder.without("chat_template.jinja").0).unwrap().chat_template.unwrap(), "b");
}
