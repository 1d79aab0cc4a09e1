//! Measures what guessing from the context gains or costs on the CPU, for one model and prompt.
//!
//! ```text
//! cargo run --release --example speculation_gain -- MODEL PROMPT_FILE TEMPERATURE TOKENS PAIRS
//! ```
//!
//! A shared machine changes its speed from second to second by more than the cost that is looked for. So each pair of
//! replies, which have the same seed and text, is timed back to back, and the pairs' ratios give an interval.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use raddle::text::{ChatTemplate, Message, TextData, Tokenizer};
use raddle::{Engine, EngineOptions, Generator, Model, Sampling, Speculation};

fn main() -> Result<(), Box<dyn Error>> {
    let [path, prompt, temperature, tokens, pairs] = &Vec::from_iter(env::args().skip(1))[..] else {
        return Err("expected MODEL PROMPT_FILE TEMPERATURE TOKENS PAIRS".into());
    };
    let (temperature, tokens, pairs): (f32, usize, u64) = (temperature.parse()?, tokens.parse()?, pairs.parse()?);
    if pairs < 6 {
        return Err("an interval takes at least 6 pairs".into());
    }
    let data = TextData::read(path)?;
    let tokenizer = Tokenizer::new(&data)?;
    let prompt = ChatTemplate::new(&data)?.encode(&tokenizer, &[Message::user(fs::read_to_string(prompt)?)])?;
    let options = EngineOptions { devices: "cpu".parse()?, ..EngineOptions::default() };
    let mut engine = Engine::load(&Model::open(path)?, &options)?;
    engine.prepare()?;

    // The text, and the seconds from its first token to its last. Each generator starts with nothing learnt.
    let mut time = |seed: u64, speculation: Speculation<'static>| -> raddle::Result<(String, f64)> {
        let sampling = Sampling { temperature, seed: Some(seed), ..Sampling::default() };
        let mut generator = Generator::new(&mut engine, &tokenizer, sampling)?.with_speculation(speculation)?;
        let mut reply = generator.last_reply(&prompt, Some(tokens))?;
        let (mut text, start) = (reply.next_piece()?.unwrap_or_default().to_owned(), Instant::now());
        while let Some(piece) = reply.next_piece()? {
            text.push_str(piece);
        }
        Ok((text, start.elapsed().as_secs_f64()))
    };
    let mut ratios = Vec::new();
    for seed in 0..pairs {
        // They take turns to go first.
        let (plain, guessed) = if seed % 2 == 0 {
            (time(seed, Speculation::Off)?, time(seed, Speculation::Ngrams)?)
        } else {
            let guessed = time(seed, Speculation::Ngrams)?;
            (time(seed, Speculation::Off)?, guessed)
        };
        assert_eq!(plain.0, guessed.0, "speculation has changed the text");
        ratios.push(plain.1 / guessed.1);
    }
    ratios.sort_by(f64::total_cmp);
    // The count of ratios below the true median is binomial, with a standard deviation of half this root.
    let (last, middle) = (ratios.len() - 1, ratios.len() / 2);
    let outer = middle.saturating_sub((ratios.len() as f64).sqrt().ceil() as usize);
    let (median, low, high) = ((ratios[middle] + ratios[last - middle]) / 2.0, ratios[outer], ratios[last - outer]);
    println!("{median:.3} times the speed; with 95% confidence the median is from {low:.3} to {high:.3}");
    Ok(())
}
