//! Models that pass the largest binding that WebGPU promises, at full size, against the CPU.

use raddle::backend::Backend;
use raddle::ir::{DType, Origin, PAGE_TOKENS};
use raddle::{EngineOptions, Model};
use raddle_bench::{Mix, Shape};
use raddle_vulkan::{Limits, Options};

use crate::rig::{Rig, cpu, random_tokens, synthetic};

/// Both GPU backends with a binding limit of 128 MiB, which lavapipe has of itself.
fn gpus() -> impl Iterator<Item = Rig> {
    let options = Options { limits: Some(Limits::MINIMAL), ..Options::default() };
    let backends: [Option<Box<dyn Backend>>; 2] = [
        raddle_vulkan::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _),
        raddle_wgpu::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _),
    ];
    backends.into_iter().filter_map(|backend| Rig::new([backend]))
}

/// What a model gives for some prompts, which stay in the cache together.
struct Outcome {
    /// The logits after each prompt.
    logits: Vec<Vec<f32>>,
    /// How many weights, and how many states, the plan has.
    parts: [usize; 2],
}

fn run(rig: &Rig, model: &Model, prompts: &[&[u32]], micro_batch: u32) -> Outcome {
    let context = prompts.iter().map(|prompt| (prompt.len() as u32).next_multiple_of(PAGE_TOKENS)).sum();
    let mut engine =
        rig.engine(model, &EngineOptions { context: Some(context), micro_batch, ..EngineOptions::default() });
    let answer = |prompt: &&[u32]| {
        let sequence = engine.new_sequence();
        let step = engine.feed(sequence, prompt).unwrap();
        engine.logits(step).unwrap().to_vec()
    };
    let logits = prompts.iter().map(answer).collect();
    let graph = &engine.plans().next().unwrap().graph;
    let count = |is_counted: fn(&Origin) -> bool| graph.tensors().filter(|(_, info)| is_counted(&info.origin)).count();
    Outcome { logits, parts: [count(|it| matches!(it, Origin::Weight(_))), count(|it| matches!(it, Origin::State))] }
}

impl Outcome {
    /// The largest distance of a prompt's logits from `expected`'s, as a share of their length.
    fn error(&self, expected: &Self) -> f32 {
        let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            let distance: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
            (distance / expected.iter().map(|logit| logit.powi(2)).sum::<f32>()).sqrt()
        };
        self.logits.iter().zip(&expected.logits).map(error).max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap()
    }
}

#[test]
fn the_embedding_of_the_1b_shape_is_split_over_bindings() {
    let model = synthetic(Shape { layers: 1, ..Shape::ONE_B });
    let prompts = [&[5][..], &[model.config().vocab - 5]];
    let expected = run(&Rig::new([cpu()]).unwrap(), &model, &prompts, 1);
    for rig in gpus() {
        let found = run(&rig, &model, &prompts, 1);
        println!("the logits are off by {:.1e}", found.error(&expected));
        // The CPU rounds activations to 8 bits.
        assert!(found.parts[0] > expected.parts[0] && found.error(&expected) < 0.03);
    }
}

#[test]
fn a_cache_is_filled_past_the_end_of_a_binding() {
    // A page takes 2 MiB, so the last prompt starts in one binding and ends in the next.
    let (heads, mix) = (64, Mix::Only(DType::F16));
    let shape =
        Shape { layers: 1, hidden: 32, feed_forward: 32, heads, kv_heads: heads, head_dim: 128, mix, ..Shape::TINY };
    let (model, page) = (synthetic(shape), PAGE_TOKENS as usize);
    let tokens = random_tokens(66 * page, &model);
    let (short, long) = tokens.split_at(63 * page);
    let prompts: Vec<&[u32]> = short.chunks(page).chain([long]).collect();
    let expected = run(&Rig::new([cpu()]).unwrap(), &model, &prompts, PAGE_TOKENS);
    for rig in gpus() {
        let found = run(&rig, &model, &prompts, PAGE_TOKENS);
        println!("the logits are off by {:.1e}", found.error(&expected));
        assert!(found.parts[1] > expected.parts[1] && found.error(&expected) < 0.003);
    }
}
