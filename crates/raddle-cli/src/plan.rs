//! `raddle plan`.

use std::io::{Write, stdout};

use anyhow::Result;
use raddle::Model;

use crate::options::{EngineArgs, ModelArg, blueprint};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Show the plan for a step of this many tokens, at most a micro-batch
    #[arg(long, value_name = "N", default_value_t = 1)]
    tokens: usize,
    /// The format
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
}

pub fn main(args: &Args) -> Result<()> {
    let model = Model::open(args.model.locate()?)?;
    let plan = blueprint(&model, &args.engine.options(&model, args.tokens))?.plan(args.tokens)?;
    let text = match args.output {
        Format::Text => plan.to_string(),
        Format::Json => plan.to_json(),
        Format::Dot => plan.to_dot(),
    };
    Ok(stdout().write_all(text.as_bytes())?)
}
