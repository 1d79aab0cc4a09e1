//! The passes, in the order in which a [`Planner`](crate::Planner) runs them.

mod clock;
mod copies;
mod cut;
mod free_list;
mod fuse;
mod memory;
mod place;
mod prefetch;
mod shard;
mod split;
mod syncs;

pub use copies::{Schedule, insert_copies};
pub use cut::cut;
pub use fuse::fuse;
pub use memory::assign_memory;
pub(crate) use place::place_seated;
pub use place::{Placed, place};
pub use prefetch::prefetch;
pub use shard::{Sharded, shard};
pub use split::{Splits, split};
pub use syncs::insert_syncs;
