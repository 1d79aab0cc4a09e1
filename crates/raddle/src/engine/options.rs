//! The choices that a user makes about an engine.

use std::num::NonZeroUsize;

use raddle_backend::Timing;
use raddle_ir::DType;
use raddle_model::{Model, RopeScaling};

use super::shape::MAX_CONTEXT;
use crate::devices::Selection;
use crate::memory::MemoryLimits;

/// The least context that is chosen, unless the model's own is smaller.
pub const DEFAULT_CONTEXT: u32 = 4096;

/// How to run a model.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// Where.
    pub devices: Selection,
    /// How many layers go to the GPUs among the devices. With `None`, memory and speed decide.
    pub gpu_layers: Option<u32>,
    /// The CPU's threads. With `None`, one for each physical core that the process may use.
    pub threads: Option<NonZeroUsize>,
    /// The tokens that the KV cache holds, for all sequences together. With `None`, the most that the
    /// model knows and that moves no weight to a slower place, but at least [`DEFAULT_CONTEXT`] and the workload's.
    pub context: Option<u32>,
    /// The most tokens in a step. With 0, it is 512 unless memory, a slow GPU or streamed weights call for another.
    pub micro_batch: u32,
    /// The most sequences in a step.
    pub sequences: u32,
    /// How many prefixes a [`Batcher`](crate::Batcher) can keep of a model with recurrent layers or sliding windows.
    /// Each takes the host's memory for one sequence's state. Other models need none.
    pub snapshots: u32,
    /// Whether to record a trace.
    pub timing: Timing,
    /// How the KV cache holds keys and values: `F16`, or `Q8_0` in a little over half the memory.
    pub kv_type: DType,
    /// The most memory to take, besides the system's own limits.
    pub memory_limits: MemoryLimits,
    /// The request for which the placement is to be quickest. Any other runs too.
    pub workload: Workload,
}

/// The size of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// Tokens of the prompt.
    pub prompt: u32,
    /// Tokens of the reply.
    pub reply: u32,
    /// Whether steps of many tokens want the logits of them all, as in [`Engine::score`](crate::Engine::score). The
    /// room for those, up to 200 MiB, is in the plan only then.
    pub is_scored: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self { prompt: 2048, reply: 256, is_scored: false }
    }
}

impl EngineOptions {
    /// The context that is asked for, or else the least that may be chosen for `model`.
    pub fn least_context(&self, model: &Model) -> u32 {
        self.context.unwrap_or(self.needed_context().min(self.most_context(model)))
    }

    pub(super) fn most_context(&self, model: &Model) -> u32 {
        let own = match model.config().rope.scaling {
            // A longer one would change the rotations of every token, and so the answer to a short prompt.
            RopeScaling::Long { original_context, .. } if self.needed_context() <= original_context => original_context,
            _ => MAX_CONTEXT,
        };
        self.context.unwrap_or(model.config().context.min(own).min(MAX_CONTEXT))
    }

    fn needed_context(&self) -> u32 {
        self.workload.prompt.saturating_add(self.workload.reply).max(self.micro_batch).max(DEFAULT_CONTEXT)
    }
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            devices: Selection::Auto,
            gpu_layers: None,
            threads: None,
            context: None,
            micro_batch: 0,
            sequences: 1,
            snapshots: 0,
            timing: Timing::Off,
            kv_type: DType::F16,
            memory_limits: MemoryLimits::default(),
            workload: Workload::default(),
        }
    }
}
