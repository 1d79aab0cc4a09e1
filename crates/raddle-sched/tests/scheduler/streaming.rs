//! Weights that stream to a GPU while it computes.

use raddle_backend::{Command, DeviceKind};
use raddle_ir::{Blob, Builder, DType, ExtentId, Extents, Graph};
use raddle_sched::{DeviceId, Machine, Plan, Planner, Purpose, Rates, Seat, verify};
use raddle_sim::SimOptions;

use crate::machines::open;

const LAYERS: usize = 8;
const WIDTH: u32 = 1024;
const MATRIX_BYTES: u64 = 4 * (WIDTH * WIDTH) as u64;
const GPU: DeviceId = DeviceId::new(0);
const HOST: DeviceId = DeviceId::new(1);
const TRANSFER: DeviceId = DeviceId::new(2);

fn tokens(count: u32) -> Extents {
    Extents::ONES.with(ExtentId::new(0), count)
}

fn chain() -> Graph {
    let g = Builder::new();
    let mut x = g.input("x", DType::F32, g.extent("tokens"), WIDTH).1;
    let bytes = Blob::new(vec![0u32; MATRIX_BYTES as usize / 4]);
    for layer in 0..LAYERS {
        g.stage(&format!("layer{layer}"));
        x = x.matmul(g.weight(&format!("w{layer}"), DType::F32, WIDTH, WIDTH, bytes.clone()));
    }
    g.output(x);
    g.finish().unwrap()
}

fn machine() -> Machine {
    let card = SimOptions { has_transfer_queue: true, ..SimOptions::discrete("gpu") };
    let (mut machine, _) = open([card, SimOptions::host("cpu")]);
    machine.set_rates(GPU, Rates::typical(DeviceKind::DiscreteGpu));
    machine
}

/// The first layer is on the GPU, and the others stream to it.
fn streamed() -> Planner {
    let mut seats = vec![Seat::Streamed { host: HOST, gpu: GPU }; LAYERS];
    seats[0] = Seat::Loaded(GPU);
    Planner::seated(&chain(), &machine(), seats, tokens(1024)).unwrap()
}

fn copies_on(plan: &Plan, device: DeviceId) -> usize {
    let commands = plan.steps.iter().filter(|step| step.device == device).flat_map(|step| &step.commands);
    commands.filter(|command| matches!(command, Command::Copy { .. })).count()
}

#[test]
fn only_runs_that_gain_by_it_stream() {
    let planner = streamed();
    let (one, many) = (planner.plan(tokens(1)).unwrap(), planner.plan(tokens(1024)).unwrap());
    assert_eq!((one.dispatches_on(HOST).count(), copies_on(&one, TRANSFER)), (LAYERS - 1, 0));
    assert_eq!((many.dispatches_on(HOST).count(), copies_on(&many, TRANSFER)), (0, LAYERS - 1));
}

#[test]
fn each_copy_runs_beside_the_layer_before_in_room_for_two() {
    let mut planner = streamed();
    planner.expect(&[tokens(1), tokens(1024)]).unwrap();
    let plan = planner.plan(tokens(1024)).unwrap();
    let forecast = planner.forecast(&plan, &plan.capacity, 1);
    let on = |device| plan.steps.iter().zip(&forecast.steps).filter(move |(step, _)| step.device == device);
    for (_, copy) in on(TRANSFER).skip(1) {
        assert!(on(GPU).any(|(_, work)| work.start < copy.end && copy.start < work.end), "{plan}");
    }
    let claims = planner.footprint(2);
    let weights: u64 = claims.iter().filter(|it| it.purpose == Purpose::Weights).map(|it| it.bytes).sum();
    assert_eq!(weights, LAYERS as u64 * MATRIX_BYTES, "each weight is held once");
    // The activations of a full run are as large as a matrix.
    assert_eq!(plan.bytes_on(GPU, |holds| holds == raddle_sched::Holds::Arena), (2 + 2) * MATRIX_BYTES, "{plan}");
}

#[test]
fn the_verifier_misses_no_wait_of_a_transfer() {
    let planner = streamed();
    let plan = planner.plan(tokens(1024)).unwrap();
    let waiting = Vec::from_iter((0..plan.steps.len()).filter(|&step| !plan.steps[step].waits.is_empty()));
    assert!(waiting.len() > LAYERS);
    for step in waiting {
        let mut broken = plan.clone();
        broken.steps[step].waits.clear();
        assert!(verify(&broken, planner.machine()).is_err(), "step {step} of {plan}");
    }
}
