//! Times Raddle beside its peers in one run, and prints the ratios.

mod limits;
mod timing;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use raddle_bench::{Fill, Shape};
use raddle_model::Model;

use crate::limits::Limits;
use crate::timing::{Speeds, Tests};

/// Times Raddle beside its peers in one run, and prints the ratios.
///
/// Each row is compared with the best peer for that row, so give a peer once for each of its settings that may win.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// GGUF files, or random weights as SHAPE or SHAPE:MIX, such as 8b or 1b:q8_0; `random_model --help` lists them
    #[arg(short, long, value_delimiter = ',', default_value = "1b")]
    model: Vec<String>,
    /// A command that takes llama-bench's -m, -p, -n, -d and -r, and prints its JSON; repeat it for several
    #[arg(long, value_name = "COMMAND", default_value = "llama-bench -o json")]
    peer: Vec<String>,
    /// For several sequences, one that takes llama-batched-bench's -m, -c, -npp, -ntg and -npl, and prints its JSON lines
    #[arg(long, value_name = "COMMAND", default_value = "llama-batched-bench --output-format jsonl")]
    batched_peer: Vec<String>,
    #[command(flatten)]
    tests: Tests,
    /// How often all the commands take turns; each keeps its best
    #[arg(long, default_value_t = 1)]
    rounds: u32,
    #[command(flatten)]
    limits: Limits,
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

    /// Raddle's speeds, and those of each peer and then each batched peer.
    fn measure(&self, model: &Path) -> Result<(Speeds, Vec<Speeds>)> {
        let (mut ours, mut theirs) = (Speeds::new(), vec![Speeds::new(); self.peer.len() + self.batched_peer.len()]);
        for _ in 0..self.rounds {
            let (single, batched) = theirs.split_at_mut(self.peer.len());
            for (peer, speeds) in self.peer.iter().zip(single) {
                self.tests.time_peer(command(peer)?, model, speeds).context("name a working peer with --peer")?;
            }
            for (peer, speeds) in self.batched_peer.iter().zip(batched) {
                let timed = self.tests.time_batched_peer(command(peer)?, model, speeds);
                timed.context("name a working peer with --batched-peer")?;
            }
            self.tests.time_raddle(Command::new(&self.raddle).arg("bench").args(&self.flags), model, &mut ours)?;
        }
        Ok((ours, theirs))
    }
}

fn command(line: &str) -> Result<Command> {
    let words = shlex::split(line).unwrap_or_default();
    let (program, args) = words.split_first().with_context(|| format!("{line:?} is not a command line"))?;
    let mut command = Command::new(program);
    command.args(args);
    Ok(command)
}

fn main() -> Result<()> {
    let args = Args::parse();
    println!("| model | test | Raddle | each peer | ratio | of the limit |\n|---|---|--:|--:|--:|--:|");
    for name in &args.model {
        let path = args.locate(name)?;
        let ((ours, theirs), model) = (args.measure(&path)?, Model::open(&path)?);
        for (test, speed) in ours {
            let peers = Vec::from_iter(theirs.iter().filter_map(|speeds| speeds.get(&test).copied()));
            let best = peers.iter().copied().reduce(f64::max).with_context(|| format!("no peer has timed {test}"))?;
            let peers = Vec::from_iter(peers.iter().map(|speed| format!("{speed:.1}"))).join(", ");
            let share = args.limits.speed(&model, test)?.map(|limit| format!("{:.0}%", 100.0 * speed / limit));
            println!(
                "| {name} | {test} | {speed:.1} | {peers} | {:.2} | {} |",
                speed / best,
                share.unwrap_or_default()
            );
        }
    }
    Ok(())
}
