//! The weights of attention and of the gated DeltaNet.

use raddle_ir::Sharing;

use super::{Format, Linear, Matrix, Norm, Role, Scope};
use crate::config::{Config, Mixer, Recurrent};
use crate::error::ErrorKind;
use crate::family::Family;

/// All of a mixer but its output matrix.
#[derive(Debug)]
pub(crate) enum MixerWeights {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

#[derive(Debug)]
pub(crate) struct Attention {
    pub kind: Mixer,
    pub query: Linear,
    pub query_norm: Option<Norm>,
    /// Its sigmoid multiplies the heads.
    pub gate: Option<Linear>,
    /// `None` where the layer reads an earlier one's pool.
    pub memory: Option<Memory>,
}

/// What makes keys and values.
#[derive(Debug)]
pub(crate) struct Memory {
    pub key: Linear,
    pub key_norm: Option<Norm>,
    /// `None` where the key matrix serves for both.
    pub value: Option<Linear>,
    pub value_norm: Option<Norm>,
}

#[derive(Debug)]
pub(crate) struct DeltaNet {
    pub sizes: Recurrent,
    pub sharing: Sharing,
    pub qkv: Linear,
    pub gate: Linear,
    pub step: Linear,
    pub strength: Linear,
    /// A row for each position, the oldest first.
    pub taps: Matrix,
    /// The two rows that [`raddle_ir::DeltaRule`] describes.
    pub rates: Matrix,
    pub norm: Norm,
}

impl Scope<'_> {
    /// A layer's mixer, and its output matrix.
    pub(super) fn mixer(&mut self, layer: u32) -> Result<(MixerWeights, Linear), ErrorKind> {
        let (&Config { hidden, heads, .. }, kind) = (self.config, self.config.mixers[layer as usize]);
        Ok(match self.config.recurrent.filter(|_| kind == Mixer::Recurrent) {
            Some(sizes) => (
                MixerWeights::DeltaNet(Box::new(self.delta_net(sizes)?)),
                self.linear(Role::DeltaOutput, hidden, sizes.value_heads * sizes.value_dim)?,
            ),
            None => (
                MixerWeights::Attention(Box::new(self.attention(layer, kind)?)),
                self.linear(Role::AttentionOutput, hidden, heads * self.config.heads_of(kind).1)?,
            ),
        })
    }

    fn attention(&mut self, layer: u32, kind: Mixer) -> Result<Attention, ErrorKind> {
        let &Config { family, hidden, heads, layers, sharing_layers, keys_as_values, .. } = self.config;
        let (traits, (kv_heads, head_dim)) = (family.traits(), self.config.heads_of(kind));
        let queries = heads * head_dim * if traits.has_attention_gate { 2 } else { 1 };
        let (keys, is_sharing) = (kv_heads * head_dim, layer >= layers - sharing_layers);
        let (query, key, value) = if self.has(Role::Qkv) {
            let rows = queries + 2 * keys;
            let all = self.linear(Role::Qkv, rows, hidden)?;
            let (key, value) = (all.part("k", queries..rows - keys, rows), all.part("v", rows - keys..rows, rows));
            (all.part("q", 0..queries, rows), Some(key).filter(|_| !is_sharing), Some(value))
        } else {
            let has_value = !(is_sharing || keys_as_values && kind == Mixer::Full);
            let query = self.linear(Role::Query, queries, hidden)?;
            let key = (!is_sharing).then(|| self.linear(Role::Key, keys, hidden)).transpose()?;
            (query, key, has_value.then(|| self.linear(Role::Value, keys, hidden)).transpose()?)
        };
        // Each head's gate follows its query.
        let half = |label: &str, start: u32| query.part(label, start..start + head_dim, 2 * head_dim);
        let (query, gate) =
            if traits.has_attention_gate { (half("q", 0), Some(half("gate", head_dim))) } else { (query, None) };

        let mut head_norm = |role: Role| traits.has_head_norms.then(|| self.norm(role, head_dim)).transpose();
        let query_norm = head_norm(Role::QueryNorm)?;
        let Some(key) = key else {
            [Role::Key, Role::Value, Role::KeyNorm].into_iter().for_each(|role| self.discard(role));
            return Ok(Attention { kind, query, query_norm, gate, memory: None });
        };
        let key_norm = head_norm(Role::KeyNorm)?;
        let ones = || Matrix::vector(format!("{}:norm", self.stem(Role::Value)), vec![1.0; head_dim as usize]);
        let value_norm = (family == Family::Gemma4).then(|| Norm { weight: ones(), bias: None });
        Ok(Attention { kind, query, query_norm, gate, memory: Some(Memory { key, key_norm, value, value_norm }) })
    }

    fn delta_net(&mut self, sizes: Recurrent) -> Result<DeltaNet, ErrorKind> {
        let (Recurrent { key_heads, key_dim, value_heads, value_dim, taps }, hidden) = (sizes, self.config.hidden);
        let channels = 2 * key_heads * key_dim + value_heads * value_dim;
        // llama.cpp's converter reorders the value heads, and stores the decay where `transformers` has its logarithm.
        let is_gguf = matches!(self.format, Format::Gguf);
        let decay = self.parameter(Role::DeltaDecay, &[value_heads])?;
        let mut rates = Vec::from_iter(decay.into_iter().map(|a| if is_gguf { a } else { -a.exp() }));
        rates.extend(self.parameter(Role::DeltaStepBias, &[value_heads])?);
        let by_channel = self.parameter(Role::DeltaTaps, &[channels, taps])?;
        let by_tap = (0..taps as usize).flat_map(|tap| by_channel[tap..].iter().step_by(taps as usize).copied());
        Ok(DeltaNet {
            sizes,
            sharing: if is_gguf { Sharing::Cyclic } else { Sharing::Neighbours },
            qkv: self.linear(Role::DeltaQkv, channels, hidden)?,
            gate: self.linear(Role::DeltaGate, value_heads * value_dim, hidden)?,
            step: self.linear(Role::DeltaStep, value_heads, hidden)?,
            strength: self.linear(Role::DeltaStrength, value_heads, hidden)?,
            taps: Matrix::floats(self.stem(Role::DeltaTaps), channels, by_tap.collect()),
            rates: Matrix::floats(self.stem(Role::DeltaDecay), value_heads, rates),
            norm: Norm { weight: self.scaled_vector(Role::DeltaNorm, value_dim, 1.0)?, bias: None },
        })
    }
}
