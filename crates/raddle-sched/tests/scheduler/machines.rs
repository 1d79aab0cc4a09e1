//! Simulated machines, fixed and random, watched by a sanitizer.

use std::sync::Arc;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use raddle_backend::{Backend, Capabilities, DeviceKind, Execution};
use raddle_ir::{DType, Extents, Graph, InputId};
use raddle_sanitizer::Sanitizer;
use raddle_sched::{ClassId, DeviceId, Error, Machine, Preferences, Rates, Seat, Session, Ticket};
use raddle_sim::{Pace, Sim, SimOptions, Value};

const OPS: [&str; 11] = [
    "fused_norm",
    "experts",
    "fused_attention",
    "fused_matmul",
    "matmul",
    "add",
    "silu",
    "get_rows",
    "set_rows",
    "attention",
    "concat",
];

fn device() -> impl Strategy<Value = SimOptions> {
    let gpu = any::<[bool; 4]>().prop_map(|[reads_uploads, writes_readbacks, stays_mapped, coherent]| Capabilities {
        reads_uploads,
        writes_readbacks,
        stays_mapped,
        coherent,
        runs_on_host: false,
        ..Capabilities::HOST
    });
    let memory = prop_oneof![1 => Just(Capabilities::HOST), 2 => gpu];
    let execution = prop_oneof![1 => Just(Execution::Blocking), 3 => Just(Execution::Queued)];
    let limits = prop_oneof![2 => Just((u64::MAX, u64::MAX)), 1 => (1u64..4).prop_map(|count| (1024, 1024 * count))];
    let pace = prop_oneof![Just(Pace::Eager), Just(Pace::Late), any::<u64>().prop_map(Pace::Seeded)];
    let (lacks, scratch_bytes) = (prop::sample::subsequence(&OPS, 0..3), prop::sample::select(&[0, 0, 60, 300][..]));
    (memory, execution, limits, pace, lacks, scratch_bytes, prop::bool::weighted(0.7)).prop_map(
        |(memory, execution, limits, pace, lacks, scratch_bytes, has_transfer_queue)| {
            let capabilities =
                Capabilities { execution, binding_limit: limits.0, allocation_limit: limits.1, ..memory };
            SimOptions { capabilities, pace, lacks, scratch_bytes, has_transfer_queue, ..SimOptions::host("") }
        },
    )
}

/// One to four devices. The last has every op and no limits, so that any graph can run.
pub fn devices() -> impl Strategy<Value = Vec<SimOptions>> {
    let count = prop_oneof![1 => Just(1), 9 => 2usize..=4];
    (count, prop::collection::vec(device(), 4)).prop_map(|(count, mut devices)| {
        devices.truncate(count);
        devices.iter_mut().enumerate().for_each(|(index, device)| device.name = format!("sim{index}"));
        let last = &mut devices[count - 1];
        last.lacks.retain(|&op| op.starts_with("fused_"));
        (last.capabilities.binding_limit, last.capabilities.allocation_limit) = (u64::MAX, u64::MAX);
        devices
    })
}

pub fn open(devices: impl IntoIterator<Item = SimOptions>) -> (Machine, Arc<Sanitizer>) {
    let backends = devices.into_iter().map(|options| Box::new(Sim::new(options)) as Box<dyn Backend>);
    let sanitizer = Arc::new(Sanitizer::default());
    (Machine::with_observer(backends.collect(), Some(sanitizer.clone())).unwrap(), sanitizer)
}

pub fn prefer(devices: impl IntoIterator<Item = usize>) -> Preferences {
    Preferences(devices.into_iter().map(DeviceId::new).collect())
}

pub fn random_preferences(graph: &Graph, machine: &Machine, rng: &mut Rng) -> Preferences {
    prefer(graph.stages().iter().map(|_| rng.usize(..machine.ids().len())))
}

/// Any seats, and rates at which streaming pays wherever a stage may do it.
pub fn random_seats(graph: &Graph, machine: &mut Machine, rng: &mut Rng) -> Vec<Seat> {
    let devices = Vec::from_iter(machine.ids());
    for &device in &devices {
        if !machine[device].info().capabilities.runs_on_host {
            machine.set_rates(device, Rates { launch: 0.0, hand_over: 0.0, ..Rates::typical(DeviceKind::DiscreteGpu) });
        }
    }
    let seat = |stage: usize| {
        let mut nodes = graph.nodes().filter(|(_, node)| node.stage.index() == stage);
        let has_state = nodes.any(|(_, node)| graph.operands(node).any(|tensor| graph.is_state(tensor)));
        let seats = Seat::all_on(machine, devices[rng.usize(..devices.len())], if has_state { &[] } else { &devices });
        seats[rng.usize(..2 * seats.len()).min(seats.len() - 1)]
    };
    (0..graph.stages().len()).map(seat).collect()
}

pub fn submit(
    session: &mut Session,
    class: ClassId,
    live: Extents,
    inputs: &[(InputId, Value)],
) -> Result<Ticket, Error> {
    let mut run = session.begin(class, live)?;
    for (input, value) in inputs {
        if value.dtype == DType::U32 { run.set(*input, &value.indices()) } else { run.set(*input, &value.floats()) }?;
    }
    run.submit()
}

/// A runner of `cases` cases that are the same every time.
pub fn runner(cases: u32, seed: u64) -> TestRunner {
    TestRunner::new(Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() })
}
