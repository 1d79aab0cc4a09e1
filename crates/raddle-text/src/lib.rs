//! Text to tokens and back, and conversations to prompts, from a model's own files.
//!
//! ```no_run
//! use raddle_text::{ChatTemplate, Message, TextData, Tokenizer};
//!
//! let data = TextData::read("model.gguf")?;
//! let (tokenizer, template) = (Tokenizer::new(&data)?, ChatTemplate::new(&data)?);
//! let prompt = template.encode(&tokenizer, &[Message::user("Hello!")])?;
//!
//! let mut decoder = tokenizer.decoder();
//! for id in prompt {
//!     print!("{}", decoder.push(id));
//! }
//! print!("{}", decoder.finish());
//! # Ok::<(), raddle_text::Error>(())
//! ```

mod chat;
mod decoder;
mod error;
mod escape;
mod gguf;
mod jinja;
mod json;
mod message;
mod parts;
mod pieces;
mod roles;
mod tojson;
mod tokenizer;
mod windows;

pub use chat::{ChatOptions, ChatTemplate};
pub use decoder::StreamDecoder;
pub use error::{Error, Result};
pub use message::{Message, Role, ToolCall};
pub use raddle_model::{SamplingDefaults, TextData};
pub use tokenizer::{ControlTokens, Tokenizer};
