//! `raddle plan`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use raddle::devices::Description;
use raddle::{Blueprint, Model, Workload};
use serde_json::Value;

use crate::options::{EngineArgs, ModelArg, mention_no_gpu};
use crate::prompt::read_text_file;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Plan for the machine that this TOML file describes, as `raddle devices -o toml` does
    #[arg(long, value_name = "FILE")]
    machine: Option<PathBuf>,
    /// Tokens of the prompt that the plan is to be quickest for
    #[arg(short = 'p', long, value_name = "N", default_value_t = Workload::default().prompt as usize)]
    n_prompt: usize,
    /// Tokens of its reply
    #[arg(short = 'n', long, value_name = "N", default_value_t = Workload::default().reply as usize)]
    n_gen: usize,
    /// Show the steps of a run of this many tokens, at most a micro-batch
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
    /// The steps, and then the summary
    Text,
    /// Memory, placement and predicted speeds
    Summary,
    /// The steps, with the summary under "report"
    Json,
    /// The steps, for Graphviz
    Dot,
    /// The summary as a picture, with timelines
    Svg,
}

pub fn main(args: &Args) -> Result<()> {
    let description = args.machine.as_deref().map(describe).transpose()?;
    let model = Model::open(args.model.locate()?)?;
    let options = args.engine.options(&model, args.n_prompt.max(args.tokens), args.n_gen);
    let devices = match description {
        Some(description) => description.open(&options.devices)?,
        None => args.engine.open()?,
    };
    let blueprint = Blueprint::measured(&devices, &model, &options)?;
    let (plan, report) = (blueprint.plan(args.tokens)?, blueprint.report()?);
    mention_no_gpu(&devices, &options);
    let text = match args.output {
        Format::Text => format!("{plan}\n{report}"),
        Format::Summary => report.to_string(),
        Format::Json => {
            let mut whole: Value = plan.to_json().parse()?;
            whole["report"] = serde_json::to_value(report)?;
            format!("{whole:#}\n")
        }
        Format::Dot => plan.to_dot(),
        Format::Svg => report.to_svg(),
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

fn describe(file: &Path) -> Result<Description> {
    read_text_file(file)?.parse().map_err(|error| anyhow!("{} does not describe a machine: {error}", file.display()))
}
