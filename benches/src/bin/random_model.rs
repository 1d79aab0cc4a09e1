//! Writes a GGUF file with a real model's shape and random weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use raddle_bench::{Fill, Mix, Shape};

/// Writes a GGUF file with a real model's shape and random weights. It times like the real one in any engine.
#[derive(Parser)]
struct Args {
    /// The model whose sizes it has
    #[arg(value_parser = PossibleValuesParser::new(Shape::NAMED.iter().map(|(name, _)| name)))]
    shape: String,
    /// q4_k_m, or a weight type such as q4_0, q8_0 or f16
    #[arg(value_parser = |name: &str| Mix::named(name).ok_or("expected q4_k_m or a weight type"))]
    mix: Mix,
    /// The file to write
    path: PathBuf,
    /// Change the depth, and keep the layers as they are
    #[arg(long)]
    layers: Option<u32>,
    /// Leave a hole in place of the weights: enough for `raddle plan`, and it takes no disk space
    #[arg(long)]
    empty: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let shape = Shape::named(&args.shape).context("unknown shape")?;
    let shape = Shape { mix: args.mix, layers: args.layers.unwrap_or(shape.layers), ..shape };
    let fill = if args.empty { Fill::Nothing } else { Fill::Random };
    shape.write(&args.path, fill).with_context(|| format!("cannot write {}", args.path.display()))
}
