//! Turns a model's name on the Hugging Face Hub into a local path.
//!
//! ```no_run
//! use raddle_hub::{Hub, Location};
//!
//! let path = match Location::of("HuggingFaceTB/SmolLM2-135M-Instruct") {
//!     Location::Path(path) => path,
//!     Location::Hub(name) => Hub::from_env()?.fetch(&name, |now| eprintln!("{}: {}", now.file, now.done))?,
//! };
//! # Ok::<(), raddle_hub::Error>(())
//! ```
//!
//! - **The cache is that of `huggingface_hub`**, locks included, so a file is downloaded once for all programs.
//! - **A file in the cache is whole.** It gets its name only once its size and checksum are right.
//! - **The hub is untrusted.** No name that it gives can lead out of the cache.

mod cache;
mod choice;
mod client;
mod error;
mod hub;
mod location;
mod transfer;

pub use error::{Error, Result};
pub use hub::Hub;
pub use location::{Location, RepoName};
pub use transfer::Progress;
