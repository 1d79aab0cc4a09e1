//! Times Raddle beside its peers in one run, and prints the ratios.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use raddle_bench::{Fill, Shape};
use serde::Deserialize;

/// Times Raddle beside its peers in one run, and prints the ratios.
///
/// A peer is any command that takes llama-bench's -m, -p, -n, -d and -r, and prints its JSON. Each row is compared with
/// the best peer for that row, so give a peer once for each of its settings that may win.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// GGUF files, or random weights as SHAPE or SHAPE:MIX, such as 8b or 1b:q8_0; `random_model --help` lists them
    #[arg(short, long, value_delimiter = ',', default_value = "1b")]
    model: Vec<String>,
    /// A peer's command line; repeat it for several
    #[arg(long, value_name = "COMMAND", default_value = "llama-bench -o json")]
    peer: Vec<String>,
    /// Prompt tokens
    #[arg(short, default_value = "512")]
    p: String,
    /// Generated tokens
    #[arg(short, default_value = "128")]
    n: String,
    /// Depths, comma-separated
    #[arg(short, default_value = "0")]
    d: String,
    /// Repetitions within a command
    #[arg(short, default_value = "3")]
    r: String,
    /// How often all the commands take turns; each keeps its best
    #[arg(long, default_value_t = 1)]
    rounds: u32,
    /// The raddle program
    #[arg(long, default_value = "target/release/raddle")]
    raddle: PathBuf,
    /// Where the files of shapes are kept
    #[arg(long, default_value = "target/models")]
    models: PathBuf,
    /// Further flags for `raddle bench`, such as --device
    #[arg(last = true)]
    flags: Vec<String>,
}

#[derive(Deserialize)]
struct Row {
    n_prompt: u32,
    n_gen: u32,
    #[serde(default)]
    n_depth: u32,
    avg_ts: f64,
}

/// The best tokens a second, by depth, generated tokens and prompt tokens.
type Speeds = BTreeMap<(u32, u32, u32), f64>;

impl Args {
    fn locate(&self, model: &str) -> Result<PathBuf> {
        let Some(shape) = Shape::named(model) else { return Ok(model.into()) };
        let path = self.models.join(format!("{}.gguf", model.replace(':', "-")));
        if !path.exists() {
            std::fs::create_dir_all(&self.models)?;
            let partial = path.with_extension("partial");
            shape.write(&partial, Fill::Random).and_then(|()| std::fs::rename(&partial, &path))?;
        }
        Ok(path)
    }

    fn measure(&self, command: &mut Command, model: &Path, best: &mut Speeds) -> Result<()> {
        command.arg("-m").arg(model).args(["-p", &self.p, "-n", &self.n, "-d", &self.d, "-r", &self.r]);
        let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {command:?}"))?;
        ensure!(output.status.success(), "{command:?} ended with {}", output.status);
        let rows: Vec<Row> =
            serde_json::from_slice(&output.stdout).with_context(|| format!("{command:?} gave no JSON rows"))?;
        for row in rows {
            let speed = best.entry((row.n_depth, row.n_gen, row.n_prompt)).or_default();
            *speed = speed.max(row.avg_ts);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    println!("| model | test | Raddle | best peer | ratio |\n|---|---|--:|--:|--:|");
    for model in &args.model {
        let (path, mut ours, mut theirs) = (args.locate(model)?, Speeds::new(), Speeds::new());
        for _ in 0..args.rounds {
            for peer in &args.peer {
                let words =
                    shlex::split(peer).filter(|words| !words.is_empty()).context("a peer is not a command line")?;
                args.measure(Command::new(&words[0]).args(&words[1..]), &path, &mut theirs)
                    .context("name a working peer with --peer")?;
            }
            args.measure(Command::new(&args.raddle).args(["bench", "-o", "json"]).args(&args.flags), &path, &mut ours)?;
        }
        for (key @ (depth, generated, prompt), speed) in ours {
            let test = if generated > 0 { format!("tg{generated}") } else { format!("pp{prompt}") };
            let test = if depth > 0 { format!("{test} @ d{depth}") } else { test };
            let peer = theirs.get(&key).with_context(|| format!("no peer has a row for {test}"))?;
            println!("| {model} | {test} | {speed:.1} | {peer:.1} | {:.2} |", speed / peer);
        }
    }
    Ok(())
}
