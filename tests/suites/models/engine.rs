//! Placement, sequences, limits and the sanitizer's own footprint, through the engine.

use std::sync::atomic::{AtomicBool, Ordering};

use raddle::ir::Op;
use raddle::text::Tokenizer;
use raddle::{Blueprint, EngineOptions, Error, Feed, Generator, Model, Sampling, Stop, Usage, Want};
use raddle_bench::Shape;

use crate::rig::{Rig, cpu, is_identical, mean_kl, random_tokens, synthetic, vulkan};

/// The device of each stage, by its initial, if the whole stage is on one.
fn stages(model: &Model, devices: &str, gpu_layers: Option<u32>) -> raddle::Result<String> {
    let options = EngineOptions { devices: devices.parse()?, gpu_layers, ..EngineOptions::default() };
    let blueprint = Blueprint::new(model, &options)?;
    let [decode, prompt] = [1, 512].map(|tokens| {
        let plan = blueprint.plan(tokens).unwrap();
        // The parts of a stage keep its name.
        let names = plan.graph.stages();
        let mut initials = vec![None; names.len()];
        for step in &plan.steps {
            let initial = plan.devices[step.device.index()].chars().next();
            for node in step.nodes.iter().map(|&node| &plan.graph[node]) {
                let stage = names.iter().position(|name| *name == names[node.stage.index()]).unwrap();
                assert!([None, initial].contains(&std::mem::replace(&mut initials[stage], initial)));
            }
        }
        assert!(plan.graph.nodes().any(|(_, node)| matches!(node.op, Op::FusedMatMul(_))));
        initials.into_iter().flatten().collect::<String>()
    });
    assert_eq!(decode, prompt);
    Ok(decode)
}

#[test]
fn named_devices_get_the_work() {
    let model = synthetic(Shape { layers: 6, ..Shape::TINY });
    assert_eq!(stages(&model, "cpu", None).unwrap(), "cccccccc");
    assert_eq!(stages(&model, "cpu", Some(0)).unwrap(), "cccccccc");
    assert!(matches!(stages(&model, "cpu", Some(2)), Err(Error::Usage(_))));
    assert!(matches!(stages(&model, "vulkan:99", None), Err(Error::Device { .. })));
    if raddle_vulkan::testing::adapter().is_none() || raddle_wgpu::testing::adapter().is_none() {
        return;
    }
    let cases = [
        ("vulkan", None, "vvvvvvvv"),
        ("wgpu", None, "wwwwwwww"),
        ("vulkan", Some(99), "vvvvvvvv"),
        ("vulkan", Some(2), "cccccvvc"),
        ("vulkan", Some(0), "cccccccc"),
        ("vulkan,cpu", None, "vvvvcccc"),
        ("cpu,vulkan,wgpu", None, "cccvvwww"),
        ("vulkan,wgpu", Some(4), "cccvvwwc"),
    ];
    for (devices, gpu_layers, expected) in cases {
        assert_eq!(stages(&model, devices, gpu_layers).unwrap(), expected, "{devices} with {gpu_layers:?}");
    }
}

#[test]
fn auto_never_picks_a_software_rasterizer() {
    let opened = raddle::devices::Opened::open(&raddle::devices::Selection::Auto, None).unwrap();
    let kinds: Vec<_> = opened.machine.devices().iter().map(|device| device.info().kind).collect();
    assert!(!kinds.contains(&raddle::backend::DeviceKind::Software));
    assert_eq!(opened.note.is_some(), kinds.len() == 1);
}

#[test]
fn several_sequences_in_a_step_stay_apart_on_vulkan() {
    let Some(rig) = Rig::new([vulkan()]) else { return };
    let model = Model::open("data/families/qwen3").unwrap();
    let texts = [70, 100, 9].map(|length| random_tokens(length, &model));
    let mut engine =
        rig.engine(&model, &EngineOptions { context: Some(256), sequences: 3, ..EngineOptions::default() });
    let sequences = [(); 3].map(|()| engine.new_sequence());
    let mut step = |part: fn(&[u32]) -> &[u32]| {
        let feeds = [0, 1, 2].map(|at| Feed { sequence: sequences[at], tokens: part(&texts[at]), logits: Want::Last });
        let step = engine.step(&feeds).unwrap();
        engine.logits(step).unwrap().to_vec()
    };
    step(|text| &text[..text.len() - 1]);
    let together = step(|text| &text[text.len() - 1..]);
    let (alone, vocab) = (Rig::new([cpu()]).unwrap(), model.config().vocab);
    let last = |text: &Vec<u32>| alone.score(&model, text, 512).split_off((text.len() - 1) * vocab as usize);
    assert!(mean_kl(&texts.each_ref().map(last).concat(), &together, vocab) <= crate::rig::FLOAT_BAR);
}

#[test]
fn a_prepared_engine_has_a_plan_for_any_mix_of_prompts_and_single_tokens() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), synthetic(Shape::TINY));
    let options = EngineOptions { context: Some(256), micro_batch: 48, sequences: 26, ..EngineOptions::default() };
    let (mut engine, prompt) = (rig.engine(&model, &options), random_tokens(48, &model));
    engine.prepare().unwrap();
    let planned = engine.plans().count();
    for (tokens, sequences) in [(9, 9), (17, 16), (17, 17), (32, 1), (33, 24), (33, 25), (48, 26)] {
        let lengths = std::iter::repeat_n(1, sequences - 1).chain([tokens + 1 - sequences]);
        let feed = |length| Feed { sequence: engine.new_sequence(), tokens: &prompt[..length], logits: Want::Last };
        let feeds = Vec::from_iter(lengths.map(feed));
        engine.step(&feeds).unwrap();
        feeds.iter().for_each(|feed| engine.release(feed.sequence));
    }
    let scored = Feed { sequence: engine.new_sequence(), tokens: &prompt[..20], logits: Want::All };
    engine.step(&[scored]).unwrap();
    let large = engine.plans().map(|plan| plan.capacity.0).filter(|[tokens, ..]| *tokens > 16);
    let large = Vec::from_iter(large.map(|[tokens, sequences, outputs, _]| (tokens, sequences, outputs)));
    assert_eq!(large, [(32, 16, 16), (32, 26, 26), (48, 24, 24), (48, 26, 26)]);
    assert_eq!(engine.plans().count(), planned);
}

#[test]
fn a_refused_step_changes_nothing() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), synthetic(Shape::TINY));
    let mut engine = rig.engine(
        &model,
        &EngineOptions { context: Some(128), micro_batch: 64, sequences: 2, ..EngineOptions::default() },
    );
    let ([a, b, c, gone], tokens) = ([(); 4].map(|()| engine.new_sequence()), random_tokens(129, &model));
    engine.release(gone);
    engine.feed(a, &tokens[..100]).unwrap();
    engine.feed(b, &tokens[..1]).unwrap();
    let twice = [Feed { sequence: a, tokens: &[1], logits: Want::Last }; 2];
    let refusals = [
        (engine.feed(a, &tokens[100..]), "129 tokens do not fit the context of 128"),
        (engine.feed(c, &[1]), "the KV cache has 0 free pages, but the step needs 1"),
        (engine.feed(a, &[1, 1000]), "the token id 1000 is not in the model's vocabulary of 1000"),
        (engine.feed(a, &[]), "the prompt has no tokens"),
        (engine.feed(gone, &[1]), "the sequence has been released"),
        (engine.step(&twice), "a step may feed each sequence only once"),
        (engine.step(&[]), "a step takes from 1 to 64 tokens, not 0"),
    ];
    for (outcome, expected) in refusals {
        assert!(
            outcome.as_ref().is_err_and(|error| error.to_string().starts_with(expected)),
            "{outcome:?} for {expected}"
        );
    }
    let step = engine.feed(a, &tokens[100..128]).unwrap();
    assert!(is_identical(&engine.logits(step).unwrap(), &rig.score(&model, &tokens[..128], 512)[127 * 1000..]));
}

#[test]
fn a_reply_does_not_depend_on_what_the_generator_has_cached() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), Model::open("data/families/llama").unwrap());
    let tokenizer = Tokenizer::open("data/families/llama").unwrap();
    let mut engine = rig.engine(&model, &EngineOptions { context: Some(100), ..EngineOptions::default() });
    let tokens = random_tokens(98, &model);
    let prompts = [&tokens[..70], &tokens[..70], &tokens[..30], &tokens[..80], &tokens[5..40], &tokens[..]];
    let answer = |generator: &mut Generator<'_>, prompt: &[u32]| {
        let (mut reply, mut text) = (generator.reply(prompt, Some(8)).unwrap(), String::new());
        while let Some(piece) = reply.next_piece().unwrap() {
            text += piece;
        }
        (text, reply.stop().unwrap())
    };
    let cold =
        prompts.map(|prompt| answer(&mut Generator::new(&mut engine, &tokenizer, Sampling::GREEDY).unwrap(), prompt));
    let mut generator = Generator::new(&mut engine, &tokenizer, Sampling::GREEDY).unwrap();
    assert_eq!(prompts.map(|prompt| answer(&mut generator, prompt)), cold);
    assert_eq!((cold[0].1, cold[5].1), (Stop::Limit, Stop::ContextFull));
}

#[test]
fn an_interrupted_prompt_keeps_what_was_computed() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), Model::open("data/families/llama").unwrap());
    let (tokenizer, flag) = (Tokenizer::open("data/families/llama").unwrap(), AtomicBool::new(false));
    let mut engine = rig.engine(&model, &EngineOptions { context: Some(100), micro_batch: 8, ..Default::default() });
    let mut generator = Generator::new(&mut engine, &tokenizer, Sampling::GREEDY).unwrap().with_interrupt(&flag);
    let tokens = random_tokens(90, &model);
    generator.reply(&tokens[..30], Some(1)).unwrap();
    flag.store(true, Ordering::Relaxed);
    assert!(matches!(generator.reply(&tokens, None), Err(Error::Interrupted)));
    flag.store(false, Ordering::Relaxed);
    let mut reply = generator.reply(&tokens, None).unwrap();
    reply.next_piece().unwrap();
    assert_eq!(reply.usage(), Usage { prompt_tokens: 90, cached_tokens: 30, reply_tokens: 1 });
}

#[test]
fn the_sanitizer_does_not_grow_with_the_tokens_generated() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), Model::open("data/families/llama").unwrap());
    let mut engine = rig.engine(&model, &EngineOptions { context: Some(4096), ..EngineOptions::default() });
    let sequence = engine.new_sequence();
    let records = random_tokens(4000, &model).into_iter().map(|token| {
        let step = engine.feed(sequence, &[token]).unwrap();
        engine.logits(step).unwrap();
        rig.sanitizer.summary().records
    });
    let records: Vec<usize> = records.collect();
    assert_eq!(records[..200].iter().max(), records[200..].iter().max());
}
