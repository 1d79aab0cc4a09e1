//! The flags that the commands share.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use raddle::backend::Timing;
use raddle::devices::{Opened, Selection};
use raddle::hub::{Hub, Location};
use raddle::ir::DType;
use raddle::sched::{Size, Trace};
use raddle::{Engine, EngineOptions, Loading, MemoryLimits, Model, Workload};

use crate::console::{cannot_write, note, printable, warning};

#[derive(clap::Args)]
pub struct ModelArg {
    /// A GGUF file, a safetensors folder, or a Hugging Face name: owner/repo or owner/repo:Q4_K_M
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
        let bar = progress_bar()?;
        let shown = bar.clone();
        let folder = Hub::from_env()?.fetch(&name, move |now| {
            shown.set_message(printable(now.file));
            shown.set_length(now.total);
            shown.set_position(now.done);
        });
        bar.finish_and_clear();
        Ok(folder?)
    }
}

/// It is drawn only on a terminal.
fn progress_bar() -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}")?;
    Ok(ProgressBar::no_length().with_style(style))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices and memory")]
pub struct EngineArgs {
    /// auto, or a comma-separated list of cpu, vulkan[:N] and wgpu[:N]
    #[arg(long, default_value = "auto")]
    device: Selection,
    /// Layers on the GPU; the rest run on the CPU [default: as memory and speed decide] [short: -ngl]
    #[arg(long, value_name = "N", alias = "n-gpu-layers", allow_negative_numbers = true, value_parser = value_parser!(i32).range(-1..))]
    gpu_layers: Option<i32>,
    /// CPU threads [default: one for each physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Tokens of context; 0 for the model's own [default: the most that moves no weight, and at least 4096]
    #[arg(short, long = "ctx-size", value_name = "N")]
    context: Option<u32>,
    /// The most tokens in one step [default: 512, or more where weights stream to a GPU] [short: -ub]
    #[arg(long = "ubatch-size", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    micro_batch: Option<u32>,
    /// How the KV cache holds keys and values; q8_0 takes a little over half the memory
    #[arg(long, value_enum, default_value = "f16")]
    kv_type: KvType,
    /// The most memory to take, such as host=8GiB,vulkan:0=6GiB
    #[arg(long, value_name = "POOL=SIZE,...")]
    memory_limit: Option<MemoryLimits>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KvType {
    F16,
    #[value(name = "q8_0")]
    Q8,
}

impl EngineArgs {
    pub fn open(&self) -> Result<Opened> {
        Ok(Opened::open(&self.device, self.threads)?)
    }

    /// The options for a command that reads a `prompt` of so many tokens, and generates a `reply`.
    pub fn options(&self, model: &Model, prompt: usize, reply: usize) -> EngineOptions {
        let [prompt, reply] = [prompt, reply].map(|tokens| u32::try_from(tokens).unwrap_or(u32::MAX));
        EngineOptions {
            devices: self.device.clone(),
            gpu_layers: self.gpu_layers.and_then(|layers| layers.try_into().ok()),
            threads: self.threads,
            context: self.context.map(|context| if context == 0 { model.config().context } else { context }),
            micro_batch: self.micro_batch.unwrap_or(0),
            kv_type: match self.kv_type {
                KvType::F16 => DType::F16,
                KvType::Q8 => DType::Q8_0,
            },
            memory_limits: self.memory_limit.clone().unwrap_or_default(),
            workload: Workload { prompt, reply, is_scored: false },
            ..EngineOptions::default()
        }
    }
}

/// For an engine that has no use for more context than its workload needs.
pub fn with_least_context(model: &Model, options: EngineOptions) -> EngineOptions {
    EngineOptions { context: Some(options.least_context(model)), ..options }
}

/// Loads an engine, and tells the user what is worth knowing on the way.
pub fn load(devices: &Opened, model: &Model, options: &EngineOptions) -> Result<Engine> {
    let bar = progress_bar()?.with_message("loading");
    let engine = Engine::load_on(devices, model, options, &mut |event| match event {
        Loading::Planned(blueprint) => {
            blueprint.warning().ok().flatten().into_iter().for_each(|message| bar.suspend(|| warning(message)));
        }
        Loading::Weights { done, total } => bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        }),
        Loading::Refused { pool, budget } => {
            bar.suspend(|| {
                note(format_args!("{pool} ran out before its budget did: planning again with {}", Size(budget)))
            });
        }
        _ => {}
    });
    bar.finish_and_clear();
    Ok(engine?)
}

/// Says so if `auto` has found no GPU.
pub fn mention_no_gpu(devices: &Opened, options: &EngineOptions) {
    let despite = if options.gpu_layers > Some(0) { ", in spite of -ngl" } else { "" };
    devices.note.iter().for_each(|reason| note(format_args!("running on the CPU{despite}: {reason}")));
}

#[derive(clap::Args)]
pub struct TraceArg {
    /// Write a Perfetto trace, with a track for each queue
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl TraceArg {
    /// Loads an engine that is timed if a trace is wanted.
    pub fn load(&self, devices: &Opened, model: &Model, options: EngineOptions) -> Result<Engine> {
        // Finding out now that the file cannot be written spares the run.
        self.with_path(|path| File::options().create(true).append(true).open(path).map(drop))?;
        let options =
            EngineOptions { timing: if self.trace.is_some() { Timing::On } else { options.timing }, ..options };
        load(devices, model, &options).inspect(|_| mention_no_gpu(devices, &options))
    }

    pub fn write(&self, trace: &Trace) -> Result<()> {
        self.with_path(|path| std::fs::write(path, trace.to_perfetto()))
    }

    fn with_path(&self, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let Some(path) = &self.trace else { return Ok(()) };
        Ok(write(path).map_err(|error| cannot_write(path, error))?)
    }
}

/// Refuses `tokens` tokens before any weight is loaded, if they cannot fit.
pub fn check_fit(model: &Model, options: &EngineOptions, tokens: usize) -> Result<()> {
    let (trained, context) = (model.config().context, options.context.unwrap_or(model.config().context));
    if tokens > context as usize {
        Err(raddle::Error::ContextExceeded { tokens, context, trained }.into())
    } else {
        Ok(())
    }
}
