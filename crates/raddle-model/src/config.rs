//! A model's architecture, as data.

use std::f32::consts::TAU;

use raddle_ir::Pairing;

use crate::error::ErrorKind;

/// The families that the decoder covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 1 to 3, SmolLM and their kin.
    Llama,
    /// Qwen 2 and 2.5: Llama with biases on queries, keys and values.
    Qwen2,
    /// Qwen 3: Llama with a norm on each query and key head.
    Qwen3,
}

impl Family {
    /// The name in both GGUF and `config.json`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
        }
    }

    pub(crate) fn named(name: &str) -> Result<Self, ErrorKind> {
        let known = [Self::Llama, Self::Qwen2, Self::Qwen3].into_iter().find(|family| family.name() == name);
        known.ok_or_else(|| ErrorKind::UnknownArchitecture(name.to_owned()))
    }

    pub(crate) fn has_qkv_bias(self) -> bool {
        self == Self::Qwen2
    }

    pub(crate) fn has_qk_norm(self) -> bool {
        self == Self::Qwen3
    }
}

/// Everything but the weights that decides what a model computes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The architecture.
    pub family: Family,
    /// The number of layers.
    pub layers: u32,
    /// The width of the residual stream.
    pub hidden: u32,
    /// The inner width of the feed-forward block.
    pub feed_forward: u32,
    /// The number of query heads.
    pub heads: u32,
    /// The number of key and value heads.
    pub kv_heads: u32,
    /// The width of one head.
    pub head_dim: u32,
    /// The number of logits, which padding may make larger than the tokenizer's vocabulary.
    pub vocab: u32,
    /// The longest sequence that the model was trained for.
    pub context: u32,
    /// What every RMS norm adds to the mean square.
    pub norm_epsilon: f32,
    /// Whether the embedding is also the output matrix.
    pub tied_embedding: bool,
    /// The rotary position embedding.
    pub rope: Rope,
}

/// A rotary position embedding over whole heads.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Before scaling, pair `i` of `n` turns by `base ^ (-i / n)` per position.
    pub base: f32,
    /// Which elements of a head turn together.
    pub pairing: Pairing,
    /// How the frequencies are lowered for a longer context.
    pub scaling: RopeScaling,
}

/// How RoPE's frequencies are lowered.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// All are divided by one factor.
    Linear(f32),
    /// Each is divided by its own factor, which is how GGUF stores Llama 3's scaling.
    PerPair(Vec<f32>),
    /// Slow pairs are divided by `factor`, fast ones are kept, and those between are blended.
    Llama3 {
        /// The divisor of the slow pairs.
        factor: f32,
        /// A pair is slow if it makes fewer turns than this over the original context.
        low_turns: f32,
        /// A pair is fast if it makes more turns than this.
        high_turns: f32,
        /// The context before it was extended.
        original_context: f32,
    },
}

impl Config {
    /// The widest head that is accepted. It bounds what a file can make the reader allocate.
    const MAX_HEAD_DIM: u32 = 1024;

    /// The angle by which each pair of a head turns per position, in the single precision that models are trained with.
    pub fn rope_frequencies(&self) -> Vec<f32> {
        let pairs = self.head_dim / 2;
        let frequency = |pair: u32| {
            let plain = self.rope.base.powf(pair as f32 / pairs as f32).recip();
            match self.rope.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear(factor) => plain / factor,
                RopeScaling::PerPair(ref factors) => plain / factors[pair as usize],
                RopeScaling::Llama3 { factor, low_turns, high_turns, original_context } => {
                    let turns = original_context * plain / TAU;
                    let kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0.0, 1.0);
                    (1.0 - kept) * plain / factor + kept * plain
                }
            }
        };
        (0..pairs).map(frequency).collect()
    }

    /// Refuses settings that describe no model.
    pub(crate) fn checked(self) -> Result<Self, ErrorKind> {
        let Self { layers, hidden, feed_forward, heads, kv_heads, head_dim, vocab, context, norm_epsilon, .. } = self;
        let sizes = [
            ("number of layers", layers),
            ("hidden size", hidden),
            ("feed-forward size", feed_forward),
            ("number of heads", heads),
            ("number of KV heads", kv_heads),
            ("head size", head_dim),
            ("vocabulary size", vocab),
            ("context length", context),
        ];
        let fault = if let Some((name, _)) = sizes.iter().find(|(_, size)| *size == 0) {
            format!("the {name} is 0")
        } else if heads % kv_heads != 0 || heads.checked_mul(head_dim).is_none() {
            format!("{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
        } else if head_dim % 2 != 0 || head_dim > Self::MAX_HEAD_DIM {
            format!("the head size is {head_dim}, but must be even and at most {}", Self::MAX_HEAD_DIM)
        } else if !(0.0..f32::INFINITY).contains(&norm_epsilon) {
            format!("the norms' epsilon is {norm_epsilon}")
        } else if !self.rope_frequencies().iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
            format!("{:?} gives frequencies that are not positive and finite", self.rope)
        } else {
            return Ok(self);
        };
        Err(ErrorKind::Malformed(fault))
    }
}
