//! A decode step allocates nothing, on any thread. A graph or a plan could not be built without allocating. And
//! what an engine does allocate, it frees.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use raddle::text::{Message, Tokenizer};
use raddle::{Engine, EngineOptions, Generator, Llm, Model, Sampling};
use raddle_bench::{Fill, Shape};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The only test of this program, since the counts are the whole process's.
#[test]
fn memory_is_taken_only_while_it_is_needed() {
    decoding_sampling_and_detokenizing_allocate_nothing();
    dropping_a_model_frees_everything();
}

/// A thread, a buffer or a mapping that stayed would keep its handle on the heap.
fn dropping_a_model_frees_everything() {
    for devices in ["cpu"].into_iter().chain(raddle_vulkan::testing::adapter().map(|_| "vulkan")) {
        let (devices, context) = (devices.parse().unwrap(), Some(256));
        let options = EngineOptions { devices, context, micro_batch: 2, sequences: 2, ..EngineOptions::default() };
        // The first round fills what the process keeps for all engines. Each ends with replies under way.
        let [_, (_, before), (loaded, after)] = [(); 3].map(|()| {
            let llm = Llm::load_with("data/families/llama", &options).unwrap();
            let mut responses = ["a", "b", "c"].map(|text| llm.chat(&[Message::user(text)]).unwrap());
            responses[0].next().unwrap().unwrap();
            let loaded = LIVE_BYTES.load(Ordering::Relaxed);
            drop(llm);
            drop(responses);
            (loaded, LIVE_BYTES.load(Ordering::Relaxed))
        });
        assert!(loaded > after, "the allocator is not counting");
        assert_eq!(after, before, "with {:?}", options.devices);
    }
}

fn decoding_sampling_and_detokenizing_allocate_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // The vocabulary stops short of the tokens that would end the reply.
    Shape { vocab: 250, ..Shape::TINY }.write(file.path(), Fill::Random).unwrap();
    let (model, tokenizer) = (Model::open(file.path()).unwrap(), Tokenizer::open("data/families/llama").unwrap());
    let mut setups = vec![("cpu", None)];
    setups.extend(
        raddle_vulkan::testing::adapter().map(|_| [("vulkan", None), ("vulkan", Some(2))]).into_iter().flatten(),
    );
    for (devices, gpu_layers) in setups {
        let options = EngineOptions {
            devices: devices.parse().unwrap(),
            gpu_layers,
            context: Some(256),
            micro_batch: 4,
            ..EngineOptions::default()
        };
        let start = ALLOCATIONS.load(Ordering::Relaxed);
        let mut engine = Engine::load(&model, &options).unwrap();
        engine.prepare().unwrap();
        let mut generator =
            Generator::new(&mut engine, &tokenizer, Sampling { seed: Some(1), ..Sampling::default() }).unwrap();
        let mut reply = generator.reply(&[5], None).unwrap();
        // The first tokens fill both ring slots and size the buffers; the others cross into a new page.
        let [warm, end] = [8, 70].map(|tokens| {
            (0..tokens).for_each(|_| assert!(reply.next_piece().unwrap().is_some()));
            ALLOCATIONS.load(Ordering::Relaxed)
        });
        assert!(warm > start, "the allocator is not counting");
        assert_eq!(end - warm, 0, "on {devices} with {gpu_layers:?} layers");
    }
}
