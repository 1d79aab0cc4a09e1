//! `raddle completions`.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that is to read the script
    shell: Shell,
}

pub fn main(args: &Args) -> Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), env!("CARGO_BIN_NAME"), &mut script);
    Ok(stdout().write_all(&script)?)
}
