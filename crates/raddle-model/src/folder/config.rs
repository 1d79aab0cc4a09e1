//! A model's settings under the conventions of `transformers`.

use std::collections::BTreeMap;

use raddle_ir::{Activation, Weighting};
use serde_json::Value;

use super::settings::Settings;
use crate::config::{Config, Experts, Mixer, Recurrent, Sizes, Sliding};
use crate::error::ErrorKind;
use crate::family::{Biases, Family, NormKind};

impl Settings {
    /// The language model, which in a multimodal one is a part.
    pub(super) fn config(&self) -> Result<Config, ErrorKind> {
        let mut text = self.get::<Self>("text_config")?.unwrap_or_else(|| self.clone());
        let model_type: String = text.require("model_type")?;
        let family = Family::of_model_type(&model_type)?;
        if let Some(tied) = self.0.get("tie_word_embeddings") {
            text.0.insert("tie_word_embeddings".to_owned(), tied.clone());
        }
        text.complete(&model_type);
        text.refuse_variants(family)?;
        text.text_config(family, &model_type)
    }

    fn refuse_variants(&self, family: Family) -> Result<(), ErrorKind> {
        let traits = family.traits();
        self.allow("attention_bias", |biased: bool| !biased || traits.biases != Biases::None)?;
        self.allow("attn_output_gate", |gated: bool| gated == traits.has_attention_gate)?;
        for on in ["is_causal", "scale_attn_weights"] {
            self.allow(on, |is_on: bool| is_on)?;
        }
        let off = ["mlp_bias", "lm_head_bias", "rope_interleaved", "qk_layernorm", "add_cross_attention"];
        for off in off.into_iter().chain(["scale_attn_by_inverse_layer_idx"]) {
            self.allow(off, |is_on: bool| !is_on)?;
        }
        // Attention both ways among the tokens of an image leaves a text as it is.
        self.allow("use_bidirectional_attention", |kind: Value| kind == false || kind == "vision")?;
        self.allow("attn_logit_softcapping", |_: Value| false)?;
        self.allow("decoder_sparse_step", |step: u32| step == 1)?;
        self.allow("mlp_only_layers", |layers: Vec<u32>| layers.is_empty())
    }

    fn text_config(&self, family: Family, model_type: &str) -> Result<Config, ErrorKind> {
        let mut config = Config::plain(family, self.sizes(family)?)?;
        config.tied_embedding = self.get("tie_word_embeddings")?.unwrap_or(false);
        config.activation = self.activation()?.unwrap_or(config.activation);
        self.feed_forward(&mut config, model_type)?;
        if family != Family::Gpt2 {
            self.mixers(&mut config, model_type)?;
            if family == Family::Gemma4 {
                self.gemma4(&mut config)?;
            }
            config.rope = self.rope(family, "full_attention", config.head_dim)?;
        }
        if matches!(family, Family::Gemma3 | Family::Gemma4) {
            config.logit_cap = self.get("final_logit_softcapping")?;
        }
        if family == Family::Gemma3 {
            config.attention_scale = self.require::<f32>("query_pre_attn_scalar")?.sqrt().recip();
        }
        config.checked()
    }

    fn sizes(&self, family: Family) -> Result<Sizes, ErrorKind> {
        let (hidden, heads): (u32, u32) = (self.require("hidden_size")?, self.require("num_attention_heads")?);
        Ok(Sizes {
            layers: self.require("num_hidden_layers")?,
            hidden,
            heads,
            kv_heads: self.get("num_key_value_heads")?.unwrap_or(heads),
            head_dim: self.get("head_dim")?.unwrap_or(hidden / heads.max(1)),
            vocab: self.require("vocab_size")?,
            context: self.require("max_position_embeddings")?,
            norm_epsilon: match family.traits().norm {
                NormKind::Layer => self.get("layer_norm_eps")?.unwrap_or(1e-5),
                NormKind::Rms | NormKind::RmsFromOne => self.get("rms_norm_eps")?.unwrap_or(1e-6),
            },
        })
    }

    fn activation(&self) -> Result<Option<Activation>, ErrorKind> {
        let key = if self.0.contains_key("hidden_activation") { "hidden_activation" } else { "hidden_act" };
        let named = |name: String| match name.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "gelu" => Ok(Activation::Gelu),
            "relu" => Ok(Activation::Relu),
            _ => Err(self.refusal(key)),
        };
        self.get(key)?.map(named).transpose()
    }

    fn feed_forward(&self, config: &mut Config, model_type: &str) -> Result<(), ErrorKind> {
        let dense = || self.require("intermediate_size");
        let expert = || self.require("moe_intermediate_size");
        let expert_width;
        (config.feed_forward, expert_width) = match config.family {
            Family::Llama if model_type == "mixtral" => (0, Some(dense()?)),
            Family::Qwen3Moe => (0, Some(expert()?)),
            Family::Qwen35Moe => (self.require("shared_expert_intermediate_size")?, Some(expert()?)),
            Family::Gemma4 if self.get("enable_moe_block")? == Some(true) => (dense()?, Some(expert()?)),
            Family::Gpt2 => (self.get("intermediate_size")?.unwrap_or(config.hidden.saturating_mul(4)), None),
            _ => (dense()?, None),
        };
        if let Some(width) = expert_width {
            let is_normalised = config.family != Family::Qwen3Moe || self.get("norm_topk_prob")? == Some(true);
            config.experts = Some(Experts {
                count: self.any(&["num_experts", "num_local_experts"])?.unwrap_or(0),
                used: self.any(&["num_experts_per_tok", "top_k_experts"])?.unwrap_or(0),
                width,
                weighting: if is_normalised { Weighting::Chosen } else { Weighting::All },
            });
        }
        Ok(())
    }

    fn mixers(&self, config: &mut Config, model_type: &str) -> Result<(), ErrorKind> {
        let mut window: Option<u32> = self.get("sliding_window")?;
        match config.family {
            Family::Qwen35 | Family::Qwen35Moe => {
                // The same function follows the convolution.
                self.allow("hidden_act", |_: Value| config.activation == Activation::Silu)?;
                config.alternate(Mixer::Recurrent, self.require("full_attention_interval")?);
                config.recurrent = Some(self.recurrent()?);
                window = None;
            }
            Family::Gemma3 | Family::Gemma4 => {
                config.alternate(Mixer::Sliding, self.require("sliding_window_pattern")?)
            }
            // Qwen's window has a switch, and a size even while it is off.
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => {
                let is_on = self.get("use_sliding_window")? == Some(true);
                window = window.filter(|_| is_on);
                let first = if config.family == Family::Qwen3Moe { 0 } else { self.require("max_window_layers")? };
                config.mixers.iter_mut().skip(first).filter(|_| window.is_some()).for_each(|m| *m = Mixer::Sliding);
            }
            _ if matches!(model_type, "llama" | "phi") => {
                self.allow("sliding_window", |window: u32| window >= config.context)?;
                window = None;
            }
            _ if window.is_some() => config.mixers.fill(Mixer::Sliding),
            _ => {}
        }
        if let Some(types) = self.get::<Vec<String>>("layer_types")? {
            let mixer = |name: &String| match name.as_str() {
                "full_attention" => Ok(Mixer::Full),
                "sliding_attention" if window.is_some() => Ok(Mixer::Sliding),
                "linear_attention" if config.recurrent.is_some() => Ok(Mixer::Recurrent),
                _ => Err(self.refusal("layer_types")),
            };
            config.mixers = types.iter().map(mixer).collect::<Result<_, _>>()?;
        }
        if let Some(window) = window {
            let rope = self.rope(config.family, "sliding_attention", config.head_dim)?;
            config.sliding = Some(Sliding { rope, ..config.windowed(window) });
        }
        Ok(())
    }

    fn recurrent(&self) -> Result<Recurrent, ErrorKind> {
        Ok(Recurrent {
            key_heads: self.require("linear_num_key_heads")?,
            key_dim: self.require("linear_key_head_dim")?,
            value_heads: self.require("linear_num_value_heads")?,
            value_dim: self.require("linear_value_head_dim")?,
            taps: self.require("linear_conv_kernel_dim")?,
        })
    }

    fn gemma4(&self, config: &mut Config) -> Result<(), ErrorKind> {
        if let Some(last) = config.mixers.last_mut() {
            *last = Mixer::Full;
        }
        config.layer_embedding = self.get("hidden_size_per_layer_input")?.unwrap_or(0);
        config.keys_as_values = self.get("attention_k_eq_v")?.unwrap_or(false);
        config.sharing_layers = self.get("num_kv_shared_layers")?.unwrap_or(0);
        let widening = if self.get("use_double_wide_mlp")? == Some(true) { 2 } else { 1 };
        config.sharing_feed_forward = config.feed_forward.saturating_mul(widening);

        // The heads of full attention have settings of their own, which newer files repeat for each such layer.
        let Some(overrides) = self.get::<BTreeMap<String, Self>>("per_layer_config")? else {
            config.head_dim = self.get("global_head_dim")?.unwrap_or(512);
            let kv_heads = self.get("num_global_key_value_heads")?.filter(|_| config.keys_as_values);
            config.kv_heads = kv_heads.unwrap_or(config.kv_heads);
            return Ok(());
        };
        let Some(first) = overrides.values().next() else { return Ok(()) };
        let is_full = |layer: &String| layer.parse().is_ok_and(|at: usize| config.mixers.get(at) == Some(&Mixer::Full));
        let is_regular = overrides.iter().all(|(layer, own)| is_full(layer) && own.0 == first.0)
            && overrides.len() == config.mixers.iter().filter(|&&mixer| mixer == Mixer::Full).count()
            && first.0.keys().all(|key| key == "head_dim" || key == "num_key_value_heads");
        if !is_regular {
            return Err(self.refusal("per_layer_config"));
        }
        config.head_dim = first.get("head_dim")?.unwrap_or(config.head_dim);
        config.kv_heads = first.get("num_key_value_heads")?.unwrap_or(config.kv_heads);
        Ok(())
    }
}
