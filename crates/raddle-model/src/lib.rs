//! Model files in, graphs out.
//!
//! [`Model::open`] reads a GGUF file or a safetensors folder into one [`Config`] and one set of weights,
//! [`Model::graph`] writes them as a graph, and [`TextData::read`] finds what a tokenizer and a chat template are made
//! from. The crate knows no device.
//!
//! - **Nothing that changes the arithmetic is ignored.** A setting or a tensor is either used or refused by name.
//! - **Files are untrusted.** No count in a file decides the size of an allocation before it has been checked.
//! - **Matrices are never copied.** They stay in the memory-mapped file, which must not change while it is in use.

mod config;
mod decoder;
mod error;
mod folder;
mod gguf;
mod mapping;
mod model;
mod source;
mod tensors;
mod text;
mod weights;

pub use config::{Config, Family, Rope, RopeScaling};
pub use decoder::{CacheSize, DecoderGraph};
pub use error::{Error, ErrorKind, Result};
pub use gguf::gguf_type_number;
pub use model::Model;
pub use text::{GgufVocabulary, SamplingDefaults, TextData, TokenKind, TokenRef, Vocabulary};
