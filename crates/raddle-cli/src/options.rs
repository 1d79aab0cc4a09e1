//! The flags that the commands share.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use raddle::backend::Timing;
use raddle::devices::{Opened, Selection};
use raddle::hub::{Hub, Location};
use raddle::sched::Trace;
use raddle::{Blueprint, DEFAULT_CONTEXT, Engine, EngineOptions, Model};

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file, a safetensors folder, or a Hugging Face name such as owner/repo
    #[arg(short, long)]
    pub model: PathBuf,
}

impl ModelArg {
    /// The model's place on this machine, after downloading it if need be.
    pub fn locate(&self) -> Result<PathBuf> {
        let name = match Location::of(&self.model) {
            Location::Path(path) => return Ok(path),
            Location::Hub(name) => name,
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}")?;
        let bar = ProgressBar::no_length().with_style(style);
        let shown = bar.clone();
        let folder = Hub::from_env()?.fetch(&name, move |now| {
            shown.set_message(now.file.to_owned());
            shown.set_length(now.total);
            shown.set_position(now.done);
        });
        bar.finish_and_clear();
        Ok(folder?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices and memory")]
pub struct EngineArgs {
    /// auto, or a comma-separated list of cpu, vulkan[:N] and wgpu[:N]
    #[arg(long, default_value = "auto")]
    device: Selection,
    /// Layers on the GPU; the rest run on the CPU. -1 is the default [short: -ngl]
    #[arg(long, value_name = "N", alias = "n-gpu-layers", allow_negative_numbers = true, value_parser = value_parser!(i32).range(-1..))]
    gpu_layers: Option<i32>,
    /// CPU threads [default: one for each physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Tokens of context; 0 for the model's own [default: 4096 or what the command needs, within the model's own]
    #[arg(short, long = "ctx-size", value_name = "N")]
    context: Option<u32>,
    /// The most tokens in one step [short: -ub]
    #[arg(long = "ubatch-size", value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    micro_batch: u32,
}

impl EngineArgs {
    /// The options for a command that would like room for `tokens` tokens.
    pub fn options(&self, model: &Model, tokens: usize) -> EngineOptions {
        let wanted = u32::try_from(tokens).unwrap_or(u32::MAX).max(DEFAULT_CONTEXT).min(model.config().context);
        EngineOptions {
            devices: self.device.clone(),
            gpu_layers: self.gpu_layers.and_then(|layers| layers.try_into().ok()),
            threads: self.threads,
            context: Some(
                self.context.map_or(wanted, |context| if context == 0 { model.config().context } else { context }),
            ),
            micro_batch: self.micro_batch,
            ..EngineOptions::default()
        }
    }

    pub fn has_context(&self) -> bool {
        self.context.is_some()
    }
}

/// Opens the devices, and says so if `auto` has found no GPU.
pub fn blueprint(model: &Model, options: &EngineOptions) -> Result<Blueprint> {
    let devices = Opened::open(&options.devices, options.threads)?;
    let blueprint = Blueprint::on(&devices, model, options)?;
    devices.note.inspect(|reason| eprintln!("running on the CPU: {reason}"));
    Ok(blueprint)
}

#[derive(clap::Args)]
pub struct TraceArg {
    /// Write a Perfetto trace, with a track for each queue
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl TraceArg {
    /// Loads an engine that is timed if a trace is wanted.
    pub fn load(&self, model: &Model, options: EngineOptions) -> Result<Engine> {
        // Finding out now that the file cannot be written spares the run.
        self.with_path(|path| File::options().create(true).append(true).open(path).map(drop))?;
        let timing = if self.trace.is_some() { Timing::On } else { options.timing };
        Ok(Engine::new(blueprint(model, &EngineOptions { timing, ..options })?)?)
    }

    pub fn write(&self, trace: &Trace) -> Result<()> {
        self.with_path(|path| std::fs::write(path, trace.to_perfetto()))
    }

    fn with_path(&self, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let Some(path) = &self.trace else { return Ok(()) };
        write(path).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
    }
}

/// Refuses `tokens` tokens before any weight is loaded, if they cannot fit.
pub fn check_fit(model: &Model, options: &EngineOptions, tokens: usize) -> Result<()> {
    match options.context {
        Some(context) if tokens > context as usize => {
            Err(raddle::Error::ContextExceeded { tokens, context, trained: model.config().context }.into())
        }
        _ => Ok(()),
    }
}
