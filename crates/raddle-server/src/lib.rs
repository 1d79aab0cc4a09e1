//! An OpenAI-compatible HTTP server for Raddle's engine.
//!
//! It answers `/v1/chat/completions`, `/v1/completions`, `/v1/models`, `/health` and `/metrics`. A parameter that would
//! change the answer is honoured or refused by name. It keeps nothing that a client depends on, and logs nothing.
//!
//! ```no_run
//! use raddle::text::TextData;
//! use raddle::{Engine, EngineOptions, Model};
//! use raddle_server::{Language, Server, ServerOptions};
//!
//! let server = Server::bind("127.0.0.1:8080".parse()?, ServerOptions::default())?;
//! let language = Language::new(&TextData::read("model.gguf")?)?;
//! let options = EngineOptions { sequences: 16, ..EngineOptions::default() };
//! server.run(Engine::load(&Model::open("model.gguf")?, &options)?, language, |notice| println!("{notice:?}"))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! One thread moves the bytes of all connections. A few others tokenize, render templates and compile schemas, and the
//! engine's [`Batcher`](raddle::Batcher) generates.

mod calls;
mod dialect;
mod error;
mod grammar;
mod guide;
mod http;
mod language;
mod options;
mod reader;
mod refusal;
mod reply;
mod request;
mod schema;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use error::{Error, Result};
pub use language::Language;
pub use options::{Access, ApiKey, Limits, Naming, ServerOptions};
pub use server::{Notice, Server};
