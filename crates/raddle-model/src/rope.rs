//! Rotary position embeddings, and the ways to stretch them over a longer context.

use std::f32::consts::TAU;

use raddle_ir::Pairing;

/// A rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Before scaling, pair `i` of `n` turns by `base ^ (-i / n)` per position.
    pub base: f32,
    /// How many of a head's first elements turn. None do where positions are learned.
    pub width: u32,
    /// Which of them turn together.
    pub pairing: Pairing,
    /// How the frequencies are lowered for a longer context.
    pub scaling: RopeScaling,
    /// Multiplies the elements that turn, in both queries and keys.
    pub amplitude: f32,
}

/// How RoPE's frequencies are lowered.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// All are divided by one factor.
    Linear(f32),
    /// Each is divided by its own factor. GGUF stores Llama 3's scaling so, and Gemma 4 stops most pairs that way.
    PerPair(Vec<f32>),
    /// Slow pairs are divided by `factor`, fast ones are kept, and those between are blended by their speed.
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
    /// As [`Llama3`](Self::Llama3), but blended by the pair's number, between limits rounded outwards to whole pairs.
    Yarn {
        /// The divisor of the slow pairs.
        factor: f32,
        /// A pair is slow if it makes fewer turns than this over the original context.
        low_turns: f32,
        /// A pair is fast if it makes more turns than this.
        high_turns: f32,
        /// The context before it was extended.
        original_context: f32,
    },
    /// LongRoPE: each is divided by its own factor, from one of two lists.
    Long {
        /// The factors up to the original context.
        short: Vec<f32>,
        /// The factors where sequences can grow past it. They then apply from the first position on.
        long: Vec<f32>,
        /// The context before it was extended.
        original_context: u32,
    },
}

impl Rope {
    /// Unscaled, with the pairs of `transformers`.
    pub(crate) fn plain(base: f32, width: u32) -> Self {
        Self { base, width, pairing: Pairing::Halves, scaling: RopeScaling::None, amplitude: 1.0 }
    }

    /// The angle by which each pair turns per position, where sequences can reach `context` tokens. It is computed in
    /// the single precision that models are trained with.
    pub fn frequencies(&self, context: u32) -> Vec<f32> {
        let pairs = (self.width / 2) as f32;
        let frequency = |pair: usize| {
            let plain = self.base.powf(pair as f32 / pairs).recip();
            let blend = |factor: f32, kept: f32| {
                let kept = kept.clamp(0.0, 1.0);
                (1.0 - kept) * plain / factor + kept * plain
            };
            // A list that is too short gives NaN, which `fault` refuses.
            let divide = |factors: &[f32]| factors.get(pair).map_or(f32::NAN, |factor| plain / factor);
            match self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear(factor) => plain / factor,
                RopeScaling::PerPair(ref factors) => divide(factors),
                RopeScaling::Llama3 { factor, low_turns, high_turns, original_context } => {
                    blend(factor, (original_context * plain / TAU - low_turns) / (high_turns - low_turns))
                }
                RopeScaling::Yarn { factor, low_turns, high_turns, original_context } => {
                    let pair_with = |turns: f32| pairs * (original_context / (turns * TAU)).log(self.base);
                    let first = pair_with(high_turns).floor().max(0.0);
                    let last = pair_with(low_turns).ceil().min(2.0 * pairs - 1.0);
                    blend(factor, 1.0 - (pair as f32 - first) / (last - first).max(0.001))
                }
                RopeScaling::Long { ref short, ref long, original_context } => {
                    divide(if context > original_context { long } else { short })
                }
            }
        };
        (0..self.width as usize / 2).map(frequency).collect()
    }

    /// What is wrong with it, for heads of `head_dim`.
    pub(crate) fn fault(&self, head_dim: u32) -> Option<String> {
        let Self { base, width, amplitude, .. } = *self;
        let is_sound = |context| self.frequencies(context).iter().all(|turn| (0.0..f32::INFINITY).contains(turn));
        if width % 2 != 0 || width > head_dim {
            Some(format!("RoPE cannot turn {width} elements of a head of {head_dim}"))
        } else if !(base.is_normal() && amplitude.is_normal() && amplitude > 0.0 && is_sound(0) && is_sound(u32::MAX)) {
            Some(format!("RoPE with base {base}, amplitude {amplitude} and its scaling gives no usable angles"))
        } else {
            None
        }
    }
}

/// The amplitude that YaRN pairs with a factor. Its default `steepness` is 1.
pub(crate) fn yarn_amplitude(factor: f32, steepness: f32) -> f32 {
    1.0 + 0.1 * steepness * factor.max(1.0).ln()
}
