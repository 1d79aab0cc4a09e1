//! The scheduler, turned by hand so that a seed repeats a whole history, and always under the sanitizer.

use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use raddle_backend::Backend;
use raddle_model::Model;
use raddle_sanitizer::{Hazard, Sanitizer};
use raddle_sched::Machine;
use raddle_sim::{Pace, Sim, SimOptions};
use raddle_text::Tokenizer;

use super::job::Job;
use super::scheduler::Scheduler;
use super::{Request, Response};
use crate::devices::{Opened, open_cpu};
use crate::engine::PAGE;
use crate::{Blueprint, Engine, EngineOptions, Sampler, Sampling, Speculation};

/// Dense, windowed, both, and recurrent.
const FAMILIES: [&str; 4] = ["llama", "mistral", "gemma4", "qwen35"];

/// Room for one long request, or for four short ones.
fn tight() -> EngineOptions {
    EngineOptions { context: Some(400), micro_batch: 24, sequences: 4, snapshots: 3, ..EngineOptions::default() }
}

fn cpu() -> Box<dyn Backend> {
    open_cpu(Some(std::num::NonZeroUsize::MIN)).unwrap()
}

struct Rig {
    scheduler: Scheduler,
    tokenizer: Arc<Tokenizer>,
    /// For one request at a time, with nothing cached.
    reference: Engine,
    sanitizer: Arc<Sanitizer>,
}

/// A request's reader.
struct Client {
    response: Response,
    tokens: Vec<u32>,
}

impl Client {
    /// Takes what has come, and says whether that was the end.
    fn catch_up(&mut self) -> bool {
        while let Poll::Ready(piece) = self.response.poll_piece(&mut Context::from_waker(Waker::noop())) {
            let Some(piece) = piece else { return true };
            self.tokens.push(piece.unwrap().token);
        }
        false
    }
}

impl Rig {
    fn new(family: &str, backend: Box<dyn Backend>, options: &EngineOptions) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/families").join(family);
        let (model, tokenizer) = (Model::open(&path).unwrap(), Arc::new(Tokenizer::open(&path).unwrap()));
        let sanitizer = Arc::new(Sanitizer::default());
        let devices = Opened::from_machine(Machine::with_observer(vec![backend], Some(sanitizer.clone())).unwrap());
        let [engine, reference] =
            [(); 2].map(|()| Engine::new(Blueprint::on(&devices, &model, options).unwrap()).unwrap());
        assert_eq!(engine.needs_snapshots(), family != "llama");
        let scheduler = Scheduler::new(engine, tokenizer.clone(), Speculation::Auto).unwrap();
        Self { scheduler, tokenizer, reference, sanitizer }
    }

    fn submit(&mut self, prompt: &[u32], sampling: Sampling, limit: usize) -> Client {
        let request =
            Request { sampling, limit: Some(limit), ignores_end_of_turn: true, ..Request::new(prompt.to_vec()) };
        let (job, response) = Job::new(request, self.scheduler.engine.bounds(), &self.tokenizer).unwrap();
        self.scheduler.add(job);
        Client { response, tokens: Vec::new() }
    }

    fn turn(&mut self) {
        self.scheduler.queue();
        self.scheduler.deliver();
        self.scheduler.read();
    }

    /// Serves these together, checks their replies, and gives the tokens that each found in the cache.
    fn serve(&mut self, prompts: &[Vec<u32>]) -> Vec<usize> {
        let mut clients = Vec::from_iter(prompts.iter().map(|prompt| self.submit(prompt, Sampling::GREEDY, 3)));
        while !self.scheduler.is_idle() {
            self.turn();
        }
        for (client, prompt) in clients.iter_mut().zip(prompts) {
            assert!(client.catch_up());
            assert_eq!(client.tokens, self.alone(prompt, Sampling::GREEDY, 3));
        }
        clients.iter().map(|client| client.response.usage().cached_tokens).collect()
    }

    /// The reply of the plainest loop.
    fn alone(&mut self, prompt: &[u32], sampling: Sampling, count: usize) -> Vec<u32> {
        let (engine, mut sampler, mut reply) = (&mut self.reference, Sampler::new(sampling).unwrap(), Vec::new());
        let sequence = engine.new_sequence();
        sampler.start(prompt);
        for _ in 0..count {
            let step = engine.feed(sequence, reply.last().map_or(prompt, std::slice::from_ref)).unwrap();
            reply.push(sampler.sample(&engine.logits(step).unwrap()).unwrap());
        }
        engine.release(sequence);
        reply
    }

    /// Requests arrive and leave at random, and begin like earlier ones or like their replies.
    fn play(&mut self, rng: &mut Rng, mut requests: usize) {
        let context = self.reference.context() as usize;
        let (mut texts, mut open) = (vec![random_tokens(rng, context)], Vec::new());
        let mut turns_left = 400 * requests;
        while requests > 0 || !self.scheduler.is_idle() {
            while requests > 0 && rng.u8(..) < if open.len() < 8 { 100 } else { 5 } {
                let earlier = &texts[rng.usize(..texts.len())];
                // Now and then, some short prompts in a row have replies that outgrow the cache together.
                let outgrows = requests % 30 >= 26;
                let shared = [rng.usize(..context), rng.usize(..4) * PAGE, context, 0][rng.usize(..4)];
                let shared = if outgrows { 0 } else { shared };
                let own = [0, 1, rng.usize(..90)][rng.usize(..3)] + usize::from(shared == 0);
                let mut prompt = [&earlier[..shared.min(earlier.len())], &random_tokens(rng, own)].concat();
                prompt.truncate(context);
                let seeded = Sampling { seed: Some(rng.u64(..)), temperature: 2.0, ..Sampling::default() };
                let sampling = match rng.u8(..8) {
                    0 => Sampling { repetition_penalty: 1.3, frequency_penalty: 0.2, ..seeded },
                    1..4 => Sampling::GREEDY,
                    _ => seeded,
                };
                let limit =
                    if outgrows { 200 } else { [rng.usize(..3), rng.usize(..20), rng.usize(..90)][rng.usize(..3)] };
                let expected = self.alone(&prompt, sampling, limit.min(context + 1 - prompt.len()));
                texts.push([&prompt[..], &expected].concat());
                let patience = if outgrows || rng.u8(..5) > 0 { usize::MAX } else { rng.usize(1..150) };
                open.push((self.submit(&prompt, sampling, limit), expected, patience));
                requests -= 1;
            }
            self.turn();
            open.retain_mut(|(client, expected, patience)| {
                let has_ended = client.catch_up();
                assert_eq!(client.tokens, expected[..if has_ended { expected.len() } else { client.tokens.len() }]);
                *patience -= 1;
                !has_ended && *patience > 0
            });
            turns_left = turns_left.checked_sub(1).expect("the requests get no further");
        }
        assert!(open.is_empty());
        assert_eq!(self.scheduler.metrics().cache_tokens_used, 0);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let (Some(report), false) = (self.sanitizer.take_reports().first(), std::thread::panicking()) {
            panic!("{report}");
        }
    }
}

fn random_tokens(rng: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..256)).collect()
}

/// `RADDLE_SEED` plays other histories.
fn assert_replies_are_as_alone(family: &str, backend: Box<dyn Backend>, context: u32, requests: usize) {
    let seed = std::env::var("RADDLE_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut rig = Rig::new(family, backend, &EngineOptions { context: Some(context), ..tight() });
    rig.play(&mut Rng::with_seed(seed), requests);
    let metrics = rig.scheduler.metrics();
    println!("{family}: {metrics:?}");
    assert_eq!((metrics.finished + metrics.cancelled, metrics.failed), (requests as u64, 0));
    assert!(seed > 0 || (metrics.cancelled > 0 && metrics.preempted > 0 && metrics.cached_tokens > 0), "too easy");
}

#[test]
fn whatever_comes_and_goes_a_reply_is_what_it_would_be_alone() {
    // In a smaller cache, windows would get pages like the rest, and no rings.
    for (family, context) in FAMILIES.into_iter().zip([250, 384, 384, 250]) {
        assert_replies_are_as_alone(family, cpu(), context, 89);
    }
}

#[test]
fn the_same_holds_where_the_device_draws_a_step_ahead() {
    for family in ["llama", "qwen35"] {
        let gpu = Sim::new(SimOptions { pace: Pace::Late, ..SimOptions::discrete("gpu") });
        assert_replies_are_as_alone(family, Box::new(gpu), 250, 29);
    }
}

#[test]
fn a_device_that_draws_always_has_the_next_step() {
    let mut rig = Rig::new("llama", Box::new(Sim::new(SimOptions::discrete("gpu"))), &tight());
    let _clients = [1, 2, 3].map(|token| rig.submit(&[token], Sampling::default(), 20));
    for read in 0..19 {
        rig.scheduler.queue();
        let metrics = rig.scheduler.metrics();
        assert_eq!((metrics.steps, metrics.reply_tokens), (read + 2, read * 3));
        rig.scheduler.read();
    }
}

#[test]
fn a_prefix_is_computed_once_and_kept_until_its_room_is_needed() {
    for family in FAMILIES {
        let (mut rig, rng) = (Rig::new(family, cpu(), &tight()), &mut Rng::with_seed(0));
        let system = random_tokens(rng, 2 * PAGE + 10);
        let prompts = Vec::from_iter((0..6).map(|_| [&system[..], &random_tokens(rng, 5)].concat()));
        assert_eq!(rig.serve(&prompts), [0, 128, 128, 128, 128, 128], "{family}");
        assert_eq!(rig.serve(&[random_tokens(rng, 390)]), [0]);
        assert_eq!(rig.serve(&prompts[..1]), [128], "{family}");

        // A chat's next turn goes on from near the end of this one, and drives the oldest prefix out.
        let chat = random_tokens(rng, 390);
        assert_eq!([230, 390].map(|len| rig.serve(&[chat[..len].to_vec()])), [[0], [192]], "{family}");
        assert_eq!(rig.serve(&[random_tokens(rng, 390)]), [0]);
        assert_eq!(rig.serve(&prompts[..1]), [0], "{family}");
    }
}

#[test]
fn a_request_that_waits_for_a_prefix_keeps_its_place() {
    let (mut rig, rng) = (Rig::new("llama", cpu(), &tight()), &mut Rng::with_seed(0));
    let prompt = random_tokens(rng, PAGE + 5);
    let mut earlier = [(); 3].map(|()| rig.submit(&prompt, Sampling::GREEDY, 20));
    let mut later = [1, 2, 3].map(|token| rig.submit(&[token], Sampling::GREEDY, 20));
    (0..10).for_each(|_| rig.turn());
    let has_begun = |client: &mut Client| !client.catch_up() && !client.tokens.is_empty();
    assert_eq!([earlier.each_mut().map(has_begun), later.each_mut().map(has_begun)], [[true; 3], [true, false, false]]);
}

#[test]
fn nobody_gives_way_for_a_token_that_is_never_fed() {
    for backend in [cpu(), Box::new(Sim::new(SimOptions::discrete("gpu")))] {
        let options = EngineOptions { context: Some(128), micro_batch: 128, sequences: 2, ..tight() };
        let mut rig = Rig::new("llama", backend, &options);
        // The first one's last token would begin a fourth page, and the cache has three.
        rig.serve(&[vec![1; PAGE - 2], vec![2; PAGE]]);
        assert_eq!(rig.scheduler.metrics().preempted, 0);
    }
}

#[test]
fn no_more_snapshots_are_kept_than_were_planned() {
    for (snapshots, expected) in [(0, 0), (1, 0), (2, 128)] {
        let (mut rig, rng) =
            (Rig::new("qwen35", cpu(), &EngineOptions { snapshots, ..tight() }), &mut Rng::with_seed(0));
        let [first, second] = [(); 2].map(|()| [random_tokens(rng, 150)]);
        assert_eq!([&first, &second, &first].map(|prompt| rig.serve(prompt)), [[0], [0], [expected]]);
    }
}

#[test]
fn the_sanitizer_reports_a_write_to_a_shared_page() {
    let mut rig = Rig::new("llama", cpu(), &tight());
    let (engine, tokens) = (&mut rig.reference, [7; PAGE]);
    let sequence = engine.new_sequence();
    engine.feed(sequence, &tokens).unwrap();
    engine.share(sequence, &tokens);
    assert_eq!(rig.sanitizer.take_reports(), []);
    engine.truncate(sequence, PAGE - 1).unwrap();
    engine.feed(sequence, &[8]).unwrap();
    assert_eq!(rig.sanitizer.take_reports()[0].hazard, Hazard::SharedPage);
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt() {
    let mut rig = Rig::new("llama", cpu(), &EngineOptions { context: Some(1500), ..tight() });
    let mut stream = rig.submit(&[1], Sampling::GREEDY, 100);
    let mut long = rig.submit(&random_tokens(&mut Rng::with_seed(0), 1200), Sampling::GREEDY, 1);
    let mut short = rig.submit(&[2; 20], Sampling::GREEDY, 1);
    while !long.catch_up() {
        rig.turn();
        let steps = rig.scheduler.metrics().steps as usize;
        assert!(!stream.catch_up() && stream.tokens.len() == steps - 1);
        assert_eq!(short.catch_up(), steps > 2);
    }
    // No room in a step was wasted.
    assert_eq!(stream.tokens.len(), 1220usize.div_ceil(23));
}

#[test]
fn a_lone_request_speculates_before_and_after_it_has_company() {
    let mut rig = Rig::new("llama", cpu(), &tight());
    // This makes the reply repeat itself.
    let sampling = Sampling { frequency_penalty: -50.0, ..Sampling::GREEDY };
    let mut lone = rig.submit(&[1, 2, 3], sampling, 390);
    // Each guess that is right saves a step.
    let saved_in = |rig: &mut Rig, turns: u64| {
        let before = rig.scheduler.metrics().steps;
        (0..turns).for_each(|_| rig.turn());
        turns - (rig.scheduler.metrics().steps - before)
    };
    assert!(saved_in(&mut rig, 100) > 0);
    let _other = rig.submit(&[4], Sampling::GREEDY, 20);
    saved_in(&mut rig, 40);
    assert!(saved_in(&mut rig, 251) > 1);
    assert!(lone.catch_up());
    assert_eq!(lone.tokens, rig.alone(&[1, 2, 3], sampling, 390));
}
