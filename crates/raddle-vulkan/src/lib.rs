//! The Vulkan backend: devices, memory and submission. The kernels come from `raddle-shaders`.
//!
//! - **The loader is opened at run time**, so a program starts without it and gets an [`Unavailable`] with a remedy.
//! - **Everything is recorded in `compile`.** A run writes four row counts to a uniform buffer and makes one
//!   `vkQueueSubmit`, which signals the device's timeline semaphore.
//! - **The host reaches the device's memory in place where it can.** Kernels read uploads where the host wrote them.
//!   With unified memory, weights are packed straight into their buffers and results are read where they were written.
//!   Weights that keep their file's layout are [imported](Imports) there, and not copied at all.
//! - **Shaders run unchecked**: no bounds checks, loop bounds or zeroed workgroup memory. The conformance suite shows
//!   that they touch only what they declare.
//! - **Two functions of the shaders are replaced in their SPIR-V**, where a trial at opening shows that the driver holds
//!   cooperative matrices as they expect. Weights then reach the matrix units and skip workgroup memory.
//! - **`RADDLE_VULKAN_VALIDATION=1`** turns on the Khronos validation layer with synchronization validation. Its first
//!   message fails every later call, and panics at teardown, so that no test can overlook it.
//!
//! ```no_run
//! let adapters = raddle_vulkan::adapters()?;
//! let device = raddle_backend::Device::new(Box::new(adapters[0].open()?), None)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod allocator;
mod backend;
mod cache;
mod context;
mod descriptors;
mod device;
mod elements;
mod executable;
mod heaps;
mod import;
mod instance;
mod memory;
mod pipeline;
mod queue;
mod record;
mod spirv;
mod survey;
#[doc(hidden)]
pub mod testing;
mod timestamps;
mod transfer;
mod validation;

pub use adapter::{Adapter, adapters};
pub use backend::Vulkan;
pub use raddle_gpu::{AdapterInfo, Features, Imports, Limits, MemoryPath, Options, Unavailable, why_no_gpu};
#[doc(hidden)]
pub use survey::describe;
