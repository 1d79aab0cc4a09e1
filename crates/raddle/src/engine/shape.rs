//! The graph that an engine runs, the limits of a step, and the size classes that steps fall into.

use raddle_ir::{Extents, StateId};
use raddle_model::{CacheSize, DecoderGraph, Model};

use super::drawing::{Drawing, with_drawing};
use super::options::EngineOptions;
use crate::error::{Error, Result};

/// Positions pass through `F32` on their way to RoPE, and are exact up to here.
pub(super) const MAX_CONTEXT: u32 = 1 << 24;

/// Up to this many tokens, each size class has a twin with room for the logits of all its tokens: enough to check a
/// speculation. Larger steps with many logits share the full micro-batch's, since that room is large.
const MOST_TOKENS_WITH_TWIN: u32 = 16;

/// The most logits in one step. Each ring slot has room for them, and every GPU can bind them.
const LOGITS_BYTES: u32 = 64 << 20;

/// The graph's interface and its limits.
pub(super) struct Shape {
    pub(super) io: DecoderGraph,
    /// What the graph has besides, if it draws tokens.
    pub(super) drawing: Option<Drawing>,
    pub(super) cache: CacheSize,
    pub(super) context: u32,
    pub(super) trained_context: u32,
    pub(super) vocab: u32,
    pub(super) limit: Extents,
    /// The most copies of a slot that are kept with prefixes.
    pub(super) snapshots: u32,
    is_scored: bool,
}

impl Shape {
    /// The graph of `model` with a cache of `context` tokens, whatever sizes `options` name.
    pub(super) fn new(model: &Model, options: &EngineOptions, context: u32, micro_batch: u32) -> Result<Self> {
        let config = model.config();
        if !(1..=MAX_CONTEXT).contains(&context) || options.sequences == 0 {
            let problem = format!("the context must be from 1 to {MAX_CONTEXT}, and the sequences at least 1");
            return Err(Error::Usage(problem));
        }
        let micro_batch = micro_batch.min(context);
        let sequences = options.sequences.min(micro_batch);
        let outputs = (LOGITS_BYTES / 4 / config.vocab).clamp(sequences, micro_batch);
        let cache = CacheSize { dtype: options.kv_type, ..CacheSize::new(context, sequences, micro_batch) };

        let io = model.graph(cache)?;
        let limit = Extents::ONES.with(io.tokens, micro_batch).with(io.sequences, sequences).with(io.outputs, outputs);
        let (trained_context, vocab, is_scored) = (config.context, config.vocab, options.workload.is_scored);
        Ok(Self {
            io,
            drawing: None,
            cache,
            context,
            trained_context,
            vocab,
            limit,
            snapshots: options.snapshots,
            is_scored,
        })
    }

    /// The same with a graph that draws tokens.
    ///
    /// It suits only a placement with the embedding and the output on one GPU. Otherwise the token's way back would make
    /// the first device wait for the last, and micro-batches could not overlap.
    pub(super) fn with_drawing(&self) -> Result<Self> {
        let (mut io, places) = (self.io.clone(), self.limit[self.io.sequences]);
        let (graph, drawing) = with_drawing(&io, places).map_err(raddle_sched::Error::from)?;
        io.graph = graph;
        Ok(Self { io, drawing: Some(drawing), ..*self })
    }

    /// How far a sequence can be cut back from the longest that it has been.
    pub(super) fn rewind(&self) -> usize {
        self.io.rewind.map_or(usize::MAX, |tokens| tokens as usize)
    }

    /// The states that have slots, each with the number of its rows in one.
    pub(super) fn slot_states(&self) -> impl Iterator<Item = (StateId, u32)> {
        let (graph, slots) = (&self.io.graph, self.io.slots.map(|input| input.0));
        let users = graph.nodes().filter(move |(_, node)| node.inputs.iter().any(|input| Some(input.tensor) == slots));
        let states = users.filter_map(|(_, node)| Some(graph.storage(node.version?)));
        states.map(|state| (StateId(state), graph[state].ty.rows.count(&Extents::ONES) / self.cache.slots))
    }

    /// The host's memory that all the snapshots together can take.
    pub(super) fn snapshot_bytes(&self) -> u64 {
        let bytes = |(state, rows): (StateId, u32)| self.io.graph[state.0].ty.row_bytes() * u64::from(rows);
        self.slot_states().map(bytes).sum::<u64>().saturating_mul(self.snapshots.into())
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

    /// The size class of a step: a power of two of tokens, or the full micro-batch, with room for as many sequences or
    /// for half as many. Backends choose kernels and tiles for a plan's capacity, so a step should fill at least half
    /// of it.
    pub(super) fn capacity(&self, live: Extents) -> Extents {
        let DecoderGraph { tokens, sequences, outputs, .. } = self.io;
        let class = live[tokens].next_power_of_two();
        // Most steps want one row of logits for each sequence, and need no room for more.
        let (class, logits) = match class {
            _ if live[outputs] <= self.limit[sequences] => (class, sequences),
            ..=MOST_TOKENS_WITH_TWIN => (class, outputs),
            _ => (u32::MAX, outputs),
        };
        let room = |extent| self.limit[extent].min(class);
        // Attention has other kernels for a step of mostly single tokens than for one whose tokens share their keys.
        let half = room(tokens) / 2;
        let wanted = if logits == sequences { live[sequences].max(live[outputs]) } else { live[sequences] };
        let tables = room(sequences).min(if class > MOST_TOKENS_WITH_TWIN && wanted <= half { half } else { class });
        let rows = if logits == sequences { tables } else { room(outputs) };
        Extents::ONES.with(tokens, room(tokens)).with(sequences, tables).with(outputs, rows)
    }

    /// Every size class that a step of the workload can have, those with the fewest tokens first.
    pub(super) fn classes(&self) -> Vec<Extents> {
        let DecoderGraph { tokens, sequences, outputs, .. } = self.io;
        let mut classes = Vec::new();
        for count in (0..=MAX_CONTEXT.ilog2()).map(|power| self.limit[tokens].min(1 << power)) {
            let has_twin = self.is_scored || count <= MOST_TOKENS_WITH_TWIN;
            for rows in [1, if has_twin { count.min(self.limit[outputs]) } else { 1 }] {
                for tables in [1, count.min(self.limit[sequences])] {
                    let live = Extents::ONES.with(tokens, count).with(sequences, tables).with(outputs, rows);
                    classes.extend(Some(self.capacity(live)).filter(|class| !classes.contains(class)));
                }
            }
        }
        classes
    }
}
