//! Model files in, graphs out.
//!
//! [`Model::open`] reads a GGUF file or a safetensors folder into one [`Config`] and one set of weights,
//! [`Model::graph`] writes them as a graph, and [`TextData::read`] finds what a tokenizer and a chat template are made
//! from. The crate knows no device.
//!
//! - **Nothing that changes the arithmetic is ignored.** A setting or a tensor is either used or refused by name.
//! - **Files are untrusted.** No count in a file decides the size of an allocation before it has been checked.
//! - **Matrices stay in the memory-mapped file**, which must not change while it is in use. One that the file holds in
//!   another form is [derived](raddle_ir::Blob::derived) from it piece by piece, when a backend loads it.

mod config;
mod decoder;
mod error;
mod family;
mod folder;
mod gguf;
mod impostor;
mod inventory;
mod mapping;
mod model;
mod rope;
mod source;
mod tensors;
mod text;
mod weights;

pub use config::{Config, Experts, Mixer, Recurrent, Sliding};
pub use decoder::{CacheSize, DecoderGraph};
pub use error::{Error, ErrorKind, Result};
pub use family::Family;
pub use gguf::gguf_type_number;
pub use impostor::Impostor;
pub use inventory::{Inventory, TensorInfo};
pub use model::Model;
pub use rope::{Rope, RopeScaling};
pub use text::{GgufVocabulary, SamplingDefaults, TextData, TokenKind, TokenRef, Vocabulary};
