//! Times 16 streams of a batcher against the engine alone, and how long a prompt of 10,000 tokens stalls them.
//!
//! ```text
//! cargo run --release --example streams -- MODEL [DEVICES] [TOKENS]
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use raddle::text::Tokenizer;
use raddle::{
    Batcher, BatcherOptions, Engine, EngineOptions, Model, Request, Response, Result, Sampling, TokenGenerator,
};

const STREAMS: u32 = 16;
const LONG_PROMPT: u32 = 10_000;
const CHUNK: u32 = 512;
const PAIRS: usize = 5;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: streams MODEL [DEVICES] [TOKENS]")?;
    let devices = arguments.next().as_deref().unwrap_or("auto").parse()?;
    let tokens: usize = arguments.next().as_deref().unwrap_or("128").parse()?;
    let context = Some(16_384);
    let options = EngineOptions { devices, context, micro_batch: CHUNK, sequences: STREAMS, ..Default::default() };
    let model = Model::open(&path)?;
    let load = || Engine::load(&model, &options).and_then(|mut engine| engine.prepare().map(|()| engine));
    let (mut engine, batcher) =
        (load()?, Batcher::new(load()?, Arc::new(Tokenizer::open(&path)?), BatcherOptions::default())?);

    // The first pair warms up.
    for pair in 0..=PAIRS {
        let (alone, batched) = (in_lockstep(&mut engine, tokens)?, streamed(&batcher, tokens)?);
        let [alone, batched] = [alone, batched].map(|time| f64::from(STREAMS) * tokens as f64 / time.as_secs_f64());
        if pair > 0 {
            println!("engine {alone:.0} t/s, batcher {batched:.0} t/s: {:.3}", batched / alone);
        }
    }

    let prompt = Vec::from_iter((0..LONG_PROMPT).map(|at| at % 200));
    let (chunks, stall) = (LONG_PROMPT.div_ceil(CHUNK), longest_gap(&batcher, prompt.clone())?);
    let (sequence, start) = (engine.new_sequence(), Instant::now());
    engine.feed(sequence, &prompt)?;
    engine.drain()?;
    let chunk = start.elapsed() / chunks;
    println!("the longest stall is {stall:.1?}: {:.2} of the prompt's mean chunk", stall.div_duration_f64(chunk));
    Ok(())
}

/// As `raddle bench --sequences 16` does it.
fn in_lockstep(engine: &mut Engine, tokens: usize) -> Result<Duration> {
    let mut generator = TokenGenerator::new(engine, &[Sampling::default(); STREAMS as usize])?;
    let (prompts, start) = (Vec::from_iter(0..STREAMS), Instant::now());
    generator.start(&Vec::from_iter(prompts.chunks(1)), tokens)?;
    while generator.next_round()?.is_some() {}
    Ok(start.elapsed())
}

fn submit(batcher: &Batcher, prompt: Vec<u32>, limit: Option<usize>) -> Result<Response> {
    batcher.submit(Request { limit, ignores_end_of_turn: true, ..Request::new(prompt) })
}

/// With a thread for each reader.
fn streamed(batcher: &Batcher, tokens: usize) -> Result<Duration> {
    let start = Instant::now();
    std::thread::scope(|scope| {
        let read = |stream| scope.spawn(move || submit(batcher, vec![stream], Some(tokens))?.text());
        let readers = Vec::from_iter((0..STREAMS).map(read));
        readers.into_iter().try_for_each(|reader| reader.join().expect("a reader does not panic").map(drop))
    })?;
    Ok(start.elapsed())
}

/// The longest time between two tokens of a stream while the prompt is read. One sequence is left for that.
fn longest_gap(batcher: &Batcher, prompt: Vec<u32>) -> Result<Duration> {
    let mut streams: Vec<_> = (1..STREAMS).map(|stream| submit(batcher, vec![stream], None)).collect::<Result<_>>()?;
    streams[0].nth(8).transpose()?;
    let (finished, mut last, mut longest) = (batcher.metrics().finished, Instant::now(), Duration::ZERO);
    let _long = submit(batcher, prompt, Some(1))?;
    while batcher.metrics().finished == finished && streams[0].next().transpose()?.is_some() {
        longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
    }
    drop(streams);
    batcher.drain();
    Ok(longest)
}
