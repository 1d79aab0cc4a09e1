//! A model's settings and weights under the conventions of `transformers`.

use raddle_ir::Pairing;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{CONFIG, Folder};
use crate::config::{Config, Family, Rope, RopeScaling};
use crate::error::{At, ErrorKind, Result};
use crate::weights::{Names, Weights};

const NAMES: Names = Names {
    embedding: "model.embed_tokens",
    layer: "model.layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    query_norm: "self_attn.q_norm",
    key_norm: "self_attn.k_norm",
    attention_output: "self_attn.o_proj",
    ffn_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    output_norm: "model.norm",
    output: "lm_head",
};

impl Folder {
    pub fn model(&self) -> Result<(Config, Weights)> {
        // A folder that is no model at all is better described by its lack of weights than of settings.
        self.weight_files()?;
        let mut config = Settings(self.json(CONFIG)?).config().at(&self.path.join(CONFIG))?;
        let tensors = self.tensors()?;
        // Some tied checkpoints store the output matrix as well, and then it counts.
        config.tied_embedding &= !tensors.contains(&format!("{}.weight", NAMES.output));
        let weights = Weights::claim(tensors, &NAMES, &config).at(&self.path)?;
        Ok((config, weights))
    }
}

/// An object of `config.json`. Keys that `transformers` does not read for these families change nothing, so unlike
/// in GGUF an unknown one is harmless.
struct Settings(Map<String, Value>);

impl Settings {
    fn config(&self) -> Result<Config, ErrorKind> {
        let family = Family::named(&self.require::<String>("model_type")?)?;
        self.allow("quantization_config", |_: Value| false)?;
        self.allow("hidden_act", |name: String| name == "silu" || name == "swish")?;
        self.allow("is_causal", |causal: bool| causal)?;
        self.allow("attention_bias", |biased: bool| !biased || family.has_qkv_bias())?;
        for switch in ["mlp_bias", "use_sliding_window", "rope_interleaved"] {
            self.allow(switch, |on: bool| !on)?;
        }
        self.allow("layer_types", |types: Vec<String>| types.iter().all(|name| name == "full_attention"))?;

        let hidden: u32 = self.require("hidden_size")?;
        let heads: u32 = self.require("num_attention_heads")?;
        let default_head_dim = if family == Family::Qwen3 { 128 } else { hidden / heads.max(1) };
        let context = self.require("max_position_embeddings")?;
        // Qwen's window has a switch, and a size even while it is off.
        self.allow("sliding_window", |window: u32| family != Family::Llama || window >= context)?;
        Config {
            family,
            layers: self.require("num_hidden_layers")?,
            hidden,
            feed_forward: self.require("intermediate_size")?,
            heads,
            kv_heads: self.get("num_key_value_heads")?.unwrap_or(heads),
            head_dim: self.get("head_dim")?.unwrap_or(default_head_dim),
            vocab: self.require("vocab_size")?,
            context,
            norm_epsilon: self.get("rms_norm_eps")?.unwrap_or(1e-6),
            tied_embedding: self.get("tie_word_embeddings")?.unwrap_or(false),
            rope: self.rope()?,
        }
        .checked()
    }

    /// Version 4 of `transformers` writes `rope_theta` and `rope_scaling`, version 5 both in `rope_parameters`.
    fn rope(&self) -> Result<Rope, ErrorKind> {
        let rope = Self(self.get("rope_scaling")?.or(self.get("rope_parameters")?).unwrap_or_default());
        for settings in [self, &rope] {
            settings.allow("partial_rotary_factor", |share: f32| share == 1.0)?;
        }
        let scaling = match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
            None | Some("default") => RopeScaling::None,
            Some("linear") => RopeScaling::Linear(rope.require("factor")?),
            Some("llama3") => RopeScaling::Llama3 {
                factor: rope.require("factor")?,
                low_turns: rope.require("low_freq_factor")?,
                high_turns: rope.require("high_freq_factor")?,
                original_context: rope.require("original_max_position_embeddings")?,
            },
            Some(other) => return Err(ErrorKind::unsupported("rope_type", other)),
        };
        let base = rope.get("rope_theta")?.or(self.get("rope_theta")?).unwrap_or(10_000.0);
        Ok(Rope { base, pairing: Pairing::Halves, scaling })
    }

    /// A setting that may be absent or null, but may not be of another type.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ErrorKind> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|error| ErrorKind::Malformed(format!("{key}: {error}")))
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ErrorKind> {
        self.get(key)?.ok_or_else(|| ErrorKind::MissingSetting(key.to_owned()))
    }

    /// Accepts a setting only with a value at which it changes nothing.
    fn allow<T: DeserializeOwned>(&self, key: &str, is_neutral: impl Fn(T) -> bool) -> Result<(), ErrorKind> {
        if self.get(key)?.is_none_or(is_neutral) { Ok(()) } else { Err(ErrorKind::unsupported(key, &self.0[key])) }
    }
}
