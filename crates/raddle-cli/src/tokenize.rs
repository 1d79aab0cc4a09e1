//! `raddle tokenize`.

use std::io::{Write, stdout};

use anyhow::Result;
use raddle::text::{ControlTokens, Tokenizer};

use crate::options::ModelArg;
use crate::prompt::PromptArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let text = args.prompt.read()?;
    let ids = Tokenizer::open(args.model.locate()?)?.encode(&text, ControlTokens::Parse)?;
    Ok(writeln!(stdout(), "{}", serde_json::to_string(&ids)?)?)
}
