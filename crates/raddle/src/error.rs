//! What can go wrong in the engine.

/// An error of the engine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files cannot be used.
    #[error(transparent)]
    Model(#[from] raddle_model::Error),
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
    /// An option or an argument is out of its range.
    #[error("{0}")]
    Usage(String),
}

fn remedy(tokens: usize, trained: u32) -> &'static str {
    if tokens <= trained as usize { "shorten the prompt, or raise the context with -c" } else { "shorten the prompt" }
}

/// The result of the engine's calls.
pub type Result<T> = std::result::Result<T, Error>;
