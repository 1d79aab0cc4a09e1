//! The flags that the commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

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
    /// Layers on the GPU; the rest run on the CPU [short: -ngl]
    #[arg(long, value_name = "N", alias = "n-gpu-layers")]
    gpu_layers: Option<u32>,
    /// CPU threads [default: one for each physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Tokens of context [default: 4096 or what the command needs, within the model's own]
    #[arg(short, long = "ctx-size", value_name = "N", value_parser = value_parser!(u32).range(1..))]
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
            gpu_layers: self.gpu_layers,
            threads: self.threads,
            context: Some(self.context.unwrap_or(wanted)),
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
        let timing = if self.trace.is_some() { Timing::On } else { options.timing };
        Ok(Engine::new(blueprint(model, &EngineOptions { timing, ..options })?)?)
    }

    pub fn write(&self, trace: &Trace) -> Result<()> {
        let Some(path) = &self.trace else { return Ok(()) };
        std::fs::write(path, trace.to_perfetto()).map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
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
