//! What the GPU backends share, free of any GPU API.
//!
//! - **Discovery.** Each API describes its adapters as [`AdapterInfo`]. Those with the same [`Identity`] are one
//!   physical device, and [`why_no_gpu`] tells a user who has none what to do.
//! - **Memory.** A [`Ledger`] counts what a backend holds, and turns its adapter's heaps into pools to budget.
//! - **Translation.** A [`Script`] is a list of commands as shader launches and copies, [`Pipelines`] compiles each
//!   shader once, a [`CacheFolder`] keeps the results, and a [`Clock`] turns a device's timestamps into the
//!   host's time.

mod adapter;
mod cache;
mod clock;
mod diagnosis;
mod ledger;
mod options;
mod pipelines;
mod script;
#[doc(hidden)]
pub mod testing;

pub use adapter::{AdapterInfo, Heap, HeapKind, Identity, Limits, rank};
pub use cache::{CacheFile, CacheFolder};
pub use clock::Clock;
pub use diagnosis::{Unavailable, diagnose, why_no_gpu};
pub use ledger::Ledger;
pub use options::{Imports, MemoryPath, Options};
pub use pipelines::Pipelines;
pub use raddle_shaders::{Features, MatrixShape, Subgroups};
pub use script::{BINDING_GRANULE, BoundLaunch, Interval, Resource, Script, Step, Transfer, check_binding, support};
