//! RoPE under the conventions of `transformers`.

use super::settings::Settings;
use crate::config::{MAX_HEAD_DIM, within};
use crate::error::ErrorKind;
use crate::family::Family;
use crate::rope::{Rope, RopeScaling, yarn_amplitude};

impl Settings {
    /// The RoPE of the layers of one type. Version 4 of `transformers` writes `rope_theta` and `rope_scaling`, and
    /// version 5 both in `rope_parameters`: once, or for Gemma under each type of layer.
    pub(super) fn rope(&self, family: Family, layer_type: &str, head_dim: u32) -> Result<Rope, ErrorKind> {
        within("head size", head_dim, MAX_HEAD_DIM)?;
        let mut own: Self = self.get("rope_parameters")?.unwrap_or_default();
        let is_gemma = matches!(family, Family::Gemma3 | Family::Gemma4);
        let is_local = is_gemma && layer_type == "sliding_attention";
        if family == Family::Gemma4 {
            own = own.require(layer_type)?;
        } else if is_gemma {
            own = own.get(layer_type)?.unwrap_or_default();
        }
        if !is_local && let Some(scaling) = self.get::<Self>("rope_scaling")? {
            own.0.remove("rope_type");
            own.0.extend(scaling.0);
        }
        let outer_base = self.get(if is_local { "rope_local_base_freq" } else { "rope_theta" })?;
        let base = own.get("rope_theta")?.or(outer_base).unwrap_or(10_000.0);
        let share: f64 = own.get("partial_rotary_factor")?.or(self.get("partial_rotary_factor")?).unwrap_or(1.0);
        let width = (f64::from(head_dim) * share) as u32;
        within("width of RoPE", width, head_dim)?;

        let context: f32 = self.require("max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let original_context = self.get(original)?.or(own.get(original)?).unwrap_or(context);
        let factor = own.get("factor")?.unwrap_or(context / original_context);
        let mut rope = Rope::plain(base, width);
        rope.scaling = match (own.any::<String>(&["rope_type", "type"])?.as_deref(), family) {
            (None | Some("default"), _) => RopeScaling::None,
            (Some("linear"), _) => RopeScaling::Linear(own.require("factor")?),
            (Some("llama3"), _) => RopeScaling::Llama3 {
                factor: own.require("factor")?,
                low_turns: own.require("low_freq_factor")?,
                high_turns: own.require("high_freq_factor")?,
                original_context,
            },
            // The first Phi-3 files have two other names for it.
            (Some("longrope"), _) | (Some("su" | "yarn"), Family::Phi3) => {
                let usual = (1.0 + factor.max(1.0).log(original_context)).sqrt();
                rope.amplitude = own.get("attention_factor")?.unwrap_or(usual);
                let (short, long) = (own.require("short_factor")?, own.require("long_factor")?);
                RopeScaling::Long { short, long, original_context: original_context as u32 }
            }
            (Some("yarn"), _) => {
                own.allow("truncate", |is_rounded: bool| is_rounded)?;
                rope.amplitude = own.yarn_amplitude(factor)?;
                let low_turns = own.nonzero("beta_slow")?.unwrap_or(1.0);
                let high_turns = own.nonzero("beta_fast")?.unwrap_or(32.0);
                RopeScaling::Yarn { factor, low_turns, high_turns, original_context }
            }
            // Pairs span the whole head, and only the first share of them turn.
            (Some("proportional"), _) => {
                let factor = own.get("factor")?.unwrap_or(1.0);
                rope.width = head_dim;
                let factors = (0..head_dim / 2).map(|pair| if pair < width / 2 { factor } else { f32::INFINITY });
                RopeScaling::PerPair(factors.collect())
            }
            (Some(other), _) => return Err(ErrorKind::unsupported("rope_type", other)),
        };
        Ok(rope)
    }

    fn yarn_amplitude(&self, factor: f32) -> Result<f32, ErrorKind> {
        let usual = match (self.nonzero("mscale")?, self.nonzero("mscale_all_dim")?) {
            (Some(turning), Some(all)) => yarn_amplitude(factor, turning) / yarn_amplitude(factor, all),
            _ => yarn_amplitude(factor, 1.0),
        };
        // DeepSeek's distillation into Qwen 3 cancels the usual amplitude with `attn_factor`.
        Ok(self.get("attention_factor")?.unwrap_or(usual * self.get("attn_factor")?.unwrap_or(1.0)))
    }

    fn nonzero(&self, key: &str) -> Result<Option<f32>, ErrorKind> {
        Ok(self.get(key)?.filter(|&value| value != 0.0))
    }
}
