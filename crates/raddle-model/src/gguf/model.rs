//! A model's settings and weights under llama.cpp's conventions.

use std::collections::BTreeSet;

use raddle_ir::Pairing;

use super::Gguf;
use super::value::FromValue;
use crate::config::{Config, Family, Rope, RopeScaling};
use crate::error::ErrorKind;
use crate::tensors::Tensors;
use crate::weights::{Names, Weights};

const NAMES: Names = Names {
    embedding: "token_embd",
    layer: "blk",
    attention_norm: "attn_norm",
    query: "attn_q",
    key: "attn_k",
    value: "attn_v",
    query_norm: "attn_q_norm",
    key_norm: "attn_k_norm",
    attention_output: "attn_output",
    ffn_norm: "ffn_norm",
    gate: "ffn_gate",
    up: "ffn_up",
    down: "ffn_down",
    output_norm: "output_norm",
    output: "output",
};

const ROPE_FACTORS: &str = "rope_freqs.weight";

impl Gguf {
    pub fn model(&self) -> Result<(Config, Weights), ErrorKind> {
        if let Some(parts @ 2..) = self.get::<u32>("split.count")? {
            return Err(ErrorKind::unsupported("split.count", parts));
        }
        let family = Family::named(&self.require::<String>("general.architecture")?)?;
        let mut tensors = self.tensors()?;
        let config = Settings::new(self, family).config(&mut tensors)?;
        let weights = Weights::claim(tensors, &NAMES, &config)?;
        Ok((config, weights))
    }
}

/// The settings under the architecture's prefix. Any of them may change the arithmetic, so each must be read.
struct Settings<'a> {
    gguf: &'a Gguf,
    family: Family,
    unread: BTreeSet<&'a str>,
}

impl<'a> Settings<'a> {
    fn new(gguf: &'a Gguf, family: Family) -> Self {
        let is_ours = |key: &&str| key.split_once('.').is_some_and(|(prefix, _)| prefix == family.name());
        Self { gguf, family, unread: gguf.metadata.keys().map(String::as_str).filter(is_ours).collect() }
    }

    fn config(mut self, tensors: &mut Tensors) -> Result<Config, ErrorKind> {
        let embedding_rows = tensors.shape(&format!("{}.weight", NAMES.embedding))?.first().copied().unwrap_or(1);
        let hidden: u32 = self.require("embedding_length")?;
        let heads: u32 = self.require("attention.head_count")?;
        let head_dim = self.get("attention.key_length")?.unwrap_or(hidden / heads.max(1));
        let config = Config {
            family: self.family,
            layers: self.require("block_count")?,
            hidden,
            feed_forward: self.require("feed_forward_length")?,
            heads,
            kv_heads: self.get("attention.head_count_kv")?.unwrap_or(heads),
            head_dim,
            vocab: self.get("vocab_size")?.unwrap_or(embedding_rows.try_into().unwrap_or(u32::MAX)),
            context: self.require("context_length")?,
            norm_epsilon: self.require("attention.layer_norm_rms_epsilon")?,
            tied_embedding: !tensors.contains(&format!("{}.weight", NAMES.output)),
            rope: self.rope(tensors, head_dim)?,
        }
        .checked()?;

        self.allow("attention.value_length", |width: u32| width == head_dim)?;
        self.allow("rope.dimension_count", |width: u32| width == head_dim)?;
        self.allow("attention.sliding_window", |window: u32| window == 0 || window >= config.context)?;
        self.allow("attention.causal", |causal: bool| causal)?;
        self.allow("use_parallel_residual", |parallel: bool| !parallel)?;
        for zero_in_a_dense_decoder in ["expert_count", "expert_used_count", "pooling_type"] {
            self.allow(zero_in_a_dense_decoder, |value: u32| value == 0)?;
        }
        self.unread.first().map_or(Ok(config), |key| Err(ErrorKind::unsupported(key, self.gguf.show(key))))
    }

    fn rope(&mut self, tensors: &mut Tensors, head_dim: u32) -> Result<Rope, ErrorKind> {
        self.allow("rope.scaling.type", |kind: String| kind == "none" || kind == "linear")?;
        self.allow("rope.scaling.attn_factor", |factor: f32| factor == 1.0)?;
        // These two only describe how the model was trained.
        self.get::<u32>("rope.scaling.original_context_length")?;
        self.get::<bool>("rope.scaling.finetuned")?;

        // A factor without a type is linear, and a factor of 0 stands for none.
        let is_scaled = self.get::<String>("rope.scaling.type")?.is_none_or(|kind| kind == "linear");
        let linear = self.get::<f32>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let linear = linear.filter(|&factor| is_scaled && factor != 0.0);
        let scaling = if self.family == Family::Llama && tensors.contains(ROPE_FACTORS) {
            let factors = tensors.take(ROPE_FACTORS, &[head_dim / 2])?.decode();
            RopeScaling::PerPair(factors.iter().map(|factor| factor * linear.unwrap_or(1.0)).collect())
        } else {
            linear.map_or(RopeScaling::None, RopeScaling::Linear)
        };
        // The converter reorders the query and key rows of `llama` alone.
        let pairing = if self.family == Family::Llama { Pairing::Neighbours } else { Pairing::Halves };
        Ok(Rope { base: self.get("rope.freq_base")?.unwrap_or(10_000.0), pairing, scaling })
    }

    fn get<T: FromValue>(&mut self, name: &str) -> Result<Option<T>, ErrorKind> {
        self.gguf.get(&self.read(name))
    }

    fn require<T: FromValue>(&mut self, name: &str) -> Result<T, ErrorKind> {
        self.gguf.require(&self.read(name))
    }

    /// Accepts a setting only with a value at which it changes nothing.
    fn allow<T: FromValue>(&mut self, name: &str, is_neutral: impl Fn(T) -> bool) -> Result<(), ErrorKind> {
        let key = self.read(name);
        if self.gguf.get(&key)?.is_none_or(is_neutral) {
            Ok(())
        } else {
            Err(ErrorKind::unsupported(&key, self.gguf.show(&key)))
        }
    }

    /// Marks a setting as read, and gives its full key.
    fn read(&mut self, name: &str) -> String {
        let key = format!("{}.{name}", self.family.name());
        self.unread.remove(key.as_str());
        key
    }
}
