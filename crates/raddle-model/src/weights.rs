//! Which tensors the decoder needs, what each format calls them, and their shapes.

use crate::config::Config;
use crate::error::ErrorKind;
use crate::tensors::{Stored, Tensors};

/// A format's names for the weights, without `.weight` or `.bias`. Those in a layer follow `{layer}.{index}.`.
pub(crate) struct Names {
    pub embedding: &'static str,
    pub layer: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_output: &'static str,
    pub ffn_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub output_norm: &'static str,
    pub output: &'static str,
}

#[derive(Debug)]
pub(crate) struct Weights {
    pub embedding: Stored,
    pub layers: Vec<Layer>,
    pub output_norm: Stored,
    /// `None` where the embedding is tied.
    pub output: Option<Stored>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_norm: Stored,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub query_norm: Option<Stored>,
    pub key_norm: Option<Stored>,
    pub attention_output: Linear,
    pub ffn_norm: Stored,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Debug)]
pub(crate) struct Linear {
    pub matrix: Stored,
    pub bias: Option<Stored>,
}

impl Weights {
    /// Gives every tensor its role.
    pub fn claim(mut tensors: Tensors, names: &Names, config: &Config) -> Result<Self, ErrorKind> {
        let &Config { hidden, vocab, .. } = config;
        let embedding = tensors.take(&format!("{}.weight", names.embedding), &[vocab, hidden])?;
        let layers = (0..config.layers).map(|index| Layer::claim(&mut tensors, names, config, index));
        let layers = layers.collect::<Result<_, _>>()?;
        let mut weight = |name: &str, shape: &[u32]| tensors.take(&format!("{name}.weight"), shape);
        let output_norm = weight(names.output_norm, &[hidden])?;
        let output = (!config.tied_embedding).then(|| weight(names.output, &[vocab, hidden])).transpose()?;
        tensors.finish()?;
        Ok(Self { embedding, layers, output_norm, output })
    }
}

impl Layer {
    fn claim(tensors: &mut Tensors, names: &Names, config: &Config, index: u32) -> Result<Self, ErrorKind> {
        let &Config { family, hidden, feed_forward, head_dim, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let mut layer = Scope { tensors, prefix: format!("{}.{index}", names.layer) };
        let projection = if family.has_qkv_bias() { Scope::biased } else { Scope::linear };
        Ok(Self {
            attention_norm: layer.norm(names.attention_norm, hidden)?,
            query: projection(&mut layer, names.query, queries, hidden)?,
            key: projection(&mut layer, names.key, keys, hidden)?,
            value: projection(&mut layer, names.value, keys, hidden)?,
            query_norm: family.has_qk_norm().then(|| layer.norm(names.query_norm, head_dim)).transpose()?,
            key_norm: family.has_qk_norm().then(|| layer.norm(names.key_norm, head_dim)).transpose()?,
            attention_output: layer.linear(names.attention_output, hidden, queries)?,
            ffn_norm: layer.norm(names.ffn_norm, hidden)?,
            gate: layer.linear(names.gate, feed_forward, hidden)?,
            up: layer.linear(names.up, feed_forward, hidden)?,
            down: layer.linear(names.down, hidden, feed_forward)?,
        })
    }
}

/// The tensors under one name prefix.
struct Scope<'a> {
    tensors: &'a mut Tensors,
    prefix: String,
}

impl Scope<'_> {
    fn norm(&mut self, name: &str, width: u32) -> Result<Stored, ErrorKind> {
        self.tensors.take(&format!("{}.{name}.weight", self.prefix), &[width])
    }

    fn linear(&mut self, name: &str, outputs: u32, inputs: u32) -> Result<Linear, ErrorKind> {
        let matrix = self.tensors.take(&format!("{}.{name}.weight", self.prefix), &[outputs, inputs])?;
        Ok(Linear { matrix, bias: None })
    }

    fn biased(&mut self, name: &str, outputs: u32, inputs: u32) -> Result<Linear, ErrorKind> {
        let Linear { matrix, .. } = self.linear(name, outputs, inputs)?;
        Ok(Linear { matrix, bias: Some(self.tensors.take(&format!("{}.{name}.bias", self.prefix), &[outputs])?) })
    }
}
