//! The recurrent ops. A workgroup takes the tokens in order, with its part of their state in registers.

use raddle_ir::{Activation, DeltaRule, Sharing};

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::Lowered;
use crate::shader::{Part, wgsl};

/// The slots are shared out among workgroups until each compute unit has this many threads.
const UNIT_THREADS: u32 = 1024;

/// The most rows of a convolution that a thread keeps in registers.
const MAX_HELD: u32 = 32;

/// The tokens of a convolution whose loads are under way together.
const CONV_TOKENS: u32 = 16;

/// A shader with `recurrence.wgsl` that has `groups` workgroups for each of up to `most_turns` turns, and the number of
/// all.
fn draft(target: Target<'_>, main: Part, threads: u32, groups: u32, most_turns: u32) -> Option<(Draft<'_>, u32)> {
    let (tokens, inputs) = (target.rows(1), target.kernel.inputs);
    let turns = (UNIT_THREADS * target.features.cores() / threads / groups).clamp(1, tokens.min(most_turns));
    let mut draft = target.draft(main, threads);
    draft.include(wgsl!("recurrence")).operand("state", 0, "f32").input("x", 1).result().set("TURNS", turns);
    draft.operand("slots", inputs - 2, "u32").operand("positions", inputs - 1, "u32");
    (tokens <= MAX_ITERATIONS / 2).then_some((draft, groups * turns))
}

pub(crate) fn convolve(target: Target<'_>, activation: Option<Activation>) -> Option<Lowered> {
    let (threads, held) = (target.features.threads(64), Some(target.rows(2) - 1).filter(|&held| held <= MAX_HELD)?);
    let most_turns = target.rows(0).max(target.rows(1) / CONV_TOKENS);
    let (mut draft, groups) =
        draft(target, wgsl!("causal_conv"), threads, target.cols(1).div_ceil(threads), most_turns)?;
    draft.input("taps", 2).set("HELD", held).set("BATCH", if target.rows(1) > CONV_TOKENS { CONV_TOKENS } else { 0 });
    draft.set("ACTIVATED", activation.is_some());
    if let Some(function) = activation {
        draft.activation(function);
    }
    draft.launch(groups).map(Lowered::from)
}

pub(crate) fn delta_rule(target: Target<'_>, rule: &DeltaRule) -> Option<Lowered> {
    // A workgroup has as many columns as a team has threads, two to each team.
    const TEAM: u32 = 16;
    const THREADS: u32 = TEAM * TEAM / 2;
    let (pairs, panels) = (rule.key_dim.div_ceil(2 * TEAM), rule.value_dim.div_ceil(TEAM));
    // Keys and queries, the exchanges of a team without subgroups, and the rest of each token.
    let fits = THREADS * 16 * (pairs + 2) <= target.features.shared_bytes && THREADS <= target.features.max_invocations;
    let (mut draft, groups) =
        draft(target, wgsl!("delta_rule"), THREADS, rule.value_heads * panels, target.rows(0)).filter(|_| fits)?;
    draft.input("a", 2).input("b", 3).input("rates", 4).team(TEAM).set("PAIRS", pairs).set("PANELS", panels);
    draft.set("KEY_HEADS", rule.key_heads).set("KEY_DIM", rule.key_dim).set("VALUE_DIM", rule.value_dim);
    draft.set("BATCH", THREADS / TEAM).set("CYCLIC", rule.sharing == Sharing::Cyclic).set("EPS", DeltaRule::EPS);
    draft.launch(groups).map(Lowered::from)
}
