//! GGUF files.

use std::fs;

use raddle_model::{Error, ErrorKind, Mixer, Model, RopeScaling, TextData, Vocabulary};
use tempfile::NamedTempFile;

use crate::{assert_refuses, fixture};

const SETTING_COUNT: usize = 16;
const FIRST_SETTING: usize = 24;

/// The bytes of a file, to be edited.
#[derive(Clone)]
pub struct File(pub Vec<u8>);

pub enum Setting<'a> {
    U32(u32),
    F32(f32),
    Bool(bool),
    Text(&'a str),
    I32s(&'a [i32]),
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn entry(key: &str, value: Setting) -> Vec<u8> {
    let (tag, bytes) = match value {
        Setting::U32(value) => (4_u32, value.to_le_bytes().to_vec()),
        Setting::F32(value) => (6, value.to_le_bytes().to_vec()),
        Setting::Bool(value) => (7, vec![value.into()]),
        Setting::Text(value) => (8, string(value)),
        Setting::I32s(values) => {
            let head = 5_u32.to_le_bytes().into_iter().chain((values.len() as u64).to_le_bytes());
            (9, head.chain(values.iter().flat_map(|value| value.to_le_bytes())).collect())
        }
    };
    [string(key), tag.to_le_bytes().to_vec(), bytes].concat()
}

impl File {
    pub fn of(family: &str) -> Self {
        Self(fs::read(fixture(&format!("{family}.gguf"))).unwrap())
    }

    /// Where the bytes after a name start.
    pub fn after(&self, name: &str) -> usize {
        let name = string(name);
        self.0.windows(name.len()).position(|window| window == name).unwrap() + name.len()
    }

    pub fn patch(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Overwrites what follows a name, from `skip` bytes on.
    pub fn patch_after(self, name: &str, skip: usize, bytes: &[u8]) -> Self {
        let offset = self.after(name) + skip;
        self.patch(offset, bytes)
    }

    pub fn rename(self, old: &str, new: &str) -> Self {
        let offset = self.after(old) - old.len();
        self.patch(offset, new.as_bytes())
    }

    /// Adds a setting, and another as a filler that keeps the tensors aligned.
    pub fn with(mut self, key: &str, value: Setting) -> Self {
        let setting = entry(key, value);
        let filler = |len| entry(&format!("filler.{key}"), Setting::Text(&" ".repeat(len)));
        let len = setting.len() + filler(0).len();
        self.0.splice(FIRST_SETTING..FIRST_SETTING, [setting, filler(len.next_multiple_of(32) - len)].concat());
        self.0[SETTING_COUNT] += 2;
        self
    }

    /// The file has no extension.
    pub fn write(&self) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, &self.0).unwrap();
        file
    }

    pub fn open(&self) -> Result<Model, Error> {
        Model::open(self.write())
    }

    pub fn fault(&self) -> ErrorKind {
        self.open().unwrap_err().kind
    }
}

#[test]
fn versions_2_and_3_open() {
    let version = |number: u32| File::of("llama").patch(4, &number.to_le_bytes()).open();
    assert_eq!(version(2).unwrap().config(), version(3).unwrap().config());
    assert_refuses(version(1), "GGUF version");
    assert_refuses(version(3_u32.swap_bytes()), "GGUF byte order");
}

#[test]
fn a_truncated_file_says_what_needs_how_much() {
    let whole = File::of("llama").0;
    let cut = |len: usize| match File(whole[..len].to_vec()).fault() {
        ErrorKind::Truncated { part, needed, size } if size == len as u64 => (part, needed as usize),
        other => panic!("cut at {len}: {other}"),
    };
    assert_eq!(cut(whole.len() - 1), ("output_norm.weight".to_owned(), whole.len()));
    assert_eq!(cut(20), ("the header".to_owned(), FIRST_SETTING));
    for len in (4..8000).step_by(37) {
        assert!(cut(len).1 > len);
    }
}

#[test]
fn an_unknown_architecture_or_weight_type_still_gives_its_vocabulary() {
    let architecture = File::of("llama").rename("llama", "mamba");
    assert!(matches!(architecture.fault(), ErrorKind::UnknownArchitecture(name) if name == "mamba"));

    let of_type = |id: u32| File::of("llama").patch_after("blk.1.ffn_up.weight", 4 + 2 * 8, &id.to_le_bytes());
    for (id, name) in [(9, "Q8_1"), (40, "NVFP4"), (25, "I16"), (999, "number 999")] {
        let ErrorKind::UnsupportedWeightType { tensor, found } = of_type(id).fault() else { panic!("{name} passed") };
        assert_eq!((tensor.as_str(), found.as_str()), ("blk.1.ffn_up.weight", name));
    }
    for file in [architecture, of_type(9)] {
        let data = TextData::read(file.write()).unwrap();
        assert!(matches!(data.vocabulary, Vocabulary::Gguf(vocabulary) if vocabulary.tokens.len() == 272));
    }
}

#[test]
fn suppressed_tokens_are_read() {
    let file = File::of("gemma4").with("tokenizer.ggml.suppress_tokens", Setting::I32s(&[7, 9]));
    assert_eq!(file.open().unwrap().config().suppressed, [7, 9]);
}

#[test]
fn missing_misshapen_and_unused_tensors_are_named() {
    let missing = File::of("qwen2").rename("blk.1.attn_k.bias", "blk.1.attn_x.bias");
    assert!(matches!(missing.fault(), ErrorKind::MissingTensor(name) if name == "blk.1.attn_k.bias"));

    let no_width = File::of("gpt2").rename("gpt2.feed_forward_length", "gone.feed_forward_length");
    assert!(matches!(no_width.fault(), ErrorKind::MissingSetting(key) if key == "gpt2.feed_forward_length"));

    let set = |key, value: u32| File::of("llama").patch_after(key, 4, &value.to_le_bytes());
    let ErrorKind::WrongShape { tensor, expected, found } = set("llama.feed_forward_length", 64).fault() else {
        panic!("the shape passed")
    };
    assert_eq!((tensor.as_str(), expected, found), ("blk.0.ffn_gate.weight", vec![64, 128], vec![96, 128]));
    assert!(matches!(set("llama.block_count", 1).fault(), ErrorKind::UnusedTensor(name) if name.starts_with("blk.1.")));
    assert!(matches!(set("llama.block_count", 3).fault(), ErrorKind::MissingTensor(_)));
    assert!(matches!(set("llama.block_count", u32::MAX).fault(), ErrorKind::Malformed(f) if f.contains("limit")));
    for heads in [0, 3] {
        assert!(matches!(set("llama.attention.head_count_kv", heads).fault(), ErrorKind::Malformed(_)));
    }
    let at = |offset: u64| File::of("llama").patch_after("blk.1.ffn_up.weight", 4 + 2 * 8 + 4, &offset.to_le_bytes());
    assert!(at(32).fault().to_string().ends_with("blk.1.ffn_up.weight overlaps token_embd.weight"));
    assert!(at(33).fault().to_string().contains("blk.1.ffn_up.weight is misaligned"));
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_refused() {
    use Setting::{Bool, F32, Text, U32};
    for (key, neutral, changing) in [
        ("llama.rope.scaling.type", Text("none"), Text("dynamic")),
        ("llama.attention.value_length", U32(32), U32(64)),
        ("llama.attention.causal", Bool(true), Bool(false)),
        ("llama.attention.max_alibi_bias", F32(0.0), F32(8.0)),
        ("qwen2.attention.sliding_window", U32(512), U32(511)),
        ("qwen2.expert_count", U32(0), U32(8)),
        ("qwen3moe.expert_gating_func", U32(1), U32(2)),
        ("qwen3moe.expert_weights_scale", F32(1.0), F32(2.5)),
        ("qwen3moe.rope.scaling.yarn_log_multiplier", F32(0.0), F32(0.1)),
        ("qwen3moe.rope.scaling.yarn_truncate", Bool(true), Bool(false)),
        ("qwen3moe.expert_shared_feed_forward_length", U32(0), U32(64)),
        ("qwen3moe.expert_group_count", U32(1), U32(2)),
        ("qwen3moe.expert_group_used_count", U32(1), U32(2)),
        ("gemma3.attn_logit_softcapping", F32(0.0), F32(50.0)),
        ("phi2.use_parallel_residual", Bool(true), Bool(false)),
    ] {
        let file = File::of(key.split_once('.').unwrap().0);
        file.clone().with(key, neutral).open().unwrap();
        assert_refuses(file.with(key, changing).open(), key);
    }
    assert_refuses(File::of("qwen3").with("qwen3.logit_scale", F32(0.5)).open(), "qwen3.logit_scale");
}

#[test]
fn linear_scaling_divides_every_frequency() {
    for family in ["llama", "llama3"] {
        let frequencies = |file: File| file.open().unwrap().config().rope_frequencies();
        let scaled = frequencies(File::of(family).with("llama.rope.scaling.factor", Setting::F32(4.0)));
        assert_eq!(scaled.iter().map(|frequency| 4.0 * frequency).collect::<Vec<_>>(), frequencies(File::of(family)));
    }
    let off = File::of("llama").with("llama.rope.scaling.factor", Setting::F32(4.0));
    let off = off.with("llama.rope.scaling.type", Setting::Text("none")).open().unwrap();
    assert_eq!(off.config().rope.scaling, RopeScaling::None);
}

#[test]
fn absurd_counts_are_refused_before_they_are_followed() {
    let (file, absurd) = (File::of("llama"), (u64::MAX / 2).to_le_bytes());
    let (tensors, settings, name) = (8, SETTING_COUNT, FIRST_SETTING);
    let (array, text) = (file.after("tokenizer.ggml.tokens") + 8, file.after("general.architecture") + 4);
    for offset in [tensors, settings, name, array, text, file.after("token_embd.weight")] {
        assert!(matches!(file.clone().patch(offset, &absurd).fault(), ErrorKind::Malformed(f) if f.contains("limit")));
    }
    assert!(matches!(file.patch_after("token_embd.weight", 4, &absurd).fault(), ErrorKind::Malformed(_)));
}

#[test]
fn yarn_is_corrected_only_where_the_meaning_is_plain() {
    const KEY: &str = "qwen3moe.rope.scaling.yarn_attn_factor";
    let with = |factor: f32| File::of("qwen3moe").with(KEY, Setting::F32(factor)).open();
    let usual = File::of("qwen3moe").open().unwrap().config().rope.amplitude;
    assert!((usual - 1.069_314_7).abs() < 1e-6);
    assert_eq!(with(usual).unwrap().config().rope.amplitude, usual);
    assert_eq!(with(usual.recip()).unwrap().config().rope.amplitude, 1.0);
    assert_refuses(with(1.5), KEY);
}

#[test]
fn layers_that_draft_further_tokens_are_left_out() {
    let model = File::of("qwen35").with("qwen35.nextn_predict_layers", Setting::U32(1)).open().unwrap();
    assert_eq!(model.config().mixers, [Mixer::Recurrent, Mixer::Full, Mixer::Recurrent]);
}
