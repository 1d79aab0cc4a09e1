//! The interface between the scheduler and its backends.
//!
//! The crate has two layers. A backend implements the lower one, [`Backend`], [`Memory`] and [`Executable`]: it
//! allocates, compiles lists of [`Command`]s and runs them, and decides nothing. The upper one, [`Device`],
//! [`Buffer`] and [`Program`], wraps any backend and holds all the synchronisation, once:
//!
//! - **Every device is an asynchronous queue with a timeline.** A submission waits on [`Timepoint`]s and signals one.
//!   A backend that simply computes inside `submit` gets a thread, and so becomes asynchronous too.
//! - **Backends never wait for each other.** A submission goes to its backend only once the foreign timepoints are
//!   reached. wgpu could not express such a wait, and a GPU that waited for the CPU could time out.
//! - **The host touches a buffer only through a guard**, which waits for the work that it conflicts with, maps and
//!   unmaps where a mapping cannot last (wgpu), and flushes or invalidates where memory is not coherent. Submitting
//!   work on a buffer that a guard holds is an error.
//! - **Nothing is freed in use.** A program keeps its buffers, and waits for its last run when it is dropped.
//! - **Failure is a value.** A device that has failed wakes every waiter with the error.
//!
//! What this crate cannot know is whether submissions are ordered among themselves. So [`Device::submit`] is
//! `unsafe`, and the scheduler calls it only for plans that it has verified.

mod backend;
mod buffer;
mod command;
mod device;
mod error;
mod event;
mod guard;
mod heap;
mod host;
mod memory;
mod program;
mod queue;
pub mod sync;
mod timeline;
mod tracker;

pub use backend::{
    Backend, Barriers, Capabilities, DeviceInfo, DeviceKind, Executable, Execution, Span, Support, Timing,
};
pub use buffer::{Buffer, BufferSpec};
pub use command::{BufferId, Command, Dispatch, Region, Relay};
pub use device::Device;
pub use error::{Error, Fault};
pub use event::{BufferKey, Contents, Event, HostAccess, Observer, PageOwner, QueueKey, Submission, Work};
pub use guard::{RawBuffer, ReadGuard, WriteGuard};
pub use heap::{Charge, Heap, Tally};
pub use host::{HostCommand, HostDispatch, HostMemory, HostOperand};
pub use memory::{ALIGNMENT, Address, Memory, MemoryKind, Usage};
pub use program::{Bindings, Program};
pub use timeline::Timepoint;
