//! The tests, and how each kind of program is made to time them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// A prompt or generation, not both.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Test {
    #[serde(rename = "n_depth", default)]
    pub depth: u32,
    #[serde(rename = "n_gen")]
    pub generated: u32,
    #[serde(rename = "n_seq", default = "one")]
    pub sequences: u32,
    #[serde(rename = "n_prompt")]
    pub prompt: u32,
}

fn one() -> u32 {
    1
}

impl Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { generated: 0, prompt, .. } => write!(f, "pp{prompt}")?,
            Self { generated, sequences: 1, .. } => write!(f, "tg{generated}")?,
            Self { generated, sequences, .. } => write!(f, "tg{generated} x{sequences}")?,
        }
        if self.depth > 0 { write!(f, " @ d{}", self.depth) } else { Ok(()) }
    }
}

/// The best tokens a second so far.
pub type Speeds = BTreeMap<Test, f64>;

#[derive(clap::Args)]
pub struct Tests {
    /// Prompt lengths, comma-separated; 0 skips
    #[arg(short = 'p', value_name = "N", value_delimiter = ',', default_value = "512")]
    prompts: Vec<u32>,
    /// Generated tokens; 0 skips
    #[arg(short = 'n', value_name = "N", default_value_t = 128)]
    generated: u32,
    /// Depths, comma-separated
    #[arg(short, value_name = "N", value_delimiter = ',', default_value = "0")]
    depths: Vec<u32>,
    /// Sequences that generate at once, comma-separated
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1")]
    sequences: Vec<u32>,
    /// Repetitions within a command
    #[arg(short, value_name = "N", default_value_t = 3)]
    repetitions: u32,
}

impl Tests {
    pub fn time_raddle(&self, bench: &mut Command, model: &Path, speeds: &mut Speeds) -> Result<()> {
        bench.args(["-o", "json", "--sequences", &list(self.sequences.iter().copied())]);
        self.time_rows(bench, self.generated, model, speeds)
    }

    /// Times the tests of one sequence.
    pub fn time_peer(&self, mut peer: Command, model: &Path, speeds: &mut Speeds) -> Result<()> {
        let generated = if self.sequences.contains(&1) { self.generated } else { 0 };
        if generated == 0 && self.prompts == [0] {
            return Ok(());
        }
        self.time_rows(&mut peer, generated, model, speeds)
    }

    fn time_rows(&self, command: &mut Command, generated: u32, model: &Path, speeds: &mut Speeds) -> Result<()> {
        #[derive(Deserialize)]
        struct Row {
            #[serde(flatten)]
            test: Test,
            avg_ts: f64,
        }
        command.args(["-p", &list(self.prompts.iter().copied()), "-n", &generated.to_string()]);
        command.args(["-d", &list(self.depths.iter().copied()), "-r", &self.repetitions.to_string()]);
        for row in run::<Vec<Row>>(command, model)?.into_iter().flatten() {
            keep_best(speeds, row.test, row.avg_ts);
        }
        Ok(())
    }

    /// Times the others. Such a peer neither warms up nor repeats, so it gets each test once more than the
    /// repetitions, and keeps its best.
    pub fn time_batched_peer(&self, mut peer: Command, model: &Path, speeds: &mut Speeds) -> Result<()> {
        #[derive(Deserialize)]
        struct Line {
            pp: u32,
            pl: u32,
            speed_tg: f64,
        }
        let several = self.sequences.iter().copied().filter(|&sequences| sequences > 1);
        let Some(most) = several.clone().max().filter(|_| self.generated > 0) else { return Ok(()) };
        // Generation starts from one token.
        let prompts = self.depths.iter().map(|depth| depth + 1);
        let context = most * (prompts.clone().fold(1, u32::max) + self.generated);
        peer.args(["-c", &context.to_string(), "-npp", &list(prompts), "-ntg", &self.generated.to_string()]);
        peer.args(["-npl", &list((0..=self.repetitions).flat_map(|_| several.clone()))]);
        for Line { pp, pl, speed_tg } in run(&mut peer, model)? {
            let test = Test { depth: pp.saturating_sub(1), generated: self.generated, sequences: pl, prompt: 0 };
            keep_best(speeds, test, speed_tg);
        }
        Ok(())
    }
}

fn list(numbers: impl Iterator<Item = u32>) -> String {
    Vec::from_iter(numbers.map(|number| number.to_string())).join(",")
}

/// The JSON values that `command` prints for `model`.
fn run<T: DeserializeOwned>(command: &mut Command, model: &Path) -> Result<Vec<T>> {
    command.arg("-m").arg(model).stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    let values = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    values.collect::<Result<_, _>>().with_context(|| format!("{command:?} gave no JSON rows"))
}

fn keep_best(speeds: &mut Speeds, test: Test, speed: f64) {
    speeds.entry(test).and_modify(|best| *best = best.max(speed)).or_insert(speed);
}
