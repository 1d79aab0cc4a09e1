//! RoPE under llama.cpp's conventions: partly settings, partly tensors of factors.

use raddle_ir::Pairing;

use super::settings::Settings;
use crate::config::{Config, within};
use crate::error::ErrorKind;
use crate::family::Family;
use crate::rope::{Rope, RopeScaling, yarn_amplitude};
use crate::tensors::Tensors;

const FACTORS: &str = "rope_freqs.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const KIND: &str = "rope.scaling.type";

impl Settings<'_> {
    /// That of full attention.
    pub(super) fn rope(&mut self, config: &Config, tensors: &mut Tensors) -> Result<Rope, ErrorKind> {
        let width = self.get("rope.dimension_count")?.unwrap_or(config.head_dim);
        within("width of RoPE", width, config.head_dim)?;
        let mut rope = Rope::plain(self.get("rope.freq_base")?.unwrap_or(10_000.0), width);
        // The converter reorders the query and key rows of `llama` alone.
        if self.family == Family::Llama {
            rope.pairing = Pairing::Neighbours;
        }
        rope.amplitude = self.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
        // This one only describes how the model was trained.
        self.get::<bool>("rope.scaling.finetuned")?;

        // A factor without a type is linear, and a factor of 0 stands for none.
        let kind = self.get::<String>(KIND)?;
        let factor = self.get::<f32>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0 && kind.as_deref() != Some("none"));
        let original_context = self.get("rope.scaling.original_context_length")?.unwrap_or(config.context);
        let (has_factors, has_two_lists) = (tensors.contains(FACTORS), tensors.contains(LONG_FACTORS));
        let mut list = |name: &str| -> Result<Vec<f32>, ErrorKind> {
            let factors = tensors.take(name, &[width / 2])?.values()?;
            Ok(factors.into_iter().map(|own| own * factor.unwrap_or(1.0)).collect())
        };
        rope.scaling = match kind.as_deref() {
            Some("yarn") => {
                let factor = factor.unwrap_or(1.0);
                rope.amplitude *= self.yarn_amplitude(factor)?;
                let low_turns = self.get("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0);
                let high_turns = self.get("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0);
                RopeScaling::Yarn { factor, low_turns, high_turns, original_context: original_context as f32 }
            }
            None | Some("none" | "linear" | "longrope") if has_two_lists => {
                RopeScaling::Long { short: list(SHORT_FACTORS)?, long: list(LONG_FACTORS)?, original_context }
            }
            None | Some("none" | "linear") if has_factors => RopeScaling::PerPair(list(FACTORS)?),
            None | Some("none" | "linear") => factor.map_or(RopeScaling::None, RopeScaling::Linear),
            Some(_) => return Err(self.refusal(KIND)),
        };
        Ok(rope)
    }

    fn yarn_amplitude(&mut self, factor: f32) -> Result<f32, ErrorKind> {
        const CORRECTION: &str = "rope.scaling.yarn_attn_factor";
        self.allow("rope.scaling.yarn_ext_factor", |blend: f32| blend == 1.0 || blend < 0.0)?;
        self.allow("rope.scaling.yarn_truncate", |is_rounded: bool| is_rounded)?;
        self.allow("rope.scaling.yarn_log_multiplier", |multiplier: f32| multiplier == 0.0)?;
        // The converter writes both a factor for the usual amplitude and a replacement for it under one key. The two
        // can be told apart only where one restates that amplitude, or the other cancels it.
        let (usual, is_near) = (yarn_amplitude(factor, 1.0), |a: f32, b: f32| (a / b - 1.0).abs() < 1e-4);
        match self.get::<f32>(CORRECTION)? {
            Some(value) if is_near(value, usual.recip()) => Ok(1.0),
            Some(value) if !is_near(value, usual) => Err(self.refusal(CORRECTION)),
            _ => Ok(usual),
        }
    }
}
