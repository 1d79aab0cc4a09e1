//! Element and block formats: their layout and their exact decoding.
//!
//! Every block format is one [`BlockFormat`]: constant data that says where each bit lies and what it stands for. The
//! decoder here, and each backend's repacking and kernels, are derived from that description, so only this crate
//! knows where a file keeps which bit.

mod block;
mod dtype;
mod field;
mod formats;

pub use block::{BlockFormat, Factor, Fields, MAX_BLOCK_LEN, Offset, Scaling};
pub use dtype::DType;
pub use field::{Encoding, Field, Part, Place};
pub use formats::*;
