//! On the CPU, logits do not depend on the micro-batch, the threads or the other sequences in a step.

use std::num::NonZeroUsize;

use raddle::ir::DType;
use raddle::{EngineOptions, Feed, Model, Want};
use raddle_bench::{Mix, Shape};
use raddle_cpu::{Cpu, CpuOptions, Isa};

use crate::rig::{Rig, is_identical, random_tokens, synthetic};

fn rig(isa: Isa, threads: usize) -> Rig {
    let cpu = Cpu::new(CpuOptions { threads: NonZeroUsize::new(threads), isa: Some(isa) }).unwrap();
    Rig::new([Some(Box::new(cpu) as _)]).unwrap()
}

/// The logits of `tokens`, fed in uneven pieces between two other sequences that come and go.
fn among_others(rig: &Rig, model: &Model, tokens: &[u32]) -> Vec<f32> {
    let mut engine =
        rig.engine(model, &EngineOptions { context: Some(1024), sequences: 3, ..EngineOptions::default() });
    let [mut before, ours, after] = [(); 3].map(|()| engine.new_sequence());
    let (mut logits, mut rest, vocab) = (Vec::new(), tokens, engine.vocab());
    for (round, size) in [1, 30, 2, 70, 1, 7, usize::MAX].into_iter().enumerate() {
        let (piece, others) =
            (rest.split_off(..size.min(rest.len())).unwrap(), random_tokens(1 + 20 * (round % 3), model));
        if round == 3 {
            engine.release(before);
            before = engine.new_sequence();
        }
        let feeds = [(before, &others[..], Want::Last), (ours, piece, Want::All), (after, &others[..1], Want::Nothing)];
        let step = engine.step(&feeds.map(|(sequence, tokens, logits)| Feed { sequence, tokens, logits })).unwrap();
        logits.extend_from_slice(&engine.logits(step).unwrap()[vocab..]);
    }
    logits
}

#[test]
fn logits_are_bit_identical() {
    let mixes =
        [Mix::Q4KM, Mix::Only(DType::Q4_0), Mix::Only(DType::Q5_0), Mix::Only(DType::Q8_0), Mix::Only(DType::F16)];
    let mut models = Vec::from(mixes.map(|mix| synthetic(Shape { mix, ..Shape::TINY })));
    models.extend(["qwen2", "qwen3"].map(|family| Model::open(format!("data/families/{family}")).unwrap()));
    for isa in Isa::available() {
        for (index, model) in models.iter().enumerate() {
            let tokens = random_tokens(140, model);
            let expected = rig(isa, 1).score(model, &tokens, 512);
            for (threads, micro_batch) in [(1, 1), (2, 3), (3, 16), (5, 65)] {
                let found = rig(isa, threads).score(model, &tokens, micro_batch);
                assert!(is_identical(&expected, &found), "model {index} on {isa:?}, -t {threads} -ub {micro_batch}");
            }
            assert!(
                is_identical(&expected, &among_others(&rig(isa, 2), model, &tokens)),
                "model {index} on {isa:?}, batched"
            );
        }
    }
}
