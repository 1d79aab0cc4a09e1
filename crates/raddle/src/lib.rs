//! Runs language models on the CPU, Vulkan and wgpu at once.
//!
//! ```no_run
//! use raddle::Llm;
//! use raddle::text::Message;
//!
//! let llm = Llm::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! for piece in llm.chat(&[Message::user("What is the capital of France?")])? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), raddle::Error>(())
//! ```
//!
//! | Type | Takes | Gives | Works on |
//! |---|---|---|---|
//! | [`Llm`] | Conversations | A [`Response`] for each | A thread of its own |
//! | [`Batcher`] | [`Request`]s, many at a time | The same | A thread of its own |
//! | [`Generator`] | One prompt after another | Text | The caller's thread |
//! | [`TokenGenerator`] | A fixed number of prompts | Tokens, in lockstep | The caller's thread |
//! | [`Engine`] | Tokens of any of its sequences | The logits of one step | The caller's thread |
//!
//! The library never prints and never ends the process, unless `SANITIZE=1` asks its [`sanitizer`] to.
//!
//! For a graph or a backend of your own, start from [`ir`], [`sched`] and [`backend`], and from this package's
//! examples.

mod batcher;
pub mod devices;
mod engine;
mod error;
mod generator;
mod llm;
mod memory;
mod outcome;
mod sampler;
mod stop_strings;

pub use batcher::{Batcher, BatcherOptions, Metrics, Piece, Request, Response};
pub use engine::{
    Blueprint, Choice, DEFAULT_CONTEXT, Engine, EngineOptions, Feed, Loading, PoolUse, Prediction, Queue, Report,
    SequenceId, Step, Want, Workload,
};
pub use error::{Error, Result};
pub use generator::{Generator, Reply, Speculation, TokenGenerator};
pub use llm::Llm;
pub use memory::MemoryLimits;
pub use outcome::{Stop, Usage};
#[cfg(feature = "hub")]
pub use raddle_hub as hub;
pub use raddle_model::{self as model, Model};
pub use raddle_sanitizer as sanitizer;
pub use sampler::{Constraint, ConstraintError, Logprobs, Sampler, Sampling};
pub use stop_strings::StopStrings;
pub use {raddle_backend as backend, raddle_ir as ir, raddle_sched as sched, raddle_text as text};

/// Callers rely on these, so a field that would take them away must not compile.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Llm, Batcher, Response, Generator<'_>, TokenGenerator<'_>, Sampler, Engine, Error)>();
};
