//! The race that corrupts long prompts on integrated GPUs, and the safe form of the same loop.
//!
//! The GPU reads the token buffer in place, so nothing copies it and nothing waits, and the host overwrites it with
//! the next micro-batch. Here that takes `unsafe`.
//!
//! ```text
//! cargo run --example uma_race               # shows both forms, on Vulkan and on a simulator that reads late
//! SANITIZE=1 cargo run --example uma_race    # reports the write-after-read, whatever the timing, and exits 66
//! ```

use std::error::Error;

use raddle::backend::Backend;
use raddle::devices::open_backend;
use raddle::ir::{Blob, Builder, DType, Extents};
use raddle::sched::{Machine, Planner, Preferences, Session, SessionOptions};
use raddle_sim::{Pace, Sim, SimOptions};

const PROMPT: u32 = 4096;
const MICRO_BATCH: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Safe,
    Planted,
}

/// Feeds a prompt into a cache, a micro-batch at a time, and counts the tokens that arrive wrong.
fn corrupted_tokens(backend: Box<dyn Backend>, form: Form) -> Result<usize, Box<dyn Error>> {
    // Token `i` is embedded as the number `i`, and the prompt is 0, 1, 2...
    let embeddings: Vec<f32> = (0..PROMPT).map(|token| token as f32).collect();
    let g = Builder::new();
    let (tokens, ids) = g.input("tokens", DType::U32, MICRO_BATCH, 1);
    let (positions, places) = g.input("positions", DType::U32, MICRO_BATCH, 1);
    let embedded = g.weight("embeddings", DType::F32, PROMPT, 1, Blob::from_values(&embeddings)).rows(ids);
    let cache = g.output(g.state("cache", PROMPT, 1).set_rows(embedded, places).value());

    let planner = Planner::new(&g.finish()?, &Machine::new(vec![backend])?, &Preferences::default(), Extents::ONES)?;
    // One slot makes it one token buffer, as in the engines that have the fault.
    let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() })?;
    let class = session.prepare(Extents::ONES)?;
    let mut last = None;
    for batch in Vec::from_iter(0..PROMPT).chunks(MICRO_BATCH as usize) {
        let mut run = session.begin(class, Extents::ONES)?;
        match form {
            // The guard waits until the device has read the last micro-batch.
            Form::Safe => run.set(tokens, batch)?,
            // SAFETY: not upheld; this is the fault. The previous run may still be reading these bytes.
            Form::Planted => unsafe { run.set_unguarded(tokens, batch) }?,
        }
        run.set(positions, batch)?;
        last = Some(run.submit()?);
    }
    let cache = session.read(last.ok_or("the prompt is empty")?, cache)?;
    Ok(cache.iter().zip(&embeddings).filter(|(found, expected)| found != expected).count())
}

fn main() -> Result<(), Box<dyn Error>> {
    for form in [Form::Safe, Form::Planted] {
        let on_vulkan = corrupted_tokens(open_backend("vulkan".parse()?)?, form)?;
        let late = Sim::new(SimOptions { pace: Pace::Late, ..SimOptions::unified("late simulator") });
        let when_late = corrupted_tokens(Box::new(late), form)?;
        println!("{form:?}: of {PROMPT} tokens, {on_vulkan} are corrupted on Vulkan and {when_late} under late reads");
        // On a real device the planted form may be lucky. The safe form needs no luck.
        assert_eq!(on_vulkan + when_late > 0, form == Form::Planted);
    }
    Ok(())
}
