//! The weights that the decoder needs, claimed from a file's tensors.

mod feed_forward;
mod gptq;
mod matrix;
mod mixer;
mod names;
mod scope;

pub(crate) use self::feed_forward::{Dense, Routed};
pub(crate) use self::gptq::{Gptq, Zeros};
pub(crate) use self::matrix::{Linear, Matrix};
pub(crate) use self::mixer::{Attention, DeltaNet, MixerWeights};
pub(crate) use self::names::Role;
pub(crate) use self::scope::Format;
use self::scope::Scope;
use crate::config::Config;
use crate::error::ErrorKind;
use crate::family::{Block, Family};
use crate::tensors::Tensors;

#[derive(Debug)]
pub(crate) struct Weights {
    pub embedding: Matrix,
    pub positions: Option<Matrix>,
    pub layer_embeddings: Option<LayerEmbeddings>,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
    /// `None` where the embedding is tied.
    pub output: Option<Linear>,
}

/// An RMS norm, or with a bias a layer norm.
#[derive(Debug)]
pub(crate) struct Norm {
    pub weight: Matrix,
    pub bias: Option<Matrix>,
}

/// The source of all the layers' own embeddings, side by side.
#[derive(Debug)]
pub(crate) struct LayerEmbeddings {
    pub table: Matrix,
    /// From the main embedding.
    pub projection: Linear,
    pub norm: Norm,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub mixer_norm: Norm,
    pub mixer: MixerWeights,
    pub mixer_output: Linear,
    pub after_mixer: Option<Norm>,
    /// `None` where the feed-forward block reads what the mixer reads.
    pub ffn_norm: Option<Norm>,
    /// A layer has at least one of these two.
    pub dense: Option<Dense>,
    pub routed: Option<Routed>,
    pub after_ffn: Option<Norm>,
    pub embedding: Option<EmbeddingGate>,
    /// Multiplies the residual stream.
    pub scale: Option<Matrix>,
}

/// How a layer takes in its own embedding.
#[derive(Debug)]
pub(crate) struct EmbeddingGate {
    pub gate: Linear,
    pub projection: Linear,
    pub norm: Norm,
}

impl Weights {
    /// Gives every tensor its role. The settings have been checked, so no product of sizes overflows.
    pub fn claim(mut tensors: Tensors, format: Format, config: &Config) -> Result<Self, ErrorKind> {
        let &Config { hidden, vocab, .. } = config;
        let mut scope = Scope { tensors: &mut tensors, config, format, layer: None };
        let embedding = scope.table(Role::Embedding, vocab, hidden)?;
        let positions = config.position_limit().map(|rows| scope.table(Role::Positions, rows, hidden)).transpose()?;
        let layer_embeddings = (config.layer_embedding > 0).then(|| scope.layer_embeddings()).transpose()?;
        let output_norm = scope.norm(Role::OutputNorm, hidden)?;
        let output = (!config.tied_embedding).then(|| scope.linear(Role::Output, vocab, hidden)).transpose()?;
        let layer = |index: u32| Scope { tensors: &mut tensors, config, format, layer: Some(index) }.layer(index);
        let layers = (0..config.layers).map(layer).collect::<Result<_, _>>()?;
        tensors.finish()?;
        Ok(Self { embedding, positions, layer_embeddings, layers, output_norm, output })
    }
}

impl Scope<'_> {
    fn layer_embeddings(&mut self) -> Result<LayerEmbeddings, ErrorKind> {
        let &Config { layers, layer_embedding, hidden, vocab, .. } = self.config;
        Ok(LayerEmbeddings {
            table: self.table(Role::LayerEmbeddings, vocab, layers * layer_embedding)?,
            projection: self.linear(Role::LayerEmbeddingsProjection, layers * layer_embedding, hidden)?,
            norm: self.norm(Role::LayerEmbeddingsNorm, layer_embedding)?,
        })
    }

    fn layer(&mut self, index: u32) -> Result<Layer, ErrorKind> {
        let &Config { family, hidden, layers, sharing_layers, .. } = self.config;
        let (block, is_sharing) = (family.traits().block, index >= layers - sharing_layers);
        let width = if is_sharing { self.config.sharing_feed_forward } else { self.config.feed_forward };
        let has_scale = family == Family::Gemma4 && self.has(Role::LayerScale);
        let mixer_norm = self.norm(Role::MixerNorm, hidden)?;
        let (mixer, mixer_output) = self.mixer(index)?;
        Ok(Layer {
            mixer_norm,
            mixer,
            mixer_output,
            after_mixer: (block == Block::Sandwich).then(|| self.norm(Role::AfterMixerNorm, hidden)).transpose()?,
            ffn_norm: (block != Block::Parallel).then(|| self.norm(Role::FfnNorm, hidden)).transpose()?,
            dense: (width > 0).then(|| self.dense(width)).transpose()?,
            routed: self.config.experts.map(|experts| self.routed(experts)).transpose()?,
            after_ffn: (block == Block::Sandwich).then(|| self.norm(Role::AfterFfnNorm, hidden)).transpose()?,
            embedding: (self.config.layer_embedding > 0).then(|| self.embedding_gate()).transpose()?,
            scale: has_scale.then(|| self.layer_scale()).transpose()?,
        })
    }

    /// One number, repeated for each column of the stream.
    fn layer_scale(&mut self) -> Result<Matrix, ErrorKind> {
        let scale = self.parameter(Role::LayerScale, &[1])?;
        Ok(Matrix::vector(self.stem(Role::LayerScale), scale.repeat(self.config.hidden as usize)))
    }

    fn embedding_gate(&mut self) -> Result<EmbeddingGate, ErrorKind> {
        let &Config { hidden, layer_embedding, .. } = self.config;
        Ok(EmbeddingGate {
            gate: self.linear(Role::EmbeddingGate, layer_embedding, hidden)?,
            projection: self.linear(Role::EmbeddingProjection, hidden, layer_embedding)?,
            norm: self.norm(Role::AfterEmbeddingNorm, hidden)?,
        })
    }
}
