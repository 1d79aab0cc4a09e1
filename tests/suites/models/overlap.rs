//! Steps overlap on a real GPU queue with no copy and no corruption, and a barrier lost there is noticed.

use raddle::backend::{Command, Timing, Usage};
use raddle::ir::{Builder, DType, Extents};
use raddle::sanitizer::Hazard;
use raddle::sched::{Planner, Preferences, Session, SessionOptions};
use raddle::{EngineOptions, Feed, Model, Want};
use raddle_bench::{Mix, Shape};

use crate::rig::{Rig, is_identical, random_tokens, synthetic, vulkan};

/// As little as a software rasterizer can attend with over a long prompt.
const NARROW: Shape = Shape {
    layers: 1,
    hidden: 32,
    feed_forward: 32,
    heads: 1,
    kv_heads: 1,
    head_dim: 16,
    mix: Mix::Only(DType::F16),
    ..Shape::TINY
};

/// `RADDLE_TEST_SHAPE=8b` asks for full size, on a real GPU.
fn model() -> Model {
    synthetic(std::env::var("RADDLE_TEST_SHAPE").map_or(NARROW, |name| Shape::named(&name).unwrap()))
}

#[test]
fn the_trace_shows_overlap_and_no_input_copy() {
    let Some((rig, model)) = Rig::new([vulkan()]).map(|rig| (rig, model())) else { return };
    let mut engine =
        rig.engine(&model, &EngineOptions { context: Some(8192), timing: Timing::On, ..EngineOptions::default() });
    let sequence = engine.new_sequence();
    engine.feed(sequence, &random_tokens(16 * 512, &model)).unwrap();
    let trace = engine.take_trace().unwrap();
    let end = |run: usize, is_host: bool| {
        let events = trace.events.iter().filter(|event| event.run == run && (event.track == "host") == is_host);
        events.map(|event| event.time.end).max().unwrap()
    };
    let early_fills = (1..16).filter(|&run| end(run, true) < end(run - 1, false)).count();
    println!("{early_fills} of 15 micro-batches were filled before the device had finished the one before");
    assert!(early_fills > 7);

    let plan = engine.plans().next().unwrap();
    // The decoder's five, and five that steer the draw.
    assert_eq!(plan.inputs.len(), 10);
    for &(input, region) in &plan.inputs {
        let copy = format!("copy {}", plan.graph[input.0].name);
        assert!(trace.events.iter().all(|event| !event.name.contains(&copy)));
        assert_eq!(plan.buffers[region.buffer.index()].usage, Usage::Upload);
        assert!(plan.steps[0].dispatches().any(|dispatch| dispatch.regions.contains(&region)));
    }
}

#[test]
fn a_long_prompt_gives_the_same_logits_overlapped_as_drained() {
    let Some((rig, model)) = Rig::new([vulkan()]).map(|rig| (rig, model())) else { return };
    let mut tokens = random_tokens(32_768, &model);
    let mut engine = rig.engine(&model, &EngineOptions { context: Some(32_768), ..EngineOptions::default() });
    let sequence = engine.new_sequence();
    let step = engine.feed(sequence, &tokens).unwrap();
    let overlapped = engine.logits(step).unwrap().to_vec();

    let mut drained = |tokens: &[u32], kept: usize| {
        engine.truncate(sequence, kept).unwrap();
        let last = tokens[kept..].chunks(512).map(|tokens| {
            let step = engine.step(&[Feed { sequence, tokens, logits: Want::Last }]).unwrap();
            engine.logits(step).unwrap().to_vec()
        });
        last.fold(Vec::new(), |_, logits| logits)
    };
    assert!(is_identical(&overlapped, &drained(&tokens, 0)));
    // The comparison can fail: one micro-batch that takes the next one's tokens shows in the logits.
    tokens.copy_within(32_256.., 31_744);
    assert!(!is_identical(&overlapped, &drained(&tokens, 31_744)));
}

#[test]
fn the_sanitizer_catches_each_barrier_that_the_backend_drops() {
    let model = synthetic(NARROW);
    let options = EngineOptions { context: Some(64), ..EngineOptions::default() };
    for dropped in 0.. {
        let Some(adapter) = raddle_vulkan::testing::unvalidated_adapter() else { return };
        let rig = Rig::new([Some(Box::new(adapter.open().unwrap()) as _)]).unwrap();
        let mut engine = rig.engine(&model, &options);
        // SAFETY: the race is the point; kernels stay in bounds whatever they read.
        unsafe { raddle_vulkan::testing::drop_barrier(&adapter, dropped) };
        let sequence = engine.new_sequence();
        // Both ring slots run after another run that the host has not waited for, and both are read.
        let steps = [1, 2, 3].map(|token| engine.feed(sequence, &[token]).unwrap());
        steps[1..].iter().for_each(|&step| drop(engine.logits(step).unwrap()));
        let barriers =
            engine.plans().flat_map(|plan| &plan.steps[0].commands).filter(|it| **it == Command::Barrier).count();
        drop(engine);
        let reports = rig.sanitizer.take_reports();
        if raddle_vulkan::testing::disarm(&adapter) {
            // There was no such barrier: each slot's program has the plan's, and one at each end.
            assert!(reports.is_empty() && dropped == 2 * (barriers + 2));
            println!("{} dropped barriers were reported", dropped - 2);
            return;
        }
        // A step's first kernels may share nothing with the last one of the step before; see the next test.
        assert!(!reports.is_empty() || dropped % (barriers + 2) == 0, "barrier {dropped} went unnoticed");
    }
}

#[test]
fn the_sanitizer_catches_a_submission_that_starts_with_no_barrier() {
    let Some(adapter) = raddle_vulkan::testing::unvalidated_adapter() else { return };
    let rig = Rig::new([Some(Box::new(adapter.open().unwrap()) as _)]).unwrap();
    let g = Builder::new();
    let (state, (input, index)) = (g.state("state", 1, 4), g.input("index", DType::U32, 1, 1));
    state.set_rows(state.value().relu(), index);
    let planner =
        Planner::new(&g.finish().unwrap(), &rig.devices.machine, &Preferences::default(), Extents::ONES).unwrap();
    let mut session = Session::new(planner, SessionOptions::default()).unwrap();
    // Each slot's program has three barriers, so this is the first of the second slot.
    // SAFETY: the race is the point; kernels stay in bounds whatever they read.
    unsafe { raddle_vulkan::testing::drop_barrier(&adapter, 3) };
    let class = session.prepare(Extents::ONES).unwrap();
    let hazards = [(); 2].map(|()| {
        let mut run = session.begin(class, Extents::ONES).unwrap();
        run.set(input, &[0u32]).and_then(|()| run.submit()).unwrap();
        rig.sanitizer.take_reports().first().map(|report| report.hazard)
    });
    assert_eq!(hazards, [None, Some(Hazard::ReadAfterWrite)]);
}
