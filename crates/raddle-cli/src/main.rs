//! The `raddle` program.

mod bench;
mod completions;
mod console;
mod devices;
mod examples;
mod inspect;
mod logits;
mod options;
mod plan;
mod profile;
mod prompt;
mod run;
mod sampling;
#[cfg(feature = "serve")]
mod serve;
mod tokenize;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// Runs language models on the CPU, Vulkan and wgpu at once.
#[derive(Parser)]
#[command(name = "raddle", version, args_override_self = true, after_help = examples::ALL)]
enum Command {
    /// Answer a prompt, or chat when there is none and standard input is a terminal
    #[command(after_help = examples::RUN)]
    Run(run::Args),
    /// Answer OpenAI's chat and completion requests over HTTP
    #[cfg(feature = "serve")]
    #[command(after_help = examples::SERVE)]
    Serve(serve::Args),
    /// Write the logits of each token as a float32 [tokens, vocab] NumPy file
    #[command(after_help = examples::LOGITS)]
    Logits(logits::Args),
    /// Print a text's token ids as a JSON array, without BOS
    #[command(after_help = examples::TOKENIZE)]
    Tokenize(tokenize::Args),
    /// Show a model's architecture, types and sizes, and whether it can be used
    #[command(after_help = examples::INSPECT)]
    Inspect(inspect::Args),
    /// Time prompts and generation, as llama-bench does
    #[command(after_help = examples::BENCH)]
    Bench(bench::Args),
    /// Print where a model would sit, its memory, its predicted speed and its steps, without loading weights
    #[command(after_help = examples::PLAN)]
    Plan(plan::Args),
    /// List the devices that can be used
    #[command(after_help = examples::DEVICES)]
    Devices(devices::Args),
    /// Print the script with which a shell completes commands and flags
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse_from(spell_out(std::env::args_os())) {
        Command::Run(args) => run::main(&args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::main(&args),
        Command::Logits(args) => logits::main(&args),
        Command::Tokenize(args) => tokenize::main(&args),
        Command::Inspect(args) => inspect::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Devices(args) => devices::main(&args),
        Command::Completions(args) => completions::main(&args),
    };
    match outcome {
        // Whoever was reading has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            console::error(error);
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
