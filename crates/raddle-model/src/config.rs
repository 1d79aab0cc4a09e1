//! A model's architecture, as data.

use raddle_ir::{Activation, Weighting};

use crate::error::ErrorKind;
use crate::family::Family;
use crate::rope::Rope;

// These bound what a file can make the reader allocate, and keep products of sizes within 32 bits. Each is several
// times the largest in a real model.
pub(crate) const MAX_LAYERS: u32 = 1 << 10;
pub(crate) const MAX_HEAD_DIM: u32 = 1 << 10;
const MAX_HEADS: u32 = 1 << 10;
const MAX_WIDTH: u32 = 1 << 18;
const MAX_EXPERTS: u32 = 1 << 12;
const MAX_TAPS: u32 = 16;
const MAX_VOCAB: u32 = 1 << 22;

/// Everything but the weights that decides what a model computes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The architecture.
    pub family: Family,
    /// The number of layers.
    pub layers: u32,
    /// How each layer lets tokens see earlier ones.
    pub mixers: Vec<Mixer>,
    /// The width of the residual stream.
    pub hidden: u32,
    /// The inner width of the feed-forward block that every token goes through; 0 where there are only experts.
    pub feed_forward: u32,
    /// The function in feed-forward blocks and experts.
    pub activation: Activation,
    /// The experts of each layer.
    pub experts: Option<Experts>,
    /// The number of query heads.
    pub heads: u32,
    /// The number of key and value heads under [`Mixer::Full`].
    pub kv_heads: u32,
    /// The width of one head there.
    pub head_dim: u32,
    /// The rotary position embedding there.
    pub rope: Rope,
    /// The same under [`Mixer::Sliding`].
    pub sliding: Option<Sliding>,
    /// The sizes under [`Mixer::Recurrent`].
    pub recurrent: Option<Recurrent>,
    /// Multiplies each `query · key`.
    pub attention_scale: f32,
    /// Whether the values of full attention come from the key matrix.
    pub keys_as_values: bool,
    /// How many of the last layers have no keys and values, and use those of the last earlier layer of their kind.
    pub sharing_layers: u32,
    /// The inner width of those layers' feed-forward blocks.
    pub sharing_feed_forward: u32,
    /// The width of the embedding that each layer has of its own; mostly 0.
    pub layer_embedding: u32,
    /// The number of logits, which padding may make larger than the tokenizer's vocabulary.
    pub vocab: u32,
    /// The longest sequence that the model was trained for.
    pub context: u32,
    /// What every norm adds to the mean square.
    pub norm_epsilon: f32,
    /// Whether the embedding is also the output matrix.
    pub tied_embedding: bool,
    /// The size that logits are squeezed under.
    pub logit_cap: Option<f32>,
    /// Tokens that the model's publisher rules out, such as those that close an image. Their logits are hugely negative.
    pub suppressed: Vec<u32>,
}

/// How a layer lets tokens see earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mixer {
    /// Attention over the whole sequence.
    Full,
    /// Attention over a window.
    Sliding,
    /// A state of fixed size, updated by the gated delta rule.
    Recurrent,
}

/// Attention over a window.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sliding {
    /// How many positions a token sees, its own included.
    pub window: u32,
    /// The number of key and value heads.
    pub kv_heads: u32,
    /// The width of one head.
    pub head_dim: u32,
    /// The rotary position embedding.
    pub rope: Rope,
}

/// The sizes of a gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recurrent {
    /// The number of query heads, and of key heads.
    pub key_heads: u32,
    /// The width of each.
    pub key_dim: u32,
    /// The number of value heads.
    pub value_heads: u32,
    /// The width of each.
    pub value_dim: u32,
    /// The positions that the convolution in front spans.
    pub taps: u32,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// The experts in a layer.
    pub count: u32,
    /// How many of them each token uses.
    pub used: u32,
    /// The inner width of each.
    pub width: u32,
    /// How their results are weighted.
    pub weighting: Weighting,
}

/// The sizes that every family has.
pub(crate) struct Sizes {
    pub layers: u32,
    pub hidden: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub vocab: u32,
    pub context: u32,
    pub norm_epsilon: f32,
}

impl Config {
    /// A model with full attention throughout and nothing special, for a reader to complete.
    pub(crate) fn plain(family: Family, sizes: Sizes) -> Result<Self, ErrorKind> {
        let Sizes { layers, hidden, heads, kv_heads, head_dim, vocab, context, norm_epsilon } = sizes;
        within("number of layers", layers, MAX_LAYERS)?;
        within("head size", head_dim, MAX_HEAD_DIM)?;
        Ok(Self {
            family,
            layers,
            mixers: vec![Mixer::Full; layers as usize],
            hidden,
            feed_forward: 0,
            activation: family.traits().activation,
            experts: None,
            heads,
            kv_heads,
            head_dim,
            rope: Rope::plain(10_000.0, 0),
            sliding: None,
            recurrent: None,
            attention_scale: if family == Family::Gemma4 { 1.0 } else { (head_dim as f32).sqrt().recip() },
            keys_as_values: false,
            sharing_layers: 0,
            sharing_feed_forward: 0,
            layer_embedding: 0,
            vocab,
            context,
            norm_epsilon,
            tied_embedding: false,
            logit_cap: None,
            suppressed: Vec::new(),
        })
    }

    /// The angle by which each pair of a head turns per position under full attention, at the trained context.
    pub fn rope_frequencies(&self) -> Vec<f32> {
        self.rope.frequencies(self.context)
    }

    /// The most tokens that a sequence can have at all, for a model that has learned an embedding for each position.
    pub fn position_limit(&self) -> Option<u32> {
        (self.family == Family::Gpt2).then_some(self.context)
    }

    /// `mixer` in all layers but each `period`th, which has full attention.
    pub(crate) fn alternate(&mut self, mixer: Mixer, period: u32) {
        let choose = |layer: u32| if layer.is_multiple_of(period) { Mixer::Full } else { mixer };
        self.mixers = (1..=self.layers).map(choose).collect();
    }

    /// The heads and the rotation of full attention, over a window.
    pub(crate) fn windowed(&self, window: u32) -> Sliding {
        Sliding { window, kv_heads: self.kv_heads, head_dim: self.head_dim, rope: self.rope.clone() }
    }

    /// The KV heads and their width in a layer with attention.
    pub(crate) fn heads_of(&self, mixer: Mixer) -> (u32, u32) {
        let sliding = self.sliding.as_ref().filter(|_| mixer == Mixer::Sliding);
        sliding.map_or((self.kv_heads, self.head_dim), |sliding| (sliding.kv_heads, sliding.head_dim))
    }

    /// Refuses settings that describe no model.
    pub(crate) fn checked(self) -> Result<Self, ErrorKind> {
        self.sizes().into_iter().try_for_each(|(name, size, limit)| within(name, size, limit))?;
        self.fault().map_or(Ok(self), |fault| Err(ErrorKind::Malformed(fault)))
    }

    /// Each size that the model uses, with its limit.
    fn sizes(&self) -> Vec<(&'static str, u32, u32)> {
        let mut sizes = vec![
            ("hidden size", self.hidden, MAX_WIDTH),
            ("number of heads", self.heads, MAX_HEADS),
            ("number of KV heads", self.kv_heads, MAX_HEADS),
            ("head size", self.head_dim, MAX_HEAD_DIM),
            ("vocabulary size", self.vocab, MAX_VOCAB),
            ("context length", self.context, u32::MAX),
        ];
        if self.experts.is_none() || matches!(self.family, Family::Qwen35Moe | Family::Gemma4) {
            sizes.push(("feed-forward size", self.feed_forward, MAX_WIDTH));
        }
        if self.sharing_layers > 0 {
            sizes.push(("number of layers that share keys", self.sharing_layers, self.layers - 1));
            sizes.push(("feed-forward size", self.sharing_feed_forward, MAX_WIDTH));
        }
        if self.layer_embedding > 0 {
            sizes.push(("size of each layer's embedding", self.layer_embedding, MAX_WIDTH));
        }
        if let Some(Experts { count, used, width, .. }) = self.experts {
            sizes.push(("number of experts", count, MAX_EXPERTS));
            sizes.push(("number of experts for each token", used, count));
            sizes.push(("size of an expert", width, MAX_WIDTH));
        }
        if let Some(Sliding { window, kv_heads, head_dim, .. }) = self.sliding {
            sizes.push(("sliding window", window, u32::MAX));
            sizes.push(("number of KV heads", kv_heads, MAX_HEADS));
            sizes.push(("head size", head_dim, MAX_HEAD_DIM));
        }
        if let Some(Recurrent { key_heads, key_dim, value_heads, value_dim, taps }) = self.recurrent {
            sizes.extend([key_heads, value_heads].map(|heads| ("number of recurrent heads", heads, MAX_HEADS)));
            sizes.extend([key_dim, value_dim].map(|width| ("size of a recurrent head", width, MAX_HEAD_DIM)));
            sizes.push(("reach of the convolution", taps.saturating_sub(1), MAX_TAPS - 1));
        }
        sizes
    }

    /// What is wrong between sizes that are each within their limits.
    fn fault(&self) -> Option<String> {
        let Self { layers, heads, norm_epsilon, attention_scale, .. } = *self;
        let is_described = |mixer: &Mixer| match mixer {
            Mixer::Full => true,
            Mixer::Sliding => self.sliding.is_some(),
            Mixer::Recurrent => self.recurrent.is_some(),
        };
        if self.mixers.len() != layers as usize || !self.mixers.iter().all(is_described) {
            return Some(format!("the kinds of its {layers} layers are not all described"));
        }
        let (owning, sharing) = self.mixers.split_at((layers - self.sharing_layers) as usize);
        let mut groups = vec![(heads, self.kv_heads)];
        groups.extend(self.sliding.as_ref().map(|sliding| (heads, sliding.kv_heads)));
        groups.extend(self.recurrent.map(|recurrent| (recurrent.value_heads, recurrent.key_heads)));
        let is_positive = |value: f32| value.is_normal() && value > 0.0;
        if let Some((heads, shared)) = groups.into_iter().find(|(heads, shared)| heads % shared != 0) {
            Some(format!("{heads} heads cannot share {shared} key heads"))
        } else if !sharing.iter().all(|mixer| owning.contains(mixer)) {
            Some("a layer shares the keys of an earlier one of its kind, and there is none".to_owned())
        } else if !(0.0..f32::INFINITY).contains(&norm_epsilon) {
            Some(format!("the norms' epsilon is {norm_epsilon}"))
        } else if !is_positive(attention_scale) {
            Some(format!("the scale of attention is {attention_scale}"))
        } else if let Some(cap) = self.logit_cap.filter(|&cap| !is_positive(cap)) {
            Some(format!("the cap on the logits is {cap}"))
        } else {
            let sliding = || self.sliding.as_ref().and_then(|sliding| sliding.rope.fault(sliding.head_dim));
            self.rope.fault(self.head_dim).or_else(sliding)
        }
    }
}

pub(crate) fn within(name: &str, size: u32, limit: u32) -> Result<(), ErrorKind> {
    match size {
        0 => Err(ErrorKind::Malformed(format!("the {name} is 0"))),
        _ if size > limit => Err(ErrorKind::Malformed(format!("the {name} is {size}, and the limit is {limit}"))),
        _ => Ok(()),
    }
}
