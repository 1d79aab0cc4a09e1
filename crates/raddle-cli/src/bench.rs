//! `raddle bench`.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use clap::value_parser;
use fastrand::Rng;
use raddle::backend::Timing;
use raddle::sched::Trace;
use raddle::{Engine, Feed, Model, SequenceId, Want};
use serde_json::{Value, json};

use crate::options::{EngineArgs, ModelArg, TraceArg, check_fit};
use crate::profile;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Prompt lengths, comma-separated; 0 skips
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Numbers of tokens to generate, comma-separated; 0 skips
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the context, comma-separated
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// Sequences that generate at once, comma-separated; the speed is their total
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", value_parser = value_parser!(u32).range(1..))]
    sequences: Vec<u32>,
    /// Timed runs of each row, after one that warms up
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repetitions: u32,
    /// The format
    #[arg(short, long, value_enum, default_value = "md")]
    output: Format,
    /// Also print to standard error where each row's device time went; timestamps slow a GPU down a little
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    trace: TraceArg,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Md,
    Json,
}

/// One row. It has a prompt or generation, not both.
#[derive(Clone, Copy)]
struct Test {
    prompt: u32,
    generated: u32,
    depth: u32,
    sequences: u32,
}

impl Test {
    fn name(self) -> String {
        let work = if self.prompt > 0 { format!("pp{}", self.prompt) } else { format!("tg{}", self.generated) };
        let sequences = if self.sequences > 1 { format!(" x{}", self.sequences) } else { String::new() };
        let depth = if self.depth > 0 { format!(" @ d{}", self.depth) } else { String::new() };
        work + &sequences + &depth
    }

    fn context(self) -> usize {
        (self.depth as usize + self.prompt as usize + self.generated as usize).saturating_mul(self.sequences as usize)
    }
}

impl Args {
    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &depth in &self.n_depth {
            tests.extend(self.n_prompt.iter().map(|&prompt| Test { prompt, generated: 0, depth, sequences: 1 }));
            for &sequences in &self.sequences {
                tests.extend(self.n_gen.iter().map(|&generated| Test { prompt: 0, generated, depth, sequences }));
            }
        }
        tests.retain(|test| test.prompt > 0 || test.generated > 0);
        tests
    }
}

pub fn main(args: &Args) -> Result<()> {
    let (model, tests) = (Model::open(args.model.locate()?)?, args.tests());
    let context = tests.iter().map(|test| test.context()).max().unwrap_or(1);
    let mut options = args.engine.options(&model, context);
    if !args.engine.has_context() {
        // Speed does not depend on what the model was trained for.
        options.context = options.context.max(u32::try_from(context).ok());
    }
    options.sequences = tests.iter().map(|test| test.sequences).fold(1, u32::max);
    options.timing = if args.profile { Timing::On } else { Timing::Off };
    check_fit(&model, &options, context)?;
    let mut bench =
        Bench { engine: args.trace.load(&model, options)?, rng: Rng::with_seed(0), sequences: Vec::new(), depth: 0 };

    let (mut out, mut rows, mut whole) = (stdout().lock(), Vec::new(), Trace::default());
    if args.output == Format::Md {
        writeln!(out, "| {:20} | {:>22} |\n|:{:-<21}|{:->23}:|", "test", "t/s", "", "")?;
    }
    for test in tests {
        bench.fill(test)?;
        bench.time(test)?;
        bench.engine.take_trace()?;
        let speeds: Vec<f64> = (0..args.repetitions).map(|_| bench.time(test)).collect::<Result<_>>()?;
        let mean = speeds.iter().sum::<f64>() / speeds.len() as f64;
        let deviation =
            (speeds.iter().map(|speed| (speed - mean).powi(2)).sum::<f64>() / (speeds.len() - 1).max(1) as f64).sqrt();
        if args.output == Format::Md {
            writeln!(out, "| {:20} | {:>22} |", test.name(), format!("{mean:.2} ± {deviation:.2}"))?;
        }
        rows.push(json!({
            "model_filename": args.model.model.to_string_lossy(),
            "n_prompt": test.prompt, "n_gen": test.generated, "n_depth": test.depth, "n_seq": test.sequences,
            "avg_ts": mean, "stddev_ts": deviation, "samples_ts": speeds,
        }));
        let trace = bench.engine.take_trace()?;
        if args.profile {
            eprint!("{}", profile::table(&trace, test.depth + (test.prompt + test.generated).div_ceil(2)));
        }
        whole.events.extend(trace.events);
    }
    if args.output == Format::Json {
        writeln!(out, "{:#}", Value::Array(rows))?;
    }
    args.trace.write(&whole)
}

struct Bench {
    engine: Engine,
    rng: Rng,
    /// Between tests, each holds `depth` tokens.
    sequences: Vec<SequenceId>,
    depth: u32,
}

impl Bench {
    fn tokens(&mut self, count: u32) -> Vec<u32> {
        (0..count).map(|_| self.rng.u32(..self.engine.vocab() as u32)).collect()
    }

    /// Leaves just the sequences that `test` starts from, keeping those that the last test had.
    fn fill(&mut self, test: Test) -> Result<()> {
        let kept = if test.depth == self.depth { self.sequences.len().min(test.sequences as usize) } else { 0 };
        self.sequences.drain(kept..).for_each(|sequence| self.engine.release(sequence));
        self.depth = test.depth;
        for _ in kept..test.sequences as usize {
            let (sequence, tokens) = (self.engine.new_sequence(), self.tokens(test.depth));
            if !tokens.is_empty() {
                self.engine.feed(sequence, &tokens)?;
            }
            self.sequences.push(sequence);
        }
        Ok(self.engine.drain()?)
    }

    /// Tokens a second. As when a token is sampled, each step's logits reach the host before the next one is queued.
    fn time(&mut self, test: Test) -> Result<f64> {
        let tokens = self.tokens(test.prompt + test.generated * test.sequences);
        let mut feeds = Vec::with_capacity(self.sequences.len());
        let start = Instant::now();
        if test.prompt > 0 {
            let step = self.engine.feed(self.sequences[0], &tokens)?;
            self.engine.logits(step)?;
        } else {
            for tokens in tokens.chunks(self.sequences.len()) {
                let feed = |(&sequence, tokens)| Feed { sequence, tokens, logits: Want::Last };
                feeds.splice(.., self.sequences.iter().zip(tokens.chunks(1)).map(feed));
                let step = self.engine.step(&feeds)?;
                self.engine.logits(step)?;
            }
        }
        let speed = tokens.len() as f64 / start.elapsed().as_secs_f64();
        self.sequences.iter().try_for_each(|&sequence| self.engine.truncate(sequence, test.depth as usize))?;
        Ok(speed)
    }
}
