//! GGUF files with the shapes and type mixes of real models, and seeded random weights.
//!
//! Speed and memory depend only on shapes and types, so such a file times like the real one in any engine. Its
//! tokenizer makes about one token of each byte, and its text is noise.

mod settings;
mod shape;
mod tensors;
mod writer;

pub use shape::{Architecture, Mix, Shape};
pub use writer::Fill;
