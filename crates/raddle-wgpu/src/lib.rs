//! The wgpu backend, which reaches Metal, DirectX 12 and Vulkan. The kernels and the choice among them come from
//! `raddle-shaders`, as they do for `raddle-vulkan`. It differs from that backend where WebGPU makes it:
//!
//! - **Every run is encoded anew**, since a command buffer can be submitted only once. Pipelines and bind groups are
//!   made in `compile`, and a run that repeats is encoded while the one before it is on the device.
//! - **wgpu places the barriers**, between any two commands that share a buffer which one of them may write.
//! - **A buffer cannot be mapped while it is in use**, so guards map and unmap it. With unified memory kernels use such
//!   buffers in place; elsewhere they are only the ends of copies.
//! - **Subgroup sizes cannot be chosen**, so kernels use subgroups only on devices that have one size.
//! - **There is no second queue, and no import** of weights in place.
//! - **Only on Vulkan does wgpu notice that work has failed.** On Metal and DirectX 12 each submission counts its own
//!   passes, and a wait that finds too few reports the device lost.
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
mod receipt;
#[doc(hidden)]
pub mod testing;
mod timeline;
mod timestamps;

pub use adapter::{Adapter, adapters};
pub use backend::Wgpu;
pub use raddle_gpu::{AdapterInfo, Features, Imports, Limits, MemoryPath, Options, Unavailable, why_no_gpu};
