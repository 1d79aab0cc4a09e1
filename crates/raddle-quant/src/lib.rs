//! Element and block formats: their layout and their exact decoding.
//!
//! Every block format is one [`BlockFormat`]: a few constants and a function that takes a block apart into
//! [`Fields`]. The decoder here, and each backend's repacking and kernels, are written against that description, so
//! only this crate knows where a file keeps which bit.

mod block;
mod dtype;

pub use block::{BlockFormat, Fields, MAX_BLOCK_LEN, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0, Scaling};
pub use dtype::DType;
