//! Streaming.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use raddle_text::ControlTokens::{AsText, Parse};
use raddle_text::Tokenizer;

use crate::{both_forms, fixture};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system allocator unchanged, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, by way of `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_character_is_held_back_until_it_is_whole() {
    for tokenizer in both_forms().into_iter().chain([Tokenizer::open(fixture("gemma3.gguf")).unwrap()]) {
        let mut decoder = tokenizer.decoder();
        let ids = tokenizer.encode("𓀀", AsText).unwrap();
        assert_eq!(ids.iter().map(|&id| decoder.push(id).to_owned()).collect::<Vec<_>>(), ["", "", "", "𓀀"]);
        assert_eq!(decoder.finish(), "");
        assert_eq!(decoder.push(ids[0]), "");
        assert_eq!(decoder.finish(), "\u{fffd}");
    }
}

#[test]
fn control_tokens_and_ids_past_the_vocabulary_are_silent() {
    for tokenizer in both_forms() {
        let mut ids = tokenizer.encode("a<|im_end|><think>b", Parse).unwrap();
        ids.extend([tokenizer.vocab_size() as u32, u32::MAX]);
        let mut decoder = tokenizer.decoder();
        assert_eq!(ids.iter().map(|&id| decoder.push(id).to_owned()).collect::<String>(), "a<think>b");
    }
}

#[test]
fn any_stream_adds_up_to_the_whole_text_without_allocating() {
    let [tokenizer, _] = both_forms();
    let mut rng = fastrand::Rng::with_seed(0);
    let ids: Vec<u32> = (0..20_000).map(|_| rng.u32(..tokenizer.vocab_size() as u32 + 8)).collect();
    let whole = tokenizer.decode(&ids);
    let (mut decoder, mut streamed) = (tokenizer.decoder(), String::with_capacity(whole.len()));
    let before = ALLOCATIONS.get();
    for &id in &ids {
        streamed += decoder.push(id);
    }
    streamed += decoder.finish();
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(streamed, whole);
}
