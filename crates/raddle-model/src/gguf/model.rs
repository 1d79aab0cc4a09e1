//! A model's settings under llama.cpp's conventions.

use raddle_ir::Weighting;

use super::Gguf;
use super::settings::Settings;
use super::value::PerLayer;
use crate::config::{Config, Experts, Mixer, Recurrent, Sizes, Sliding};
use crate::error::{At, ErrorKind, Result};
use crate::family::{Block, Family, NormKind};
use crate::impostor::Impostor;
use crate::rope::Rope;
use crate::tensors::Tensors;
use crate::weights::{Format, Weights};

/// Gemma 3 has a scale for attention that GGUF does not store. It is unusual only in the model with this many layers.
const GEMMA3_27B_LAYERS: u32 = 62;

impl Gguf {
    pub fn model(&self) -> Result<(Config, Weights)> {
        let family = self.family().at(&self.path)?;
        let mut tensors = self.tensors()?;
        if tensors.iter().len() == 0 {
            return Err(ErrorKind::NotAModel(Impostor::Vocabulary).at(&self.path));
        }
        let mut config = Settings::new(self, family).config(&mut tensors).at(&self.path)?;
        config.suppressed = self.get("tokenizer.ggml.suppress_tokens").at(&self.path)?.unwrap_or_default();
        let weights = Weights::claim(tensors, Format::Gguf, &config).at(&self.path)?;
        Ok((config, weights))
    }

    fn family(&self) -> Result<Family, ErrorKind> {
        let impostor = match self.get::<String>("general.type")?.as_deref() {
            Some("adapter") => Impostor::Adapter,
            Some("imatrix") => Impostor::ImportanceMatrix,
            Some("mmproj") => Impostor::Projector,
            _ => match self.require::<String>("general.architecture")?.as_str() {
                "clip" => Impostor::Projector,
                "controlvector" => Impostor::Adapter,
                name => return Family::named(name),
            },
        };
        Err(ErrorKind::NotAModel(impostor))
    }
}

impl Settings<'_> {
    fn config(mut self, tensors: &mut Tensors) -> Result<Config, ErrorKind> {
        let mut config = Config::plain(self.family, self.sizes(tensors)?)?;
        config.tied_embedding = !tensors.contains("output.weight");
        self.feed_forward(&mut config)?;
        if self.family != Family::Gpt2 {
            config.rope = self.rope(&config, tensors)?;
        }
        match self.family {
            Family::Llama | Family::Phi3 => {
                if let Some(window) = self.window()? {
                    config.sliding = Some(config.windowed(window));
                    config.mixers.fill(Mixer::Sliding);
                }
            }
            Family::Gemma3 | Family::Gemma4 => self.gemma(&mut config, tensors)?,
            Family::Qwen35 | Family::Qwen35Moe => self.recurrent(&mut config)?,
            _ => self.allow("attention.sliding_window", |window: u32| window == 0 || window >= config.context)?,
        }
        self.kv_heads(&mut config)?;
        let config = config.checked()?;

        self.allow("attention.value_length", |width: u32| width == config.head_dim)?;
        self.allow("attention.causal", |causal: bool| causal)?;
        let is_parallel = self.family.traits().block == Block::Parallel;
        self.allow("use_parallel_residual", |parallel: bool| parallel == is_parallel)?;
        self.allow("tensor_data_layout", |layout: String| layout == "Meta AI original pth")?;
        self.allow("pooling_type", |kind: u32| kind == 0)?;
        for off_at_zero in ["attention.clamp_kqv", "attention.max_alibi_bias", "attn_logit_softcapping"] {
            self.allow(off_at_zero, |value: f32| value == 0.0)?;
        }
        self.finish().map(|()| config)
    }

    fn sizes(&mut self, tensors: &mut Tensors) -> Result<Sizes, ErrorKind> {
        // Layers that draft further tokens come last, and play no part in the next one.
        let blocks: u32 = self.require("block_count")?;
        let layers = blocks.saturating_sub(self.get("nextn_predict_layers")?.unwrap_or(0));
        let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
        tensors.discard(|name| block(name).is_some_and(|block| (layers..blocks).contains(&block)));

        let (hidden, heads): (u32, u32) = (self.require("embedding_length")?, self.require("attention.head_count")?);
        let is_layer_norm = self.family.traits().norm == NormKind::Layer;
        let epsilon = if is_layer_norm { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
        Ok(Sizes {
            layers,
            hidden,
            heads,
            kv_heads: heads,
            head_dim: self.get("attention.key_length")?.unwrap_or(hidden / heads.max(1)),
            vocab: self.get("vocab_size")?.unwrap_or(tensors.rows("token_embd.weight")?),
            context: self.require("context_length")?,
            norm_epsilon: self.require(epsilon)?,
        })
    }

    fn feed_forward(&mut self, config: &mut Config) -> Result<(), ErrorKind> {
        const WIDTH: &str = "feed_forward_length";
        const SHARED_WIDTH: &str = "expert_shared_feed_forward_length";
        const SOFTMAX: u32 = 1;
        if self.family == Family::Gemma4 {
            config.sharing_layers = self.get("attention.shared_kv_layers")?.unwrap_or(0);
        }
        let (layers, owning) = (config.layers as usize, config.layers.saturating_sub(config.sharing_layers) as usize);
        config.feed_forward = self.uniform(WIDTH, 0..owning)?.unwrap_or(0);
        config.sharing_feed_forward = self.uniform(WIDTH, owning..layers)?.unwrap_or(0);

        let may_have_experts =
            matches!(self.family, Family::Llama | Family::Qwen3Moe | Family::Qwen35Moe | Family::Gemma4);
        self.allow("expert_count", |count: u32| count == 0 || may_have_experts)?;
        let count = self.get("expert_count")?.unwrap_or(0);
        let (used, width) = (self.get("expert_used_count")?, self.get("expert_feed_forward_length")?);
        if count == 0 {
            return self.require::<PerLayer>(WIDTH).map(drop);
        }
        self.allow("expert_gating_func", |function: u32| function == SOFTMAX)?;
        self.allow("expert_weights_scale", |scale: f32| scale == 0.0 || scale == 1.0)?;
        self.allow("expert_group_count", |groups: u32| groups <= 1)?;
        self.allow("expert_group_used_count", |groups: u32| groups <= 1)?;
        let is_normalised = self.get("expert_weights_norm")?.unwrap_or(true);
        let weighting = if is_normalised { Weighting::Chosen } else { Weighting::All };
        let (used, width) = (used.unwrap_or(0), width.unwrap_or(config.feed_forward));
        config.experts = Some(Experts { count, used, width, weighting });
        config.feed_forward = match self.family {
            Family::Gemma4 => config.feed_forward,
            Family::Qwen35Moe => self.get(SHARED_WIDTH)?.unwrap_or(config.feed_forward),
            _ => self.allow(SHARED_WIDTH, |width: u32| width == 0).map(|()| 0)?,
        };
        Ok(())
    }

    fn window(&mut self) -> Result<Option<u32>, ErrorKind> {
        Ok(self.get("attention.sliding_window")?.filter(|&window| window > 0))
    }

    fn kv_heads(&mut self, config: &mut Config) -> Result<(), ErrorKind> {
        let mut of = |kind: Mixer| {
            let layers = (0..).zip(&config.mixers).filter_map(|(layer, &mixer)| (mixer == kind).then_some(layer));
            self.uniform("attention.head_count_kv", layers)
        };
        let (full, windowed) = (of(Mixer::Full)?, of(Mixer::Sliding)?);
        config.kv_heads = full.or(windowed).unwrap_or(config.heads);
        if let Some(sliding) = &mut config.sliding {
            sliding.kv_heads = windowed.unwrap_or(config.kv_heads);
        }
        Ok(())
    }

    fn gemma(&mut self, config: &mut Config, tensors: &Tensors) -> Result<(), ErrorKind> {
        config.logit_cap = self.get("final_logit_softcapping")?.filter(|&cap| cap != 0.0);
        let head_dim = self.get("attention.key_length_swa")?.unwrap_or(config.head_dim);
        self.allow("attention.value_length_swa", |width: u32| width == head_dim)?;
        let base = self.get("rope.freq_base_swa")?.unwrap_or(10_000.0);
        let rope = Rope::plain(base, self.get("rope.dimension_count_swa")?.unwrap_or(head_dim));
        let pattern = self.get("attention.sliding_window_pattern")?.unwrap_or(PerLayer::All(6));
        if let Some(window) = self.window()? {
            config.sliding = Some(Sliding { head_dim, rope, ..config.windowed(window) });
            arrange(config, Mixer::Sliding, pattern);
        }
        if self.family == Family::Gemma4 {
            config.layer_embedding = self.get("embedding_length_per_layer_input")?.unwrap_or(0);
            let first_full = config.mixers.iter().position(|&mixer| mixer == Mixer::Full);
            config.keys_as_values =
                first_full.is_some_and(|layer| !tensors.contains(&format!("blk.{layer}.attn_v.weight")));
        } else if config.layers == GEMMA3_27B_LAYERS {
            config.attention_scale = (config.heads as f32 / config.hidden as f32).sqrt();
        }
        Ok(())
    }

    fn recurrent(&mut self, config: &mut Config) -> Result<(), ErrorKind> {
        let (value_heads, width): (u32, u32) = (self.require("ssm.time_step_rank")?, self.require("ssm.inner_size")?);
        config.recurrent = Some(Recurrent {
            key_heads: self.require("ssm.group_count")?,
            key_dim: self.require("ssm.state_size")?,
            value_heads,
            value_dim: width / value_heads.max(1),
            taps: self.require("ssm.conv_kernel")?,
        });
        let period = PerLayer::All(self.get("full_attention_interval")?.unwrap_or(4));
        arrange(config, Mixer::Recurrent, self.get("attention.recurrent_layers")?.unwrap_or(period));
        // These share the pairs among time, height and width, which in a text all equal the position.
        self.get::<Vec<u32>>("rope.dimension_sections").map(drop)
    }
}

/// A pattern is the period of full attention, or says of each layer whether it has `mixer`.
fn arrange(config: &mut Config, mixer: Mixer, pattern: PerLayer) {
    match pattern {
        PerLayer::All(period) => config.alternate(mixer, period),
        PerLayer::Each(marks) => {
            let marks = marks.into_iter().take(config.layers as usize);
            config.mixers = marks.map(|mark| if mark == 0 { Mixer::Full } else { mixer }).collect();
        }
    }
}
