//! The decoder of every family, as a graph.

use raddle_ir::{Blob, Builder, DType, ExtentId, Graph, GraphError, InputId, OutputId, StateId, Tensor, TokenPlaces};

use crate::config::Config;
use crate::tensors::Stored;
use crate::weights::{Layer, Linear, Weights};

/// The size of the KV cache, in pages of [`PAGE_TOKENS`](raddle_ir::PAGE_TOKENS) positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    /// The pages that all sequences share.
    pub pages: u32,
    /// The most pages that one sequence can have.
    pub pages_per_sequence: u32,
}

/// One step of a model: a batch of tokens from any sequences in, logits for some of them out.
///
/// Stage 0 is the embedding, stage `1 + i` is layer `i`, and the last stage is the output. Every input is `U32`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecoderGraph {
    /// The graph that the other fields refer to.
    pub graph: Graph,
    /// The number of tokens in the step.
    pub tokens: ExtentId,
    /// The number of sequences in the step.
    pub sequences: ExtentId,
    /// The number of tokens whose logits are wanted.
    pub outputs: ExtentId,
    /// `[tokens, 1]`: each token's id.
    pub token_ids: InputId,
    /// `[tokens, 1]`: each token's position in its sequence.
    pub positions: InputId,
    /// `[tokens, 1]`: each token's row of the page table.
    pub sequence_rows: InputId,
    /// `[sequences, pages_per_sequence]`: each sequence's pages, in order.
    pub page_table: InputId,
    /// `[outputs, 1]`: which tokens of the step get logits.
    pub output_rows: InputId,
    /// `[outputs, vocab]`.
    pub logits: OutputId,
    /// Each layer's KV cache.
    pub kv_pools: Vec<StateId>,
}

pub(crate) fn build(config: &Config, weights: &Weights, cache: CacheSize) -> Result<DecoderGraph, GraphError> {
    let g = Builder::new();
    let (tokens, sequences, outputs) = (g.extent("tokens"), g.extent("sequences"), g.extent("outputs"));
    let (token_ids, ids) = g.input("token_ids", DType::U32, tokens, 1);
    let (positions, token_positions) = g.input("positions", DType::U32, tokens, 1);
    let (sequence_rows, token_sequences) = g.input("sequence_rows", DType::U32, tokens, 1);
    let (page_table, pages) = g.input("page_table", DType::U32, sequences, cache.pages_per_sequence);
    let (output_rows, wanted) = g.input("output_rows", DType::U32, outputs, 1);

    g.stage("embedding");
    let embedding = matrix(&g, &weights.embedding);
    let mut x = embedding.rows(ids);
    let mut decoder = Decoder {
        g: &g,
        config,
        cache,
        places: TokenPlaces { pages, sequences: token_sequences, positions: token_positions },
        angles: token_positions.rope_table(vector(&g, "rope_frequencies", &config.rope_frequencies())),
        kv_pools: Vec::new(),
    };

    for (index, layer) in weights.layers.iter().enumerate() {
        g.stage(&format!("layer{index}"));
        let mut heads = decoder.attention(decoder.norm(x, &layer.attention_norm), layer);
        // Past the last attention no token affects another, so those without logits are done.
        if index + 1 == weights.layers.len() {
            (x, heads) = (x.rows(wanted), heads.rows(wanted));
        }
        let h = x + decoder.linear(heads, &layer.attention_output);
        x = h + decoder.feed_forward(decoder.norm(h, &layer.ffn_norm), layer);
    }

    g.stage("output");
    let output = weights.output.as_ref().map_or(embedding, |output| matrix(&g, output));
    let logits = g.output(decoder.norm(x, &weights.output_norm).matmul(output));

    Ok(DecoderGraph {
        kv_pools: decoder.kv_pools,
        graph: g.finish()?,
        tokens,
        sequences,
        outputs,
        token_ids,
        positions,
        sequence_rows,
        page_table,
        output_rows,
        logits,
    })
}

/// What the layers share.
struct Decoder<'g> {
    g: &'g Builder,
    config: &'g Config,
    cache: CacheSize,
    places: TokenPlaces<'g>,
    angles: Tensor<'g>,
    kv_pools: Vec<StateId>,
}

impl<'g> Decoder<'g> {
    /// The heads side by side, before the output projection.
    fn attention(&mut self, x: Tensor<'g>, layer: &Layer) -> Tensor<'g> {
        let &Config { kv_heads, head_dim, .. } = self.config;
        let (q, k, v) = (self.linear(x, &layer.query), self.linear(x, &layer.key), self.linear(x, &layer.value));
        let (q, k) = (self.rotate(q, layer.query_norm.as_ref()), self.rotate(k, layer.key_norm.as_ref()));
        let pool = self.g.kv_pool(&format!("kv{}", self.kv_pools.len()), self.cache.pages, kv_heads, head_dim);
        self.kv_pools.push(pool.id());
        pool.write(k, v, self.places).attend(q, self.places, (head_dim as f32).sqrt().recip())
    }

    fn rotate(&self, heads: Tensor<'g>, head_norm: Option<&Stored>) -> Tensor<'g> {
        head_norm.map_or(heads, |weight| self.norm(heads, weight)).rope(self.angles, self.config.rope.pairing)
    }

    fn feed_forward(&self, x: Tensor<'g>, layer: &Layer) -> Tensor<'g> {
        let (gate, up) = (self.linear(x, &layer.gate), self.linear(x, &layer.up));
        self.linear(gate.silu() * up, &layer.down)
    }

    fn linear(&self, x: Tensor<'g>, linear: &Linear) -> Tensor<'g> {
        let product = x.matmul(matrix(self.g, &linear.matrix));
        linear.bias.as_ref().map_or(product, |bias| product + vector(self.g, &bias.name, &bias.decode()))
    }

    fn norm(&self, x: Tensor<'g>, weight: &Stored) -> Tensor<'g> {
        x.rms_norm(vector(self.g, &weight.name, &weight.decode()), self.config.norm_epsilon)
    }
}

/// A matrix in the type and the place that the file gives it. Its shape has been checked against the settings.
fn matrix<'g>(g: &'g Builder, stored: &Stored) -> Tensor<'g> {
    g.weight(&stored.name, stored.dtype, stored.shape[0] as u32, stored.shape[1] as u32, stored.bytes.clone())
}

fn vector<'g>(g: &'g Builder, name: &str, values: &[f32]) -> Tensor<'g> {
    g.weight(name, DType::F32, 1, values.len() as u32, Blob::from_values(values))
}
