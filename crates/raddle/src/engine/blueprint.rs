//! Everything about an engine that is settled before a weight is loaded.

use std::num::NonZeroUsize;

use raddle_backend::Timing;
use raddle_ir::{Extents, PAGE_TOKENS};
use raddle_model::{CacheSize, DecoderGraph, Model};
use raddle_sched::{Plan, Planner};

use super::offload::preferences;
use crate::devices::{Opened, Selection};
use crate::error::{Error, Result};

/// The context when none is asked for, unless the model's own is smaller.
pub const DEFAULT_CONTEXT: u32 = 4096;

/// Positions pass through `F32` on their way to RoPE, and are exact up to here.
const MAX_CONTEXT: u32 = 1 << 24;

/// The token counts that get a plan of their own, besides the full micro-batch. Backends choose kernels and tiles
/// for a plan's capacity, so a step should fill at least half of it.
const SIZE_CLASSES: [u32; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

/// The most logits in one step. Each ring slot has room for them, and every GPU can bind them.
const LOGITS_BYTES: u32 = 64 << 20;

/// How to run a model.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// Where.
    pub devices: Selection,
    /// How many layers go to the GPUs among the devices. With `None`, all devices share the layers evenly.
    pub gpu_layers: Option<u32>,
    /// The CPU's threads. With `None`, one for each physical core that the process may use.
    pub threads: Option<NonZeroUsize>,
    /// The tokens that the KV cache holds, for all sequences together. With `None`, [`DEFAULT_CONTEXT`].
    pub context: Option<u32>,
    /// The most tokens in a step.
    pub micro_batch: u32,
    /// The most sequences in a step.
    pub sequences: u32,
    /// Whether to record a trace.
    pub timing: Timing,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            devices: Selection::Auto,
            gpu_layers: None,
            threads: None,
            context: None,
            micro_batch: 512,
            sequences: 1,
            timing: Timing::Off,
        }
    }
}

/// A model placed on open devices. It can be planned without touching the weights, or become an
/// [`Engine`](super::Engine).
pub struct Blueprint {
    pub(super) planner: Planner,
    pub(super) shape: Shape,
    pub(super) timing: Timing,
}

/// The graph's interface and its limits.
pub(super) struct Shape {
    pub(super) io: DecoderGraph,
    pub(super) cache: CacheSize,
    pub(super) context: u32,
    pub(super) trained_context: u32,
    pub(super) vocab: u32,
    limit: Extents,
}

impl Blueprint {
    /// Opens the devices that `options` name, and places `model` on them.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::on(&Opened::open(&options.devices, options.threads)?, model, options)
    }

    /// Places `model` on devices that are open already, in place of those that `options` name.
    pub fn on(devices: &Opened, model: &Model, options: &EngineOptions) -> Result<Self> {
        let config = model.config();
        let context = options.context.unwrap_or(DEFAULT_CONTEXT.min(config.context));
        if !(1..=MAX_CONTEXT).contains(&context) || options.micro_batch == 0 || options.sequences == 0 {
            let problem = format!(
                "the context must be from 1 to {MAX_CONTEXT}, and the micro-batch and the sequences at least 1"
            );
            return Err(Error::Usage(problem));
        }
        let micro_batch = options.micro_batch.min(context);
        let sequences = options.sequences.min(micro_batch);
        let outputs = (LOGITS_BYTES / 4 / config.vocab).clamp(sequences, micro_batch);
        // Each further sequence may leave a page part-filled.
        let pages_per_sequence = context.div_ceil(PAGE_TOKENS);
        let cache = CacheSize { pages: pages_per_sequence + sequences - 1, pages_per_sequence };

        let io = model.graph(cache)?;
        let limit = Extents::ONES.with(io.tokens, micro_batch).with(io.sequences, sequences).with(io.outputs, outputs);
        let preferences = preferences(devices, config.layers as usize, options.gpu_layers)?;
        let planner = Planner::new(&io.graph, &devices.machine, &preferences, limit)?;
        let shape = Shape { io, cache, context, trained_context: config.context, vocab: config.vocab, limit };
        Ok(Self { planner, shape, timing: options.timing })
    }

    /// The plan that a step of `tokens` tokens of one sequence would use.
    pub fn plan(&self, tokens: usize) -> Result<Plan> {
        Ok(self.planner.plan(self.shape.capacity(self.shape.live(tokens, 1, 1)?))?)
    }
}

impl Shape {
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
}
