//! Turns a model's name on the Hugging Face Hub into a local folder.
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

mod error;
mod hub;
mod location;

pub use error::{Error, Result};
pub use hub::{Hub, Progress};
pub use location::{Location, RepoName};
