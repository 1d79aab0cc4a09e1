//! Drawing on the device, queueing ahead and speculating all give the tokens of the plainest loop.

use raddle::backend::Timing;
use raddle::ir::Draw;
use raddle::{Engine, EngineOptions, Error, Feed, Model, Sampler, Sampling, Speculation, TokenGenerator, Want};
use raddle_bench::Shape;

use crate::rig::{Rig, cpu, random_tokens, synthetic, vulkan, wgpu};

const SEEDED: Sampling =
    Sampling { top_k: 40, top_p: 0.95, min_p: 0.05, temperature: 0.8, seed: Some(1), ..Sampling::GREEDY };

fn llama() -> Model {
    Model::open("data/families/llama").unwrap()
}

fn options(sequences: u32) -> EngineOptions {
    EngineOptions { context: Some(200), micro_batch: 16, sequences, timing: Timing::On, ..EngineOptions::default() }
}

/// A reply of `count` tokens to each prompt in turn, from nothing cached, with a step and a draw for each token.
fn plainly(engine: &mut Engine, sampling: Sampling, prompts: &[&[u32]], count: usize) -> Vec<Vec<u32>> {
    let mut sampler = Sampler::new(sampling).unwrap();
    let reply = |&prompt: &&[u32]| {
        let (sequence, mut reply) = (engine.new_sequence(), Vec::new());
        sampler.start(prompt);
        for _ in 0..count {
            let step = engine.feed(sequence, reply.last().map_or(prompt, std::slice::from_ref)).unwrap();
            reply.push(sampler.sample(&engine.logits(step).unwrap()).unwrap());
        }
        engine.release(sequence);
        reply
    };
    prompts.iter().map(reply).collect()
}

/// The same from a generator. Each reply is abandoned with work under way.
fn generated(mut generator: TokenGenerator<'_>, prompts: &[&[u32]], count: usize) -> Vec<Vec<u32>> {
    let reply = |&prompt: &&[u32]| {
        generator.start(&[prompt], usize::MAX).unwrap();
        (0..count).map(|_| generator.next_round().unwrap().unwrap()[0]).collect()
    };
    prompts.iter().map(reply).collect()
}

/// The tokens in each step since the last call.
fn step_sizes(engine: &mut Engine) -> Vec<u32> {
    let events = engine.take_trace().unwrap().events;
    events.iter().filter(|event| event.track == "host").map(|event| event.live.0[0]).collect()
}

#[test]
fn a_gpu_draws_what_the_host_would() {
    let model = llama();
    for rig in [vulkan(), wgpu()].into_iter().filter_map(|backend| Rig::new([backend])) {
        let mut engine = rig.engine(&model, &EngineOptions { micro_batch: 1, ..options(1) });
        assert!(engine.can_draw(&Draw::NOTHING));
        // The last two keep more tokens than a device can.
        let wide = Sampling { top_p: 1.0, min_p: 0.0, temperature: 3.0, ..SEEDED };
        let samplings = [64, 65, 0].map(|top_k| Sampling { top_k, ..wide });
        // A bonus makes the token that is still on its way decide the next.
        let penalized = [(1.5, 0.0, 0.0), (0.2, 0.0, 0.0), (1.0, -9.0, 0.0), (1.1, 0.5, -3.0)].map(|penalties| {
            let (repetition_penalty, presence_penalty, frequency_penalty) = penalties;
            Sampling { repetition_penalty, presence_penalty, frequency_penalty, ..SEEDED }
        });
        for sampling in [Sampling::GREEDY, SEEDED].into_iter().chain(samplings).chain(penalized) {
            let prompts = [&[5, 6, 7][..], &[5, 6, 9]];
            let found = generated(TokenGenerator::new(&mut engine, &[sampling]).unwrap(), &prompts, 8);
            assert_eq!(found, plainly(&mut engine, sampling, &prompts, 8), "{sampling:?}");
        }
    }
}

#[test]
fn a_drawn_token_reaches_its_own_sequence_without_the_host() {
    let (Some(rig), model) = (Rig::new([vulkan()]), llama()) else { return };
    let mut engine = rig.engine(&model, &options(2));
    let [a, b, c] = [(); 3].map(|()| engine.new_sequence());
    let logits = Want::Token(Draw { top_k: 1, ..Draw::NOTHING });
    let first = engine.step(&[Feed { sequence: a, tokens: &[5], logits }, Feed { sequence: b, tokens: &[9], logits }]);
    let stranger = engine.step(&[Feed { sequence: c, tokens: &[Feed::DRAWN], logits }]);
    assert!(matches!(stranger, Err(Error::UnknownToken { .. })));
    let feeds =
        [(b, logits), (a, Want::Last)].map(|(sequence, logits)| Feed { sequence, tokens: &[Feed::DRAWN], logits });
    let (first, second) = (first.unwrap(), engine.step(&feeds).unwrap());

    let expected =
        plainly(&mut Rig::new([cpu()]).unwrap().engine(&model, &options(1)), Sampling::GREEDY, &[&[5], &[9]], 2);
    assert_ne!(expected[0], expected[1]);
    assert_eq!(Vec::from_iter(engine.tokens(first).unwrap()), [Some(expected[0][0]), Some(expected[1][0])]);
    assert_eq!(Vec::from_iter(engine.tokens(second).unwrap()), [Some(expected[1][1]), None]);
    let of_a = engine.logits(second).unwrap()[engine.vocab()..].to_vec();
    assert_eq!(Sampler::new(Sampling::GREEDY).unwrap().sample(&of_a).unwrap(), expected[0][1]);
}

#[test]
fn ends_on_different_devices_leave_the_draw_to_the_host() {
    let Some(rig) = Rig::new([vulkan(), cpu()]) else { return };
    let mut engine = rig.engine(&llama(), &options(1));
    let (sequence, logits) = (engine.new_sequence(), Want::Token(Draw::NOTHING));
    assert!(matches!(engine.step(&[Feed { sequence, tokens: &[5], logits }]), Err(Error::Usage(_))));
}

#[test]
fn sequences_in_lockstep_get_the_tokens_that_they_would_alone() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), llama());
    let (mut engine, tokens) = (rig.engine(&model, &options(3)), random_tokens(50, &model));
    let (prompts, samplings) = ([&tokens[..1], &tokens[1..], &tokens[5..12]], [1, 2, 3].map(Some));
    let samplings = samplings.map(|seed| Sampling { seed, ..SEEDED });
    let alone = [0, 1, 2].map(|lane| plainly(&mut engine, samplings[lane], &[prompts[lane]], 9).remove(0));
    let mut generator = TokenGenerator::new(&mut engine, &samplings).unwrap();
    generator.prefill(&[&[], &tokens[1..30], &tokens[..3]]).unwrap();
    generator.start(&prompts, 9).unwrap();
    for round in 0..9 {
        assert_eq!(generator.next_round().unwrap().unwrap(), alone.each_ref().map(|tokens| tokens[round]));
    }
    assert_eq!(generator.next_round().unwrap(), None);
}

/// The same tokens for every seed are the same distribution.
#[test]
fn speculation_changes_no_token() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), llama());
    let [mut engine, mut twin] = [(); 2].map(|()| rig.engine(&model, &options(1)));
    let mut stranger = rig.engine(&synthetic(Shape { vocab: 300, ..Shape::TINY }), &options(1));
    for (seed, top_k) in (0..).zip([1, 2, 2, 3, 40, 0]) {
        let sampling = Sampling { top_k, seed: Some(seed), ..SEEDED };
        // The prompts repeat themselves, so that there is something to guess from.
        let prompt = random_tokens(10 + seed as usize, &model).repeat(3);
        let mut prompts = [prompt.clone(), prompt];
        prompts[1].extend(&plainly(&mut engine, sampling, &[&prompts[0]], 20)[0]);
        let prompts = prompts.each_ref().map(Vec::as_slice);
        let expected = plainly(&mut engine, sampling, &prompts, 60);
        for (kind, draft) in [None, Some(&mut twin), Some(&mut stranger)].into_iter().enumerate() {
            step_sizes(&mut engine);
            let generator = TokenGenerator::new(&mut engine, &[sampling]).unwrap();
            let generator = generator.with_speculation(draft.map_or(Speculation::Ngrams, Speculation::Draft)).unwrap();
            assert_eq!(generated(generator, &prompts, 60), expected, "{sampling:?}, drafts of kind {kind}");
            let sizes = step_sizes(&mut engine);
            assert!(kind == 0 || sizes[3..7].iter().any(|&size| size > 1), "nothing was drafted: {sizes:?}");
            assert!((kind, top_k) != (1, 1) || sizes.len() < 120, "no right guess was used: {sizes:?}");
        }
    }
}

#[test]
fn guesses_stop_at_the_limit_and_at_the_end_of_the_context() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), llama());
    let [mut engine, mut twin] = [(); 2].map(|()| rig.engine(&model, &options(1)));
    for (length, limit, count) in [(190, usize::MAX, 11), (200, 5, 1), (20, 4, 4), (20, 0, 0)] {
        let prompt = random_tokens(length, &model);
        let expected = plainly(&mut engine, Sampling::GREEDY, &[&prompt], count).remove(0);
        let generator = TokenGenerator::new(&mut engine, &[Sampling::GREEDY]).unwrap();
        let mut generator = generator.with_speculation(Speculation::Draft(&mut twin)).unwrap();
        generator.start(&[&prompt], limit).unwrap();
        let found = Vec::from_iter(std::iter::from_fn(|| generator.next_round().unwrap().map(|round| round[0])));
        assert_eq!(found, expected);
    }
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let rig = Rig::new([cpu()]).unwrap();
    let [mut engine, mut draft] =
        [llama(), synthetic(Shape { vocab: 2000, ..Shape::TINY })].map(|model| rig.engine(&model, &options(1)));
    let outcome = TokenGenerator::new(&mut engine, &[SEEDED]).unwrap().with_speculation(Speculation::Draft(&mut draft));
    assert!(outcome.is_err_and(|error| error.to_string().contains("must share a tokenizer")));
}

/// Prompts that each go on from the one before, but for its last two tokens.
fn chat(model: &Model) -> Vec<Vec<u32>> {
    let text = random_tokens(170, model);
    [30, 80, 130, 170].map(|len| [&text[..len], &[1, 2]].concat()).into()
}

#[test]
fn windows_and_recurrent_states_give_the_same_replies_whatever_is_cached() {
    let rig = Rig::new([cpu()]).unwrap();
    for family in ["mistral", "gemma4", "qwen35"] {
        let model = Model::open(format!("data/families/{family}")).unwrap();
        let mut engine = rig.engine(&model, &EngineOptions { context: Some(400), ..options(1) });
        let (mut prompts, long) = (chat(&model), random_tokens(350, &model));
        prompts.extend([350, 349, 300, 250, 100, 100, 350].map(|len| long[..len].to_vec()));
        let prompts = Vec::from_iter(prompts.iter().map(Vec::as_slice));
        let expected = plainly(&mut engine, SEEDED, &prompts, 12);
        let generator = TokenGenerator::new(&mut engine, &[SEEDED]).unwrap().with_speculation(Speculation::Auto);
        assert_eq!(generated(generator.unwrap(), &prompts, 12), expected, "{family}");

        let [sequence, other] = [(); 2].map(|()| engine.new_sequence());
        engine.feed(sequence, &long).unwrap();
        assert!(engine.feed(other, &[1]).is_err_and(|error| error.to_string().contains("all are in use")));
        assert!(engine.truncate(sequence, 100).is_err_and(|error| error.to_string().contains("go back to token 100")));
        assert_eq!(engine.rewind(sequence, 349).unwrap(), if family == "qwen35" { 0 } else { 349 });
    }
}

#[test]
fn a_recurrent_chat_goes_back_to_a_checkpoint() {
    let model = Model::open("data/families/qwen35").unwrap();
    let prompts = chat(&model);
    let prompts = Vec::from_iter(prompts.iter().map(Vec::as_slice));
    let expected = plainly(&mut Rig::new([cpu()]).unwrap().engine(&model, &options(1)), SEEDED, &prompts, 4);
    for rig in [cpu(), vulkan()].into_iter().filter_map(|backend| Rig::new([backend])) {
        let mut engine = rig.engine(&model, &options(2));
        // This takes the first slot.
        let other = engine.new_sequence();
        engine.feed(other, &[7]).unwrap();
        assert_eq!(generated(TokenGenerator::new(&mut engine, &[SEEDED]).unwrap(), &prompts, 4), expected);
        // The second prompt starts afresh, and shows that the others will want a checkpoint.
        assert_eq!(step_sizes(&mut engine).iter().sum::<u32>(), 1 + (32 + 82 + 52 + 42) + 4 * 4);
    }
}
