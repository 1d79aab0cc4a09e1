//! The choices that a user makes about an engine.

use std::num::NonZeroUsize;

use raddle_backend::Timing;

use crate::devices::Selection;

/// The context when none is asked for, unless the model's own is smaller.
pub const DEFAULT_CONTEXT: u32 = 4096;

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
