//! Models that do not simply fit: budgets against real allocations, failed allocations, and streamed weights.

use raddle::backend::{
    Backend, Bindings, Command, DeviceInfo, DeviceKind, Executable, Fault, Heap, Memory, Support, Timing, Usage,
};
use raddle::ir::{DType, Kernel};
use raddle::sched::{DeviceId, Part, PartKind, Planner, Rates, Seat, divide};
use raddle::{Blueprint, Engine, EngineOptions, Loading, Model};
use raddle_bench::{Mix, Shape};
use raddle_sim::{Sim, SimOptions};

use crate::rig::{
    FLOAT_BAR, Rig, TokenWrites, cpu, decoder, drive, is_identical, mean_kl, random_tokens, rows, synthetic, vulkan,
    wgpu,
};

const GPU: DeviceId = DeviceId::new(0);

fn options(limits: &str) -> EngineOptions {
    EngineOptions { context: Some(128), micro_batch: 32, memory_limits: limits.parse().unwrap(), ..Default::default() }
}

fn score(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    let (sequence, mut logits) = (engine.new_sequence(), Vec::new());
    let (prompt, reply) = tokens.split_at(tokens.len() - 2);
    for tokens in std::iter::once(prompt).chain(reply.chunks(1)) {
        let step = engine.feed(sequence, tokens).unwrap();
        logits.extend_from_slice(&engine.logits(step).unwrap());
    }
    logits
}

fn on_the_cpu(model: &Model, tokens: &[u32]) -> Vec<f32> {
    score(&mut Rig::new([cpu()]).unwrap().engine(model, &options("host=1TiB")), tokens)
}

fn floats(shape: Shape) -> Model {
    synthetic(Shape { layers: 6, mix: Mix::Only(DType::F32), ..shape })
}

#[test]
fn a_gpu_allocates_what_the_plan_says_and_stays_within_its_limit() {
    let model = synthetic(Shape { layers: 12, hidden: 2048, feed_forward: 8192, ..Shape::TINY });
    for (name, gpu) in [("vulkan", vulkan()), ("wgpu", wgpu())] {
        let Some(rig) = Rig::new([gpu, cpu()]) else { continue };
        let options = EngineOptions { micro_batch: 1, ..options(&format!("{name}=256MiB")) };
        let blueprint = Blueprint::on(&rig.devices, &model, &options).unwrap();
        let report = blueprint.report().unwrap();
        let planned = report.pools.iter().find(|pool| pool.name.starts_with(name)).unwrap();
        assert!(planned.weights > 190 << 20, "{report}");

        let mut engine = Engine::new(blueprint).unwrap();
        engine.prepare().unwrap();
        let peak = rig.devices.machine[GPU].heap(Usage::Weights).unwrap().peak;
        println!("{name}: {peak} at the peak, {} planned", planned.total);
        assert!(
            planned.total <= 256 << 20 && (planned.total - (32 << 20)..=planned.total).contains(&peak),
            "{peak} against {report}"
        );
    }
}

#[test]
fn weights_in_their_file_give_the_same_bits() {
    let (model, rig) = (synthetic(Shape::TINY), Rig::new([cpu()]).unwrap());
    let tokens = random_tokens(40, &model);
    let described = |host: &str| format!("[host]\n{host}").parse::<raddle::devices::Description>().unwrap();
    let whole = Blueprint::on(&rig.devices, &model, &options("host=1TiB")).unwrap().report().unwrap().pools.remove(0);
    let room = (whole.total - whole.overhead - whole.weights / 2) * 7 / 6;
    for (host, seat) in [
        (format!("available = \"1 GiB\"\ncommittable = \"{room} B\""), "cpu, from the mapped file"),
        (format!("available = \"{room} B\""), "cpu, from the disk"),
    ] {
        let devices = described(&host).open(&"cpu".parse().unwrap()).unwrap();
        let blueprint = Blueprint::on(&devices, &model, &options("host=1TiB")).unwrap();
        let report = blueprint.report().unwrap();
        assert!(report.choices.iter().any(|it| it.seat == seat && it.parts.contains("layer")), "{report}");
        assert!(is_identical(&score(&mut Engine::new(blueprint).unwrap(), &tokens), &on_the_cpu(&model, &tokens)));
    }
}

/// Lavapipe has one heap, so a planner would never choose to stream there: the seats are set by hand.
#[test]
fn weights_that_stream_on_a_transfer_queue_give_the_same_logits() {
    let Some(adapter) = raddle_vulkan::testing::adapter() else { return };
    for model in [Shape::TINY, Shape::TINY_MOE].map(synthetic) {
        let gpu: Box<dyn Backend> =
            Box::new(raddle_vulkan::testing::with_transfer_queue(adapter.clone()).open().unwrap());
        let (mut rig, tokens) = (Rig::new([Some(gpu), cpu()]).unwrap(), random_tokens(48, &model));
        rig.devices
            .machine
            .set_rates(GPU, Rates { hand_over: 0.0, launch: 0.0, ..Rates::typical(DeviceKind::DiscreteGpu) });
        rig.devices.machine.set_rates(rig.devices.cpu, Rates::typical(DeviceKind::Software));
        let io = decoder(&model, tokens.len());
        let (graph, parts) = divide(&io.graph);
        let seat = |part: &Part| match part.kind {
            PartKind::Dense | PartKind::Sparse if part.stage.index() > 0 => {
                Seat::Streamed { host: rig.devices.cpu, gpu: GPU }
            }
            _ => Seat::Loaded(GPU),
        };
        let seats = Vec::from_iter(parts.iter().map(seat));
        let planner = Planner::seated(&graph, &rig.devices.machine, seats, rows(&io, 16)).unwrap();
        let plan = planner.plan(rows(&io, 16)).unwrap();
        assert!(plan.steps.iter().filter(|step| plan.devices[step.device.index()].ends_with("/transfer")).count() >= 6);

        let streamed = drive(planner, &io, &tokens, 16, TokenWrites::Guarded);
        let loaded = rig.drive(&io, &io.graph, &tokens, 16, TokenWrites::Guarded);
        assert!(mean_kl(&loaded, &streamed, model.config().vocab) < FLOAT_BAR);
    }
}

/// A device that has less room than its heap says.
struct Boastful(Sim);

// SAFETY: it is the simulator, with another answer about its heap.
unsafe impl Backend for Boastful {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        self.0.support(kernel)
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        self.0.heap(usage).map(|heap| Heap { size: None, available: None, ..heap })
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        self.0.allocate(bytes, usage)
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        self.0.compile(commands, memory, timing)
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        self.0.wait(value)
    }
}

#[test]
fn a_failed_allocation_is_planned_around() {
    let gpu = Boastful(Sim::new(SimOptions { heap_bytes: Some(5 << 20), ..SimOptions::discrete("gpu") }));
    let (model, rig) = (floats(Shape::TINY), Rig::new([Some(Box::new(gpu) as _), cpu()]).unwrap());
    let (mut refusals, mut progress) = (Vec::new(), (0, 0));
    let engine = Engine::load_on(&rig.devices, &model, &options("host=1TiB"), &mut |event| match event {
        Loading::Refused { pool, budget } => refusals.push((pool.to_owned(), budget)),
        Loading::Weights { done, total } => progress = (done, total),
        _ => {}
    });
    let tokens = random_tokens(4, &model);
    assert!(
        mean_kl(&on_the_cpu(&model, &tokens), &score(&mut engine.unwrap(), &tokens), model.config().vocab) < FLOAT_BAR
    );
    assert!(
        matches!(&refusals[..], [(pool, budget)] if pool == "gpu" && (3 << 20..5 << 20).contains(budget)),
        "{refusals:?}"
    );
    assert!(progress.0 > progress.1 * 3 / 4 && progress.0 <= progress.1);
}

/// No size class is allocated until it is used, so the device's own count is behind the first engine's plan.
#[test]
fn a_second_engine_plans_with_what_the_first_leaves_until_that_is_dropped() {
    let gpu = Sim::new(SimOptions { heap_bytes: Some(64 << 20), ..SimOptions::unified("vulkan:0") });
    let (model, rig) = (floats(Shape::TINY), Rig::new([Some(Box::new(gpu) as _)]).unwrap());
    for options in [options("host=1TiB"), options("vulkan:0=48MiB")] {
        let report = || Blueprint::on(&rig.devices, &model, &options).unwrap().report().unwrap();
        let pool = || report().pools.into_iter().find(|pool| pool.name == "vulkan:0").unwrap();
        let (alone, first) = (pool(), rig.engine(&model, &options));
        assert!(rig.devices.machine[GPU].heap(Usage::Weights).unwrap().allocated < alone.total - alone.overhead);
        let taken = alone.budget.unwrap() - pool().budget.unwrap();
        assert!(taken.abs_diff(alone.total) < alone.total / 20, "{taken} for {alone:?}");
        drop(first);
        assert_eq!(pool().budget, alone.budget);
    }
}
