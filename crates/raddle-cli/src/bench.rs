//! `raddle bench`.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::value_parser;
use fastrand::Rng;
use raddle::backend::Timing;
use raddle::sched::Trace;
use raddle::{Engine, Model, Sampling, Speculation, TokenGenerator};
use serde_json::{Value, json};

use crate::options::{EngineArgs, ModelArg, TraceArg, check_fit};
use crate::{console, profile};

/// How long a row runs before it is timed, at least. An idle GPU takes some tenths of a second to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(500);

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
    /// Timed runs of each row, after those that warm up
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Generate with guesses from the context, for one sequence
    #[arg(long)]
    speculate: bool,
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
    let most = |tokens: fn(&Test) -> u32| tests.iter().map(tokens).max().unwrap_or(0) as usize;
    let mut options =
        args.engine.options(&model, most(|test| test.depth.saturating_add(test.prompt)), most(|test| test.generated));
    // Speed does not depend on what the model was trained for.
    options.context =
        options.context.or(Some(options.least_context(&model).max(context.try_into().unwrap_or(u32::MAX))));
    options.sequences = tests.iter().map(|test| test.sequences).fold(1, u32::max);
    options.timing = if args.profile { Timing::On } else { Timing::Off };
    check_fit(&model, &options, context)?;
    let mut devices = args.engine.open()?;
    if args.profile {
        devices.measure(&options.memory_limits)?;
    }
    let mut engine = args.trace.load(&devices, &model, options)?;
    engine.pack()?;

    let (mut out, mut rows, mut whole) = (stdout().lock(), Vec::new(), Trace::default());
    if args.output == Format::Md {
        writeln!(out, "| {:20} | {:>22} |\n|:{:-<21}|{:->23}:|", "test", "t/s", "", "")?;
    }
    for alike in tests.chunk_by(|a, b| (a.depth, a.sequences) == (b.depth, b.sequences)) {
        let speculation = if args.speculate { Speculation::Ngrams } else { Speculation::Off };
        let mut bench = Bench::new(&mut engine, alike[0], speculation)?;
        for &test in alike {
            bench.warm_up(test)?;
            let (speeds, trace) = bench.repeat(test, args.repetitions)?;
            let mean = speeds.iter().sum::<f64>() / speeds.len() as f64;
            let deviation = (speeds.iter().map(|speed| (speed - mean).powi(2)).sum::<f64>()
                / (speeds.len() - 1).max(1) as f64)
                .sqrt();
            if args.output == Format::Md {
                writeln!(out, "| {:20} | {:>22} |", test.name(), format!("{mean:.2} ± {deviation:.2}"))?;
            }
            rows.push(json!({
                "model_filename": args.model.model.to_string_lossy(),
                "n_prompt": test.prompt, "n_gen": test.generated, "n_depth": test.depth, "n_seq": test.sequences,
                "avg_ts": mean, "stddev_ts": deviation, "samples_ts": speeds,
            }));
            if args.profile {
                let context = test.depth + (test.prompt + test.generated).div_ceil(2);
                console::note(profile::table(&trace, context, bench.generator.engine().machine()).trim_end());
            }
            whole.events.extend(trace.events);
        }
    }
    if args.output == Format::Json {
        writeln!(out, "{:#}", Value::Array(rows))?;
    }
    args.trace.write(&whole)
}

/// Runs tests of one depth and number of sequences the way `raddle run` would, with the default sampling.
struct Bench<'a> {
    generator: TokenGenerator<'a>,
    rng: Rng,
    /// For each sequence, the tokens that fill the depth.
    contexts: Vec<Vec<u32>>,
}

impl<'a> Bench<'a> {
    fn new(engine: &'a mut Engine, test: Test, speculation: Speculation<'a>) -> Result<Self> {
        let sampling = |seed| Sampling { seed: Some(seed), ..Sampling::default() };
        let samplings = Vec::from_iter((0..test.sequences.into()).map(sampling));
        let generator = TokenGenerator::new(engine, &samplings)?.with_speculation(speculation)?;
        let mut bench = Self { generator, rng: Rng::with_seed(0), contexts: vec![Vec::new(); samplings.len()] };
        bench.contexts = bench.contexts_and(test.depth);
        Ok(bench)
    }

    /// Each context with `count` random tokens after it.
    fn contexts_and(&mut self, count: u32) -> Vec<Vec<u32>> {
        let vocab = self.generator.engine().vocab() as u32;
        let extend =
            |context: &Vec<u32>| context.iter().copied().chain((0..count).map(|_| self.rng.u32(..vocab))).collect();
        self.contexts.iter().map(extend).collect()
    }

    fn warm_up(&mut self, test: Test) -> Result<()> {
        // A quick first run may have spent its time compiling, with the devices idle.
        let mut time = Some(self.run(test)?.0).filter(|&time| time > 4 * WARM_UP).unwrap_or_default();
        while time < WARM_UP {
            time += self.run(test)?.0;
        }
        Ok(())
    }

    /// The tokens a second of each run, and the trace of them all.
    fn repeat(&mut self, test: Test, repetitions: u32) -> Result<(Vec<f64>, Trace)> {
        let (mut speeds, mut whole) = (Vec::new(), Trace::default());
        for _ in 0..repetitions {
            let (time, trace) = self.run(test)?;
            speeds.push(f64::from(test.prompt + test.generated * test.sequences) / time.as_secs_f64());
            whole.events.extend(trace.events);
        }
        Ok((speeds, whole))
    }

    /// Times a prompt up to its first token, or generation from one token on.
    fn run(&mut self, test: Test) -> Result<(Duration, Trace)> {
        let prompts = self.contexts_and(test.prompt.max(1));
        let [contexts, prompts] =
            [&self.contexts, &prompts].map(|texts| Vec::from_iter(texts.iter().map(Vec::as_slice)));
        self.generator.prefill(&contexts)?;
        self.generator.engine().drain()?;
        self.generator.engine().take_trace()?;
        let start = Instant::now();
        self.generator.start(&prompts, test.generated.max(1) as usize)?;
        while self.generator.next_round()?.is_some() {}
        Ok((start.elapsed(), self.generator.engine().take_trace()?))
    }
}
