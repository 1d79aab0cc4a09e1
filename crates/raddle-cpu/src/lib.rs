//! The CPU backend: a thread pool and SIMD kernels.
//!
//! - **Formats plus instruction sets.** Each kernel is written once, over a small vector trait and the description of
//!   a weight format. The instruction set is chosen at run time; see [`Isa`].
//! - **A lane is an output.** Weights are interleaved by rows and keys by positions, so that an inner loop multiplies
//!   vectors by broadcast activations, and neither shuffles nor sums across lanes.
//! - **Results do not depend on batching.** For one instruction set, every element of a result has the same bits
//!   whatever the thread count, the other rows, the page numbers, the weights' layout and the fusion.
//! - **A run allocates nothing.** All working memory is scratch that the plan provides.
//!
//! ```
//! use raddle_backend::Backend;
//! use raddle_cpu::{Cpu, CpuOptions};
//!
//! let cpu = Cpu::new(CpuOptions::default())?;
//! assert_eq!(cpu.info().name, "cpu");
//! # Ok::<(), raddle_cpu::CpuError>(())
//! ```

mod attention;
mod backend;
mod deferred;
mod isa;
mod math;
mod matmul;
mod memory;
mod pool;
mod program;
mod recurrent;
mod rows;
mod sample;
mod simd;

pub use backend::{Cpu, CpuError, CpuOptions};
pub use isa::Isa;
pub use sample::{Shortlist, log_softmax};
