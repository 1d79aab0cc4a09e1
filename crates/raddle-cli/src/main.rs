//! The `raddle` program.

mod bench;
mod devices;
mod inspect;
mod logits;
mod options;
mod plan;
mod profile;
mod prompt;
mod run;
mod tokenize;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// Runs language models on the CPU, Vulkan and wgpu at once.
#[derive(Parser)]
#[command(name = "raddle", version, after_help = EXAMPLES)]
enum Command {
    /// Answer a prompt, or chat when there is none and standard input is a terminal
    Run(run::Args),
    /// Write the logits of each token as a float32 [tokens, vocab] NumPy file
    Logits(logits::Args),
    /// Print a text's token ids as a JSON array, without BOS
    Tokenize(tokenize::Args),
    /// Show a model's architecture, types and sizes, and whether it can be used
    Inspect(inspect::Args),
    /// Time prompts and generation, as llama-bench does
    Bench(bench::Args),
    /// Print where a model would sit, its memory, its predicted speed and its steps, without loading weights
    Plan(plan::Args),
    /// List the devices that can be used
    Devices(devices::Args),
}

const EXAMPLES: &str = "\
Examples:
  raddle run -m HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"
  raddle run -m model.gguf --device vulkan -ngl 15 -f question.txt
  SANITIZE=1 raddle bench -m model.gguf -p 512 -n 128";

fn main() -> ExitCode {
    let outcome = match Command::parse_from(spell_out(std::env::args_os())) {
        Command::Run(args) => run::main(&args),
        Command::Logits(args) => logits::main(&args),
        Command::Tokenize(args) => tokenize::main(&args),
        Command::Inspect(args) => inspect::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Devices(args) => devices::main(&args),
    };
    match outcome {
        // Whoever was reading has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        Ok(()) => ExitCode::SUCCESS,
    }
}

/// Replaces llama.cpp's long flags with one dash, which clap cannot express, unless they are the user's text.
fn spell_out(args: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut is_text = false;
    args.map(move |arg| {
        let was_text = std::mem::replace(&mut is_text, false);
        match arg.to_str() {
            _ if was_text => {}
            Some("-p" | "--prompt" | "--system") => is_text = true,
            Some(flag) => {
                for (short, long) in [("-ngl", "--gpu-layers"), ("-ub", "--ubatch-size")] {
                    if let Some(rest) = flag.strip_prefix(short).filter(|rest| rest.is_empty() || rest.starts_with('='))
                    {
                        return format!("{long}{rest}").into();
                    }
                }
            }
            None => {}
        }
        arg
    })
}
