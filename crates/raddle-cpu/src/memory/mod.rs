//! The memory that kernels work in.

mod scratch;
mod shared;
mod upcoming;

use memmap2::MmapMut;
use raddle_backend::{Fault, HostMemory};

pub(crate) use self::scratch::{ScratchPlan, Slots};
pub(crate) use self::shared::{Shared, cells};
pub(crate) use self::upcoming::{Notice, Upcoming};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;

/// Zeroed pages, huge ones where the system gives them, that take up RAM only once they are written.
pub(crate) fn allocate(bytes: u64) -> Result<HostMemory, Fault> {
    let pages =
        usize::try_from(bytes).ok().and_then(|bytes| MmapMut::map_anon(bytes).ok()).ok_or(Fault::OutOfMemory)?;
    // Linux joins neighbouring mappings that have the same advice, so matrices smaller than a huge page share one.
    // A kernel without huge pages refuses, which costs only speed.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages.into())
}
