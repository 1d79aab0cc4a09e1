//! A batcher as its callers meet it: from many threads, with everything that a request can ask and suffer.

use std::path::Path;
use std::sync::{Arc, mpsc};

use raddle::backend::Timing;
use raddle::text::{ChatOptions, Message, Tokenizer};
use raddle::{
    Batcher, BatcherOptions, Constraint, ConstraintError, EngineOptions, Error, Generator, Llm, Model, Piece, Request,
    Response, Sampling, Speculation, Stop, Usage,
};
use raddle_sim::{Failure, Faults, Sim, SimOptions};
use safetensors::SafeTensors;

use crate::rig::{Rig, cpu, log_softmax, random_tokens, smollm2_folder, vulkan};

const LLAMA: &str = "data/families/llama";
const END_OF_TURN: u32 = 262;

fn options(sequences: u32) -> EngineOptions {
    EngineOptions { context: Some(300), micro_batch: 8, sequences, snapshots: 2, ..EngineOptions::default() }
}

fn batcher(rig: &Rig, folder: impl AsRef<Path>, sequences: u32, queue: usize) -> Batcher {
    let engine = rig.engine(&Model::open(&folder).unwrap(), &options(sequences));
    let tokenizer = Arc::new(Tokenizer::open(folder).unwrap());
    Batcher::new(engine, tokenizer, BatcherOptions { queue, speculation: Speculation::Auto }).unwrap()
}

fn greedy(prompt: &[u32], limit: usize) -> Request {
    Request {
        sampling: Sampling::GREEDY,
        limit: Some(limit),
        ignores_end_of_turn: true,
        ..Request::new(prompt.to_vec())
    }
}

fn tokens(response: Response) -> Vec<u32> {
    response.map(|piece| piece.unwrap().token).collect()
}

/// Allows just the token that its function gives for each position.
struct Scripted<F>(F, usize);

impl<F: FnMut(usize) -> Result<u32, ConstraintError> + Send> Constraint for Scripted<F> {
    fn allow(&mut self, mask: &mut [u32]) -> Result<(), ConstraintError> {
        let token = self.0(self.1)? as usize;
        mask.get_mut(token / 32).into_iter().for_each(|word| *word |= 1 << (token % 32));
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), ConstraintError> {
        self.1 += 1;
        Ok(())
    }
}

fn scripted(script: impl FnMut(usize) -> Result<u32, ConstraintError> + Send + 'static) -> Request {
    Request { constraint: Some(Box::new(Scripted(script, 0))), ..Request::new(vec![1, 2]) }
}

/// Holds the batcher's thread within a request of one token, until the sender is dropped.
fn hold(batcher: &Batcher) -> (Response, mpsc::Sender<()>) {
    let ((has_begun, begun), (gate, held)) = (mpsc::channel(), mpsc::channel());
    let response = batcher.submit(scripted(move |_| {
        has_begun.send(())?;
        Ok(held.recv().map_or(END_OF_TURN, |()| 0))
    }));
    begun.recv().unwrap();
    (response.unwrap(), gate)
}

#[test]
fn sixteen_chats_at_once_get_the_texts_that_they_would_alone() {
    let Some(folder) = smollm2_folder() else { return };
    let options =
        EngineOptions { devices: "cpu".parse().unwrap(), context: Some(4096), micro_batch: 128, ..options(16) };
    let llm = Llm::load_with(&folder, &options).unwrap();
    let system = "You are a patient teacher, and you answer in whole sentences. ".repeat(6);
    let request = |number: usize| {
        let messages = [Message::system(&system), Message::user(format!("Say something about {}.", number * 37))];
        Request {
            sampling: Sampling::GREEDY,
            limit: Some(12),
            ..llm.request(&messages, &ChatOptions::default()).unwrap()
        }
    };
    let reply = |number| {
        let mut response = llm.batcher().submit(request(number)).unwrap();
        (String::from_iter(response.by_ref().map(|piece| piece.unwrap().text)), response.usage().cached_tokens)
    };
    let together = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..16).map(|number| scope.spawn(move || reply(number))));
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });
    assert_eq!(together.iter().map(|(_, cached)| cached).sum::<usize>(), 15 * 64);
    assert!(llm.batcher().metrics().steps < 16 * 12 / 2);

    let rig = Rig::new([cpu()]).unwrap();
    let mut engine = rig.engine(&Model::open(folder).unwrap(), &options);
    let mut generator = Generator::new(&mut engine, llm.batcher().tokenizer(), Sampling::GREEDY).unwrap();
    for (number, (text, _)) in together.iter().enumerate() {
        let (mut reply, mut alone) = (generator.reply(&request(number).prompt, Some(12)).unwrap(), String::new());
        while let Some(piece) = reply.next_piece().unwrap() {
            alone += piece;
        }
        assert_eq!(*text, alone);
    }
}

#[test]
fn a_gpu_serves_requests_that_it_draws_for_beside_those_that_it_cannot() {
    let (Some(rig), Some(host)) = (Rig::new([vulkan()]), Rig::new([cpu()])) else { return };
    for family in [LLAMA, "data/families/qwen35"] {
        let text = random_tokens(90, &Model::open(family).unwrap());
        let requests = || {
            let logprobs = Request { logprobs: Some(1), ..greedy(&text[..80], 12) };
            let biased = Request { logit_bias: vec![(0, -1.0)], ..greedy(&text[..70], 4) };
            let sampling = Sampling { repetition_penalty: 1.3, presence_penalty: 2.0, ..Sampling::GREEDY };
            [biased, logprobs, Request { sampling, ..greedy(&text[40..45], 20) }, greedy(&text, 6)]
        };
        let (host, gpu) = (batcher(&host, family, 1, 0), batcher(&rig, family, 3, 1));
        let (_held, gate) = hold(&gpu);
        let [first, second, third, last] = requests();
        let responses = [first, second, third].map(|request| gpu.submit(request).unwrap());
        drop(gate);
        // Each token, and the likeliest by the logits that reached the host.
        let read = |response: Response| {
            Vec::from_iter(response.map(Result::unwrap).map(|it| (it.token, it.logprobs.map(|it| it.top[0].0))))
        };
        let mut found = responses.map(read).to_vec();
        found.push(read(gpu.submit(last).unwrap()));
        assert_eq!(found, requests().map(|request| read(host.submit(request).unwrap())), "{family}");
        assert_eq!(gpu.metrics().cached_tokens, 2 * 64);
    }
}

#[test]
fn a_reply_ends_for_each_reason_and_says_which() {
    type Change = fn(Request) -> Request;
    let rig = Rig::new([cpu()]).unwrap();
    let batcher = batcher(&rig, LLAMA, 2, 0);
    let spelt = batcher.tokenizer().encode("héllo, wor", raddle::text::ControlTokens::AsText).unwrap();
    let outcome = |change: Change| {
        let spelt = spelt.clone();
        let request = scripted(move |at| Ok(spelt.get(at).copied().unwrap_or(END_OF_TURN)));
        let mut response = batcher.submit(change(request)).unwrap();
        let pieces: Vec<Piece> = response.by_ref().map(Result::unwrap).collect();
        assert_eq!(response.usage().reply_tokens, pieces.len());
        (String::from_iter(pieces.iter().map(|piece| &*piece.text)), response.stop().unwrap())
    };
    let cases: [(Change, _, _); 7] = [
        (|it| it, "héllo, wor", Stop::EndOfTurn),
        (|it| Request { stop_strings: vec!["world".into()], ..it }, "héllo, wor", Stop::EndOfTurn),
        (|it| Request { stop_strings: vec!["or".into(), "lo,".into()], ..it }, "hél", Stop::StopString),
        (|it| Request { limit: Some(2), ..it }, "h\u{fffd}", Stop::Limit),
        (|it| Request { limit: Some(0), ..it }, "", Stop::Limit),
        (|it| Request { limit: Some(20), ignores_end_of_turn: true, ..it }, "héllo, wor", Stop::Limit),
        (|it| Request { prompt: vec![1; 300], ..it }, "h", Stop::ContextFull),
    ];
    for (change, text, stop) in cases {
        assert_eq!(outcome(change), (text.to_owned(), stop));
    }
}

#[test]
fn logprobs_are_the_models_own_whatever_the_bias() {
    let (rig, model) = (Rig::new([cpu()]).unwrap(), Model::open(LLAMA).unwrap());
    let (batcher, logits) = (batcher(&rig, LLAMA, 1, 0), rig.score(&model, &[1, 2, 9], 4));
    let request = Request { logit_bias: vec![(9, 100.0)], logprobs: Some(3), ..greedy(&[1, 2], 2) };
    let pieces: Vec<Piece> = batcher.submit(request).unwrap().map(Result::unwrap).collect();
    assert_eq!(pieces.len(), 2);
    for (piece, row) in pieces.into_iter().zip(logits.chunks(batcher.vocab()).skip(1)) {
        let (expected, found) = (log_softmax(row), piece.logprobs.unwrap());
        let mut ranked = Vec::from_iter(0..row.len() as u32);
        ranked.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        assert_eq!((piece.token, &Vec::from_iter(found.top.iter().map(|top| top.0))[..]), (9, &ranked[..3]));
        for (token, logprob) in found.top.into_iter().chain([(9, found.chosen)]) {
            assert!((f64::from(logprob) - expected[token as usize]).abs() < 1e-5);
        }
    }
}

#[test]
fn a_bad_request_is_refused_at_once() {
    let rig = Rig::new([cpu()]).unwrap();
    let batcher = batcher(&rig, LLAMA, 1, 0);
    let refusal = |request| batcher.submit(request).err().unwrap();
    assert!(matches!(refusal(greedy(&[1; 301], 1)), Error::ContextExceeded { tokens: 301, context: 300, .. }));
    assert!(matches!(refusal(greedy(&[1, u32::MAX], 1)), Error::UnknownToken { token: u32::MAX, .. }));
    assert!(matches!(refusal(Request { logit_bias: vec![(272, 1.0)], ..greedy(&[1], 1) }), Error::UnknownToken { .. }));
    assert!(matches!(refusal(greedy(&[], 1)), Error::Usage(_)));
    assert!(matches!(refusal(Request { stop_strings: vec![String::new()], ..greedy(&[1], 1) }), Error::Usage(_)));
}

#[test]
fn a_timed_engine_is_refused() {
    let rig = Rig::new([cpu()]).unwrap();
    let engine = rig.engine(&Model::open(LLAMA).unwrap(), &EngineOptions { timing: Timing::On, ..options(1) });
    let batcher = Batcher::new(engine, Arc::new(Tokenizer::open(LLAMA).unwrap()), BatcherOptions::default());
    assert!(matches!(batcher, Err(Error::Usage(_))));
}

/// A copy of a model in which the embedding of token 0 is NaN.
fn poisoned() -> tempfile::TempDir {
    let (source, folder) = (Path::new("data/families/qwen3"), tempfile::tempdir().unwrap());
    for file in std::fs::read_dir(source).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let mut bytes = std::fs::read(source.join("model.safetensors")).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    bytes[8 + header + metadata.info("model.embed_tokens.weight").unwrap().data_offsets.0..][..64].fill(0xff);
    std::fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    folder
}

#[test]
fn a_fault_in_one_request_fails_only_that_one() {
    let folder = poisoned();
    for rig in [cpu(), vulkan()].into_iter().filter_map(|backend| Rig::new([backend])) {
        let batcher = batcher(&rig, &folder, 6, 1);
        let healthy = || Request { logit_bias: vec![(0, f32::NEG_INFINITY)], ..greedy(&[5, 6, 7], 12) };
        let expected = tokens(batcher.submit(healthy()).unwrap());
        let (_held, gate) = hold(&batcher);
        let faulty = [
            greedy(&[0; 40], 9),
            scripted(|at| if at < 2 { Ok(3) } else { Err("no such state".into()) }),
            scripted(|at| if at < 3 { Ok(3) } else { std::panic::resume_unwind(Box::new(())) }),
            scripted(|_| Ok(u32::MAX)),
        ];
        let faulty = faulty.map(|request| batcher.submit(request).unwrap());
        let beside = batcher.submit(healthy()).unwrap();
        drop(gate);
        let ends = faulty.map(|response| response.enumerate().last().map(|(count, end)| (count, end.unwrap_err())));
        assert!(matches!(
            ends.map(Option::unwrap),
            [(0, Error::NotANumber), (2, Error::Constraint(_)), (3, Error::Constraint(_)), (0, Error::NoTokenAllowed)]
        ));
        assert_eq!(tokens(beside), expected);
        // One of these gets the page that is full of NaN.
        let later = [(); 6].map(|()| batcher.submit(healthy()).unwrap());
        assert_eq!(later.map(tokens), [(); 6].map(|()| expected.clone()));
        assert_eq!((batcher.metrics().failed, batcher.metrics().is_failing), (4, false));
    }
}

#[test]
fn a_lost_device_fails_every_request_and_says_so() {
    let serve = |faults: Faults| {
        let rig =
            Rig::new([Some(Box::new(Sim::new(SimOptions { faults, ..SimOptions::discrete("gpu") })) as _)]).unwrap();
        let mut engine = rig.engine(&Model::open(LLAMA).unwrap(), &options(2));
        engine.prepare().unwrap();
        (Batcher::new(engine, Arc::new(Tokenizer::open(LLAMA).unwrap()), BatcherOptions::default()).unwrap(), rig)
    };
    let counter = Faults::default();
    let loaded = serve(counter.clone());
    let (batcher, _rig) = serve(Faults::at(counter.calls() + 10, Failure::DeviceLost));
    drop(loaded);
    for response in [(); 4].map(|()| batcher.submit(greedy(&[1], 100)).unwrap()) {
        assert!(response.text().is_err_and(|error| matches!(error, Error::StepFailed(_))));
    }
    batcher.drain();
    assert_eq!((batcher.metrics().failed, batcher.metrics().is_failing), (4, true));
}

#[test]
fn the_queue_is_bounded_and_draining_waits_for_no_reader() {
    let rig = Rig::new([cpu()]).unwrap();
    let batcher = batcher(&rig, LLAMA, 1, 2);
    let (_held, gate) = hold(&batcher);
    let [unread, dropped] = [(); 2].map(|()| batcher.submit(greedy(&[1], 200)).unwrap());
    assert!(matches!(batcher.submit(greedy(&[1], 1)), Err(Error::QueueFull { limit: 3 })));
    assert_eq!((batcher.metrics().running, batcher.metrics().waiting), (1, 2));
    batcher.close();
    assert!(matches!(batcher.submit(greedy(&[1], 1)), Err(Error::Closed)));
    drop((dropped, gate));
    batcher.drain();

    let metrics = batcher.metrics();
    assert_eq!([metrics.finished, metrics.cancelled, metrics.refused, metrics.reply_tokens], [2, 1, 1, 201]);
    assert_eq!((metrics.running, metrics.waiting, metrics.cache_tokens_used), (0, 0, 0));
    drop(batcher);
    assert_eq!(tokens(unread).len(), 200);
}

#[test]
fn dropping_a_batcher_ends_its_replies() {
    let rig = Rig::new([cpu()]).unwrap();
    let batcher = Arc::new(batcher(&rig, LLAMA, 1, 1));
    let (_held, gate) = hold(&batcher);
    // Its own thread drops it, in the middle of this reply.
    let mut last_owner = Some(batcher.clone());
    let mut response =
        batcher.submit(scripted(move |at| Ok(last_owner.take_if(|_| at == 2).map_or(3, |_| 4)))).unwrap();
    drop((batcher, gate));
    assert!(matches!(response.by_ref().last(), Some(Err(Error::Closed))));
    assert_eq!(response.usage(), Usage { prompt_tokens: 2, cached_tokens: 0, reply_tokens: 2 });
}
