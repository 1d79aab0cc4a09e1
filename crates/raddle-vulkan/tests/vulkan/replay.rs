//! What is done once is not done again: runs allocate nothing, and pipelines outlast their process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use raddle_gpu::testing::Chain;
use raddle_vulkan::{Options, testing};

use crate::open;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn a_run_allocates_nothing_even_when_its_rows_change() {
    let Some(adapter) = testing::adapter() else { return };
    let mut chain = Chain::new(&open(&adapter, &Options::default()).unwrap()).unwrap();
    let before = ALLOCATIONS.get();
    assert!(before > 0, "allocations are not being counted");
    [1, 1, 200, 3].into_iter().try_for_each(|rows| chain.run(rows)).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn a_damaged_pipeline_cache_is_rebuilt() {
    let Some(adapter) = testing::adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let options = Options { cache: Some(folder.path().to_owned()), ..Options::default() };
    let session = || Chain::new(&open(&adapter, &options).unwrap()).unwrap().run(1).unwrap();
    session();
    let file = std::fs::read_dir(folder.path()).unwrap().next().expect("no cache was written").unwrap().path();
    session();
    std::fs::write(&file, "not a pipeline cache").unwrap();
    session();
    assert_ne!(std::fs::read(&file).unwrap(), b"not a pipeline cache");
}
