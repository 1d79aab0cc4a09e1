//! The decoder of every family, as a graph.

mod cache;
mod layer;
mod mixer;

use raddle_ir::{
    Activation, Blob, Builder, DType, ExtentId, Graph, GraphError, InputId, OutputId, StateId, Tensor, TokenPlaces,
};

pub use self::cache::CacheSize;
use self::layer::Decoder;
use self::mixer::Mixers;
use crate::config::Config;
use crate::weights::{LayerEmbeddings, Weights};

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
    /// `[tokens, 1]`: the slot of each token's sequence, if the model has recurrent layers or keeps only a window. A
    /// sequence has a slot of its own from position 0 on, and its tokens come in order.
    pub slots: Option<InputId>,
    /// `[outputs, 1]`: which tokens of the step get logits.
    pub output_rows: InputId,
    /// `[outputs, vocab]`.
    pub logits: OutputId,
    /// The KV cache of each layer that has one of its own.
    pub kv_pools: Vec<StateId>,
    /// How far a sequence with a slot can be cut back from the longest that it has been. It can always start afresh.
    pub rewind: Option<u32>,
}

pub(crate) fn build(config: &Config, weights: &Weights, cache: CacheSize) -> Result<DecoderGraph, GraphError> {
    if let Some(limit) = config.position_limit()
        && cache.pages_per_sequence > CacheSize::new(limit, 1, 1).pages
    {
        let problem = format!("the model has embeddings for {limit} positions, so its context can be no longer");
        return Err(GraphError { place: "the context".to_owned(), problem });
    }
    let g = Builder::new();
    let (tokens, sequences, outputs) = (g.extent("tokens"), g.extent("sequences"), g.extent("outputs"));
    let (token_ids, ids) = g.input("token_ids", DType::U32, tokens, 1);
    let (positions, token_positions) = g.input("positions", DType::U32, tokens, 1);
    let (sequence_rows, token_sequences) = g.input("sequence_rows", DType::U32, tokens, 1);
    let (page_table, pages) = g.input("page_table", DType::U32, sequences, cache.pages_per_sequence);
    let (output_rows, wanted) = g.input("output_rows", DType::U32, outputs, 1);

    g.stage("embedding");
    let decoder = Decoder { g: &g, config };
    let embedding = decoder.matrix(&weights.embedding);
    let mut x = embedding.rows(ids);
    if config.family.traits().scales_embedding {
        x = x.scale((config.hidden as f32).sqrt());
    }
    if let Some(table) = &weights.positions {
        x = x + decoder.matrix(table).rows(token_positions);
    }
    let mut own_embeddings = weights.layer_embeddings.as_ref().map(|source| layer_embeddings(decoder, source, x, ids));
    let places = TokenPlaces { pages, sequences: token_sequences, positions: token_positions };
    let mut mixers = Mixers::new(decoder, cache, tokens, places);

    // Past the last mixer that remembers anything no token affects another, so those without logits are done.
    let last_memory = config.layers - config.sharing_layers - 1;
    for (index, layer) in (0..).zip(&weights.layers) {
        g.stage(&format!("layer{index}"));
        let normed = decoder.norm(x, &layer.mixer_norm);
        let heads = mixers.mix(normed, &layer.mixer, index);
        let keep = |all| if index == last_memory { Tensor::rows(all, wanted) } else { all };
        let (stream, heads) = (keep(x), keep(heads));
        own_embeddings = own_embeddings.map(keep);
        if index == last_memory && config.sharing_layers > 0 {
            mixers.keep_tokens(wanted);
        }
        let own = own_embeddings.map(|all| all.columns(index * config.layer_embedding, config.layer_embedding));
        x = decoder.finish_layer(layer, stream, heads, || keep(normed), own);
    }

    g.stage("output");
    let x = decoder.norm(x, &weights.output_norm);
    let logits = weights.output.as_ref().map_or_else(|| x.matmul(embedding), |output| decoder.linear(x, output));
    let logits = config.logit_cap.map_or(logits, |cap| logits.activate(Activation::SoftCap(cap)));
    let logits = g.output(suppression(decoder).map_or(logits, |bias| logits + bias));

    Ok(DecoderGraph {
        slots: mixers.slot_input(),
        rewind: mixers.rewind,
        kv_pools: mixers.kv_pools,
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

/// The row that rules tokens out. As a part of the graph, it holds wherever the next token is drawn.
fn suppression(Decoder { g, config }: Decoder<'_>) -> Option<Tensor<'_>> {
    // No temperature makes up for this, and yet it is finite, since shaders need not have infinities.
    const NEVER: f32 = -1e30;
    (!config.suppressed.is_empty()).then(|| {
        let mut bias = vec![0.0; config.vocab as usize];
        config.suppressed.iter().filter(|&&token| token < config.vocab).for_each(|&token| bias[token as usize] = NEVER);
        g.weight("suppressed", DType::F32, 1, config.vocab, Blob::new(bias))
    })
}

/// The layers' own embeddings, side by side: part looked up, part projected from the main embedding `x`.
fn layer_embeddings<'g>(decoder: Decoder<'g>, source: &LayerEmbeddings, x: Tensor<'g>, ids: Tensor<'g>) -> Tensor<'g> {
    let (hidden, width) = (decoder.config.hidden as f32, decoder.config.layer_embedding as f32);
    let looked_up = decoder.matrix(&source.table).rows(ids).scale(width.sqrt());
    let projected = decoder.norm(decoder.linear(x, &source.projection).scale(hidden.sqrt().recip()), &source.norm);
    (looked_up + projected).scale(std::f32::consts::FRAC_1_SQRT_2)
}
