//! Times planning and verifying the 14B shape, and the same with ten times the layers.

use std::time::{Duration, Instant};

use anyhow::Result;
use raddle_backend::Backend;
use raddle_bench::{Fill, Shape};
use raddle_cpu::{Cpu, CpuOptions};
use raddle_ir::Extents;
use raddle_model::{CacheSize, Model};
use raddle_sched::{DeviceId, Machine, Planner, Preferences, verify};
use raddle_sim::{Sim, SimOptions};

/// The least time that `work` takes in twenty tries, in milliseconds.
fn time<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    let mut best = Duration::MAX;
    for _ in 0..20 {
        let start = Instant::now();
        std::hint::black_box(work()?);
        best = best.min(start.elapsed());
    }
    Ok(best.as_secs_f64() * 1e3)
}

fn main() -> Result<()> {
    let backends: Vec<Box<dyn Backend>> =
        vec![Box::new(Cpu::new(CpuOptions::default())?), Box::new(Sim::new(SimOptions::discrete("gpu")))];
    let (machine, file) = (Machine::new(backends)?, tempfile::NamedTempFile::new()?);
    println!(
        "| placement | layers | nodes | all passes and the verifier, ms | the verifier, ms |\n|---|--:|--:|--:|--:|"
    );
    for (placement, devices) in [("CPU", 1), ("CPU and a simulated GPU, in turns", 2)] {
        for layers in [48, 480] {
            Shape { layers, ..Shape::FOURTEEN_B }.write(file.path(), Fill::Nothing)?;
            let io = Model::open(file.path())?.graph(CacheSize::new(32_768, 1, 512))?;
            let preferences =
                Preferences((0..io.graph.stages().len()).map(|stage| DeviceId::new(stage % devices)).collect());
            let capacity = Extents::ONES.with(io.tokens, 512);
            let make = || Ok(Planner::new(&io.graph, &machine, &preferences, capacity)?.plan(capacity)?);
            let plan = make()?;
            let (all, verifying) = (time(make)?, time(|| Ok(verify(&plan, &machine)?))?);
            println!("| {placement} | {layers} | {} | {all:.2} | {verifying:.2} |", io.graph.nodes().len());
        }
    }
    Ok(())
}
