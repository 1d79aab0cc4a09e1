//! Safetensors folders.

use std::fs;

use raddle_model::{Error, ErrorKind, Mixer, Model, RopeScaling, TextData, TokenRef};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refuses, fixture, weights};

/// A copy of a folder, to be edited.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn of(family: &str) -> Self {
        let copy = TempDir::new().unwrap();
        for file in fs::read_dir(fixture(family)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
        }
        Self(copy)
    }

    pub fn edit(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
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

    pub fn set(self, key: &str, value: Value) -> Self {
        self.set_in("config.json", key, value)
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.0.path().join(file)).unwrap();
        self
    }

    pub fn open(&self) -> Result<Model, Error> {
        Model::open(&self.0)
    }

    pub fn fault(&self) -> ErrorKind {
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
    let [config, shard] = ["config.json", SHARD].map(|file| Folder::of("llama3").without(file).open().unwrap_err());
    assert!(matches!(config.kind, ErrorKind::NotFound) && config.path.ends_with("config.json"), "{config}");
    assert!(matches!(shard.kind, ErrorKind::MissingShard) && shard.path.ends_with(SHARD), "{shard}");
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
    assert!(matches!(fault("llama", "model_type", json!("t5")), ErrorKind::UnknownArchitecture(n) if n == "t5"));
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
        ("llama", "hidden_act", json!("mish")),
        ("llama", "attention_bias", json!(true)),
        ("llama", "mlp_bias", json!(true)),
        ("llama", "sliding_window", json!(64)),
        ("qwen3", "layer_types", json!(["full_attention", "chunked_attention"])),
        ("qwen3moe", "mlp_only_layers", json!([0])),
        ("qwen3moe", "decoder_sparse_step", json!(2)),
        ("qwen35", "hidden_act", json!("gelu")),
        ("gpt2", "scale_attn_weights", json!(false)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("phi2", "qk_layernorm", json!(true)),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "per_layer_config", json!({ "1": { "head_dim": 32 }, "3": { "head_dim": 64 } })),
    ] {
        assert_refuses(Folder::of(family).set(key, value).open(), key);
    }
    for key in ["rope_scaling", "rope_parameters"] {
        assert_refuses(Folder::of("qwen2").set(key, json!({ "type": "dynamic", "factor": 4 })).open(), "rope_type");
    }
    for (key, quantization) in [
        ("quant_method", json!({ "quant_method": "awq", "bits": 4 })),
        ("bits", json!({ "quant_method": "gptq", "bits": 8 })),
        ("checkpoint_format", json!({ "quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin" })),
    ] {
        assert_refuses(Folder::of("llama").set("quantization_config", quantization).open(), key);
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
fn gemma_is_read_as_its_first_files_had_it() {
    let older = Folder::of("gemma3").set("rope_parameters", json!(null)).set("layer_types", json!(null));
    let older = older.set("sliding_window_pattern", json!(2)).set("rope_local_base_freq", json!(10_000));
    let older = older.set("rope_scaling", json!({ "rope_type": "linear", "factor": 8 }));
    assert_eq!(older.open().unwrap().config(), Model::open(fixture("gemma3")).unwrap().config());

    let older = Folder::of("gemma4moe").set("per_layer_config", json!(null)).set("global_head_dim", json!(32));
    let older = older.set("num_global_key_value_heads", json!(1));
    assert_eq!(older.open().unwrap().config(), Model::open(fixture("gemma4moe")).unwrap().config());
}

#[test]
fn qwen_has_its_window_in_the_later_layers() {
    let folder = Folder::of("qwen2").set("use_sliding_window", json!(true)).set("sliding_window", json!(64));
    let model = folder.set("layer_types", json!(null)).set("max_window_layers", json!(1)).open().unwrap();
    assert_eq!(model.config().mixers, [Mixer::Full, Mixer::Sliding]);
}

#[test]
fn the_language_model_is_found_in_a_multimodal_one() {
    for (family, root) in [("gemma3", "language_model.model."), ("qwen35moe", "model.language_model.")] {
        let wrapped = Folder::of(family).edit("model.safetensors", |bytes| {
            let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
            tensors.iter_mut().for_each(|(name, _)| *name = name.replacen("model.", root, 1));
            tensors.push(("model.visual.steps".to_owned(), TensorView::new(Dtype::I64, vec![1], &[0; 8]).unwrap()));
            safetensors::serialize(tensors, None).unwrap()
        });
        let wrapped = wrapped.edit("config.json", |bytes| {
            let text: Value = serde_json::from_slice(&bytes).unwrap();
            json!({ "model_type": "multimodal", "text_config": text }).to_string().into_bytes()
        });
        assert!(weights(&wrapped.open().unwrap()) == weights(&Model::open(fixture(family)).unwrap()), "{family}");
    }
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
