//! A graph that is no language model: heat spreading along rods, with the temperatures as state on the device.
//!
//! ```text
//! cargo run --example custom_graph [DEVICE]    # cpu, vulkan or wgpu
//! ```

use std::error::Error;

use raddle::devices::open_backend;
use raddle::ir::{Blob, Builder, DType, Extents};
use raddle::sched::{Machine, Planner, Preferences, Session, SessionOptions};

const RODS: u32 = 3;
const CELLS: usize = 32;
const STEPS: usize = 40;

/// One time step as a matrix: each cell gives a quarter of its heat to each neighbour, and the ends are insulated.
fn diffusion() -> Vec<f32> {
    let mut matrix = vec![0.0; CELLS * CELLS];
    for cell in 0..CELLS {
        for (to, share) in [(cell.saturating_sub(1), 0.25), (cell, 0.5), ((cell + 1).min(CELLS - 1), 0.25)] {
            matrix[to * CELLS + cell] += share;
        }
    }
    matrix
}

fn main() -> Result<(), Box<dyn Error>> {
    let g = Builder::new();
    // Each run advances some of the rods; how many is a run-time value.
    let advanced = g.extent("rods");
    let (which_input, which) = g.input("which", DType::U32, advanced, 1);
    let (heat_input, heat) = g.input("heat", DType::F32, advanced, CELLS as u32);
    let step = g.weight("diffusion", DType::F32, CELLS as u32, CELLS as u32, Blob::from_values(&diffusion()));
    let rods = g.state("temperatures", RODS, CELLS as u32);

    let next = rods.value().rows(which).matmul(step) + heat;
    let temperatures = g.output(rods.set_rows(next, which).value());
    let graph = g.finish()?;
    print!("{graph}");

    let device = std::env::args().nth(1).unwrap_or("cpu".to_owned());
    let machine = Machine::new(vec![open_backend(device.parse()?)?])?;
    let capacity = Extents::ONES.with(advanced, RODS);
    let planner = Planner::new(&graph, &machine, &Preferences::default(), capacity)?;
    let mut session = Session::new(planner, SessionOptions::default())?;
    let class = session.prepare(capacity)?;

    // Rod 0 is heated in the middle in every step, rod 2 at its end in every other one, and rod 1 never.
    let mut heating = [0.0f32; 2 * CELLS];
    (heating[CELLS / 2], heating[CELLS]) = (1.0, 1.0);
    let mut last = None;
    for time in 0..STEPS {
        let count = 1 + time % 2;
        let mut run = session.begin(class, Extents::ONES.with(advanced, count as u32))?;
        run.set(which_input, &[0u32, 2][..count])?;
        run.set(heat_input, &heating[..count * CELLS])?;
        last = Some(run.submit()?);
    }

    let temperatures = session.read(last.ok_or("no step was run")?, temperatures)?;
    for (rod, added) in temperatures.chunks(CELLS).zip([STEPS, 0, STEPS / 2]) {
        let picture: String = rod.iter().map(|&heat| b" .:-=+*#"[(heat as usize).min(7)] as char).collect();
        let total: f32 = rod.iter().sum();
        println!("|{picture}| {total:.2}");
        assert!((total - added as f32).abs() < 0.1, "heat is conserved");
    }
    Ok(())
}
