//! The recurrent ops. A workgroup takes the tokens in order, with its part of their state in registers.

use raddle_ir::{Activation, DeltaRule, Sharing};

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::Lowered;
use crate::shader::{Part, wgsl};

/// The most workgroups among which the slots of the same columns are shared out.
const MAX_TURNS: u32 = 16;

/// The most elements of a state that a thread keeps.
const MAX_REGISTERS: u32 = 128;

/// The tokens of a convolution whose loads are under way together.
const CONV_TOKENS: u32 = 8;

/// A shader with `recurrence.wgsl`, and its number of turns.
fn draft(target: Target<'_>, main: Part, threads: u32) -> Option<(Draft<'_>, u32)> {
    let (tokens, inputs) = (target.rows(1), target.kernel.inputs);
    let turns = tokens.min(target.rows(0)).min(MAX_TURNS);
    let mut draft = target.draft(main, threads);
    draft.include(wgsl!("recurrence")).operand("state", 0, "f32").input("x", 1).result().set("TURNS", turns);
    draft.operand("slots", inputs - 2, "u32").operand("positions", inputs - 1, "u32");
    (tokens <= MAX_ITERATIONS).then_some((draft, turns))
}

pub(crate) fn convolve(target: Target<'_>, activation: Option<Activation>) -> Option<Lowered> {
    let (threads, held) =
        (target.features.threads(64), Some(target.rows(2) - 1).filter(|&held| held <= MAX_REGISTERS)?);
    let (mut draft, turns) = draft(target, wgsl!("causal_conv"), threads)?;
    draft.input("taps", 2).set("HELD", held).set("BATCH", target.rows(1).min(CONV_TOKENS));
    draft.set("ACTIVATED", activation.is_some());
    if let Some(function) = activation {
        draft.activation(function);
    }
    draft.launch(target.cols(1).div_ceil(threads) * turns).map(Lowered::from)
}

pub(crate) fn delta_rule(target: Target<'_>, rule: &DeltaRule) -> Option<Lowered> {
    let team = rule.key_dim.div_ceil(8).next_power_of_two().min(16);
    let (threads, rows) =
        (target.features.threads(64), Some(rule.key_dim.div_ceil(team)).filter(|rows| *rows <= MAX_REGISTERS / 4)?);
    let panels = rule.value_dim.div_ceil(4 * (threads / team));
    let (mut draft, turns) = draft(target, wgsl!("delta_rule"), threads)?;
    draft.input("a", 2).input("b", 3).input("rates", 4).team(team).set("OWN_ROWS", rows).set("PANELS", panels);
    draft.set("KEY_HEADS", rule.key_heads).set("KEY_DIM", rule.key_dim).set("VALUE_DIM", rule.value_dim);
    draft.set("CYCLIC", rule.sharing == Sharing::Cyclic).set("EPS", DeltaRule::EPS);
    draft.launch(rule.value_heads * panels * turns).map(Lowered::from)
}
