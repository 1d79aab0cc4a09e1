//! The wgpu backend, which reaches Metal, DirectX 12 and Vulkan. The kernels and the choice among them come from
//! `raddle-shaders`, as they do for `raddle-vulkan`. It differs from that backend where WebGPU makes it:
//!
//! - **Every run is encoded anew**, since a command buffer can be submitted only once. Pipelines and bind groups are
//!   made in `compile`.
//! - **wgpu places the barriers**, between any two commands that share a buffer which one of them may write.
//! - **A buffer cannot be mapped while it is in use**, so guards map and unmap it. With unified memory kernels use such
//!   buffers in place; elsewhere they are only the ends of copies.
//! - **Subgroup sizes cannot be chosen**, and there is no second queue.
//! - **Only on Vulkan does a wait notice a lost device.** wgpu takes a failed Metal command buffer, and the fence of a
//!   removed DirectX 12 device, for completed work, so results there may be wrong with no error.
//!
//! ```no_run
//! let adapters = raddle_wgpu::adapters()?;
//! let device = raddle_backend::Device::new(Box::new(adapters[0].open()?), None)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod backend;
mod context;
mod executable;
mod memory;
mod native;
mod pipeline;
#[doc(hidden)]
pub mod testing;
mod timestamps;

pub use adapter::{Adapter, adapters};
pub use backend::Wgpu;
pub use raddle_gpu::{AdapterInfo, Features, Limits, MemoryPath, Options, Unavailable, why_no_gpu};
