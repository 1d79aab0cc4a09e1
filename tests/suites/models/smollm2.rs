//! Real weights, against `transformers` in float32.

use raddle::sanitizer::Hazard;

use crate::late::Late;
use crate::rig::{FLOAT_BAR, Rig, TokenWrites, cpu, decoder, log_softmax, mean_kl, reference, smollm2, vulkan, wgpu};

const FILE: &str = "smollm2.safetensors";

/// The formula is in the data's README.
fn assert_matches(rig: Option<Rig>, micro_batch: u32) {
    let Some((rig, model)) = rig.zip(smollm2()) else { return };
    let (tokens, vocab) = (reference::<u32>(FILE, "tokens"), model.config().vocab);
    let logits = rig.score(&model, &tokens, micro_batch);
    let rows: Vec<&[f32]> = logits.chunks(vocab as usize).collect();

    let (ids, log_probs, weights) =
        (reference::<u32>(FILE, "ids"), reference::<f32>(FILE, "log_probs"), reference::<f32>(FILE, "weights"));
    let width = ids.len() / tokens.len();
    let terms = rows.iter().enumerate().flat_map(|(position, row)| {
        let (found, ids, log_probs, weights) = (log_softmax(row), &ids, &log_probs, &weights);
        (position * width..(position + 1) * width).map(move |at| {
            let gap = found[ids[at] as usize] - f64::from(log_probs[at]);
            f64::from(weights[at]) * (gap.exp_m1() - gap)
        })
    });
    let kl = terms.sum::<f64>() / tokens.len() as f64;
    let whole_rows: Vec<&[f32]> = reference::<u32>(FILE, "rows").iter().map(|&row| rows[row as usize]).collect();
    let exact = mean_kl(&reference(FILE, "row_logits"), &whole_rows.concat(), vocab);
    println!("KL {kl:.1e} over all positions, and {exact:.1e} over two whole rows");
    assert!(kl <= FLOAT_BAR && exact <= FLOAT_BAR);
}

#[test]
fn on_the_cpu() {
    assert_matches(Rig::new([cpu()]), 512);
    assert_matches(Rig::new([cpu()]), 32);
}

#[test]
fn on_vulkan() {
    assert_matches(Rig::new([vulkan()]), 64);
}

#[test]
fn split_between_the_cpu_and_vulkan() {
    assert_matches(Rig::new([cpu(), vulkan()]), 64);
}

#[test]
fn across_the_cpu_vulkan_and_wgpu() {
    assert_matches(Rig::new([wgpu(), cpu(), vulkan()]), 64);
}

#[test]
fn a_marker_is_recalled_at_every_depth_unless_the_race_is_planted() {
    let Some(model) = smollm2() else { return };
    let (marker, depths) =
        (reference::<u32>("marker.safetensors", "marker")[0], reference::<u32>("marker.safetensors", "depths"));
    let prompts = reference::<u32>("marker.safetensors", "prompts");
    let length = prompts.len() / depths.len();
    let (rig, io) = (Rig::new([cpu().map(|cpu| Box::new(Late::new(cpu)) as _)]).unwrap(), decoder(&model, length));
    let recalled = |writes: TokenWrites| -> Vec<u32> {
        let recalls = |prompt: &[u32]| {
            let logits = rig.drive(&io, &io.graph, prompt, 64, writes);
            let last = &logits[logits.len() - model.config().vocab as usize..];
            last.iter().all(|&logit| logit <= last[marker as usize])
        };
        depths
            .iter()
            .zip(prompts.chunks(length))
            .filter(|(_, prompt)| recalls(prompt))
            .map(|(&depth, _)| depth)
            .collect()
    };
    assert!(depths.len() >= 5 && length >= 10 * 64);
    assert_eq!(recalled(TokenWrites::Guarded), depths);
    assert_eq!(rig.sanitizer.take_reports(), []);

    let with_race = recalled(TokenWrites::Racing);
    println!("of the depths {depths:?}, the race leaves {with_race:?}");
    assert!(with_race.len() < depths.len());
    assert_eq!(rig.sanitizer.take_reports()[0].hazard, Hazard::WriteAfterRead);
}
