//! What can go wrong in the engine.

use std::sync::Arc;

use crate::sampler::ConstraintError;

/// An error of the engine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files cannot be used.
    #[error(transparent)]
    Model(#[from] raddle_model::Error),
    /// The model's tokenizer or chat template cannot be used, or not on this text.
    #[error(transparent)]
    Text(#[from] raddle_text::Error),
    /// The model cannot be downloaded.
    #[cfg(feature = "hub")]
    #[error(transparent)]
    Hub(#[from] raddle_hub::Error),
    /// Planning or running failed.
    #[error(transparent)]
    Scheduler(#[from] raddle_sched::Error),
    /// A device that was asked for cannot be used.
    #[error("{device} cannot be used: {reason}")]
    Device {
        /// The name that was given.
        device: String,
        /// Why, and what to do.
        reason: String,
    },
    /// No placement of the model is within the memory's budgets. Nothing has been allocated.
    #[error("the model does not fit with a context of {context}: {shortfall}. What would fit: {}", remedies.join("; or "))]
    DoesNotFit {
        /// The context that was asked for, or the least that is chosen.
        context: u32,
        /// What the leanest placement needs, and what there is.
        shortfall: Box<raddle_sched::Shortfall>,
        /// Changes that would make it fit, each by itself.
        remedies: Vec<String>,
    },
    /// A sequence would not fit the context.
    #[error("{tokens} tokens do not fit the context of {context} (the model was trained for {trained}): {}", remedy(*.tokens, *.trained))]
    ContextExceeded {
        /// The length that it would have.
        tokens: usize,
        /// The engine's limit.
        context: u32,
        /// The model's own limit.
        trained: u32,
    },
    /// The sequences together would not fit the KV cache.
    #[error("the KV cache has {free} free pages, but the step needs {needed}: release a sequence or raise the context")]
    CacheFull {
        /// Pages that the step needs.
        needed: usize,
        /// Pages that no sequence holds.
        free: usize,
    },
    /// A token id is not in the model's vocabulary.
    #[error("the token id {token} is not in the model's vocabulary of {vocab}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// The number of ids.
        vocab: u32,
    },
    /// The model gave logits that are not numbers.
    #[error("the logits hold NaN or infinity: the model's weights may be damaged")]
    NotANumber,
    /// A request's constraint has failed.
    #[error("the request's constraint failed: {0}")]
    Constraint(ConstraintError),
    /// There is nothing to draw.
    #[error("the request's constraint and logit bias rule out every token")]
    NoTokenAllowed,
    /// A batcher has as many requests as it takes.
    #[error("{limit} requests are under way or waiting, which is the limit: try again later")]
    QueueFull {
        /// The sequences of a step and the places in the queue, together.
        limit: usize,
    },
    /// A batcher has been closed before the request came, or dropped before it ended.
    #[error("the engine is shutting down")]
    Closed,
    /// A step has failed, and with it every request that was running.
    #[error(transparent)]
    StepFailed(Arc<Error>),
    /// A generator's [flag](crate::Generator::with_interrupt) was set while it read a prompt.
    #[error("the prompt was interrupted")]
    Interrupted,
    /// The system has refused a thread.
    #[error("the engine's thread cannot be started: {0}")]
    Thread(std::io::Error),
    /// An option or an argument is out of its range.
    #[error("{0}")]
    Usage(String),
}

fn remedy(tokens: usize, trained: u32) -> &'static str {
    if tokens <= trained as usize { "shorten the prompt, or raise the context with -c" } else { "shorten the prompt" }
}

/// The result of the engine's calls.
pub type Result<T> = std::result::Result<T, Error>;
