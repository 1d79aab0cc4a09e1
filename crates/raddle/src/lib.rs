//! Runs language models on the CPU, Vulkan and wgpu at once.
//!
//! An [`Engine`] works on tokens: each step takes some tokens of any of its sequences and gives logits. A
//! [`TokenGenerator`] adds sampling and [`Speculation`], and a [`Generator`] a tokenizer, to stream text.
//!
//! ```no_run
//! use raddle::text::{ChatTemplate, Message, TextData, Tokenizer};
//! use raddle::{Engine, EngineOptions, Generator, Model, Sampling};
//!
//! let text = TextData::read("model.gguf")?;
//! let tokenizer = Tokenizer::new(&text)?;
//! let prompt = ChatTemplate::new(&text)?.encode(&tokenizer, &[Message::user("What is the capital of France?")])?;
//!
//! let mut engine = Engine::load(&Model::open("model.gguf")?, &EngineOptions::default())?;
//! let mut generator = Generator::new(&mut engine, &tokenizer, Sampling::default())?;
//! let mut reply = generator.reply(&prompt, None)?;
//! while let Some(piece) = reply.next_piece()? {
//!     print!("{piece}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For a graph or a backend of your own, start from [`ir`], [`sched`] and [`backend`], and from this package's
//! examples.

pub mod devices;
mod engine;
mod error;
mod generator;
mod memory;
mod sampler;

pub use engine::{
    Blueprint, Choice, DEFAULT_CONTEXT, Engine, EngineOptions, Feed, Loading, PoolUse, Prediction, Queue, Report,
    SequenceId, Step, Want, Workload,
};
pub use error::{Error, Result};
pub use generator::{Generator, Reply, Speculation, Stop, TokenGenerator};
pub use memory::MemoryLimits;
#[cfg(feature = "hub")]
pub use raddle_hub as hub;
pub use raddle_model::{self as model, Model};
pub use raddle_sanitizer as sanitizer;
pub use sampler::{Sampler, Sampling};
pub use {raddle_backend as backend, raddle_ir as ir, raddle_sched as sched, raddle_text as text};
