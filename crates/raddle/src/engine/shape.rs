//! The graph that an engine runs, the limits of a step, and the size classes that steps fall into.

use raddle_ir::Extents;
use raddle_model::{CacheSize, DecoderGraph, Model};

use super::options::EngineOptions;
use crate::error::{Error, Result};

/// Positions pass through `F32` on their way to RoPE, and are exact up to here.
const MAX_CONTEXT: u32 = 1 << 24;

/// The token counts that get a plan of their own, besides the full micro-batch. Backends choose kernels and tiles
/// for a plan's capacity, so a step should fill at least half of it.
const SIZE_CLASSES: [u32; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

/// The most logits in one step. Each ring slot has room for them, and every GPU can bind them.
const LOGITS_BYTES: u32 = 64 << 20;

/// The graph's interface and its limits.
pub(super) struct Shape {
    pub(super) io: DecoderGraph,
    pub(super) cache: CacheSize,
    pub(super) context: u32,
    pub(super) trained_context: u32,
    pub(super) vocab: u32,
    pub(super) limit: Extents,
}

impl Shape {
    /// The graph of `model` with a cache of `context` tokens, whatever context `options` name.
    pub(super) fn new(model: &Model, options: &EngineOptions, context: u32) -> Result<Self> {
        let config = model.config();
        if !(1..=MAX_CONTEXT).contains(&context) || options.micro_batch == 0 || options.sequences == 0 {
            let problem = format!(
                "the context must be from 1 to {MAX_CONTEXT}, and the micro-batch and the sequences at least 1"
            );
            return Err(Error::Usage(problem));
        }
        let micro_batch = options.micro_batch.min(context);
        let sequences = options.sequences.min(micro_batch);
        let outputs = (LOGITS_BYTES / 4 / config.vocab).clamp(sequences, micro_batch);
        let cache = CacheSize::new(context, sequences, micro_batch);

        let io = model.graph(cache)?;
        let limit = Extents::ONES.with(io.tokens, micro_batch).with(io.sequences, sequences).with(io.outputs, outputs);
        Ok(Self { io, cache, context, trained_context: config.context, vocab: config.vocab, limit })
    }

    pub(super) fn micro_batch(&self) -> usize {
        self.limit[self.io.tokens] as usize
    }

    pub(super) fn most_outputs(&self) -> usize {
        self.limit[self.io.outputs] as usize
    }

    /// The extents of a step, if it is within the limits.
    pub(super) fn live(&self, tokens: usize, sequences: usize, outputs: usize) -> Result<Extents> {
        let counts = [(self.io.tokens, tokens), (self.io.sequences, sequences), (self.io.outputs, outputs)];
        counts.into_iter().try_fold(Extents::ONES, |live, (extent, count)| {
            let (name, limit) = (&self.io.graph.extents()[extent.index()], self.limit[extent]);
            let fitting = u32::try_from(count).ok().filter(|count| (1..=limit).contains(count));
            let refusal = || Error::Usage(format!("a step takes from 1 to {limit} {name}, not {count}"));
            Ok(live.with(extent, fitting.ok_or_else(refusal)?))
        })
    }

    /// The size class of a step.
    pub(super) fn capacity(&self, live: Extents) -> Extents {
        let DecoderGraph { tokens, sequences, outputs, .. } = self.io;
        let class = SIZE_CLASSES.into_iter().find(|&class| class >= live[tokens]).unwrap_or(u32::MAX);
        let room = |extent| self.limit[extent].min(class);
        // Most steps want one row of logits for each sequence, and need no room for more.
        let logits = if live[outputs] <= room(sequences) { room(sequences) } else { room(outputs) };
        Extents::ONES.with(tokens, room(tokens)).with(sequences, room(sequences)).with(outputs, logits)
    }

    /// Every size class that a step can have, those with the fewest tokens first.
    pub(super) fn classes(&self) -> Vec<Extents> {
        let DecoderGraph { tokens, outputs, .. } = self.io;
        let mut classes = Vec::new();
        for count in SIZE_CLASSES.into_iter().chain([u32::MAX]).map(|class| class.min(self.limit[tokens])) {
            for rows in [1, count.min(self.limit[outputs])] {
                let class = self.capacity(Extents::ONES.with(tokens, count).with(outputs, rows));
                if !classes.contains(&class) {
                    classes.push(class);
                }
            }
        }
        classes
    }
}
