//! Cases for the recurrent ops. A state's layout is the backend's own, so each case takes two steps.

use raddle_ir::{Activation, Blob, DType, DeltaRule, Rows, Sharing, State, Tensor, TokenSlots};

use super::case::{Author, Case, Framing, Tolerance};

const SLOTS: u32 = 4;

/// Runs of tokens: their slot, their first position and their number.
type Step = &'static [(u32, u32, u32)];

/// The first step, which leaves slot 2 as it finds it.
const HISTORY: Step = &[(3, 0, 9), (0, 0, 2), (1, 0, 5)];

const STEPS: [(Step, Framing); 5] = [
    (&[(3, 9, 1)], Framing::Whole),
    (&[(1, 5, 1), (2, 0, 1), (0, 2, 1), (3, 0, 2)], Framing::Odd),
    (&[(0, 2, 37), (2, 0, 20)], Framing::Aligned),
    (&[(3, 9, 53)], Framing::Whole),
    // Slots that come back, start again, or do not exist.
    (&[(1, 5, 2), (SLOTS, 3, 2), (3, 9, 11), (1, 7, 3), (u32::MAX, 0, 1), (3, 0, 4), (3, 0, 2)], Framing::Whole),
];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (step, framing) in STEPS {
        let tokens = step.iter().map(|&(.., count)| count).sum();
        for (cols, taps, activation) in [(600, 4, Some(Activation::Silu)), (37, 2, None)] {
            let name = format!("causal_conv of {cols} columns by {taps}, {step:?}");
            cases.push(Case::new(name, tokens, Tolerance::SINGLE, |a| {
                let weights = a.weight(DType::F32, taps, cols, 0.5);
                two_steps(a, (taps - 1) * cols, step, |state, rows, at| {
                    state.convolve(a.floats(rows, cols, 1.0, framing), weights, activation, at)
                })
            }));
        }
        let shapes =
            [(1, 128, 2, 128, Sharing::Neighbours), (2, 24, 6, 40, Sharing::Cyclic), (2, 5, 4, 7, Sharing::Neighbours)];
        for (key_heads, key_dim, value_heads, value_dim, sharing) in shapes {
            let rule = DeltaRule { key_heads, key_dim, value_heads, value_dim, sharing };
            // A result is about as large as a product of two unit vectors, over the root of their length.
            let tolerance = Tolerance { relative: 3e-5, scale: (key_dim as f32).recip() };
            cases.push(Case::new(format!("delta_rule of {rule:?}, {step:?}"), tokens, tolerance, |a| {
                // Memories from long to none, and a softplus whose `exp` passes the range of `f32`.
                let (speeds, biases) = ([-0.01, -9.0, -0.3, -0.002, -1.0, -16.0], [0.5, -6.0, 0.0, 95.0, 1.0, 3.0]);
                let rates: Vec<f32> = [speeds, biases].map(|row| row[..value_heads as usize].to_vec()).concat();
                let rates = a.g.weight("rates", DType::F32, 2, value_heads, Blob::new(rates));
                two_steps(a, rule.state_cols(), step, |state, rows, at| {
                    let widths = [2 * rule.key_cols() + rule.value_cols(), value_heads, value_heads];
                    state.delta_rule(rule, widths.map(|cols| a.floats(rows, cols, 1.0, framing)), rates, at)
                })
            }));
        }
    }
    cases
}

fn two_steps<'g>(
    a: &Author<'g>,
    cols: u32,
    step: Step,
    advance: impl Fn(State<'g>, Rows, TokenSlots<'g>) -> (State<'g>, Tensor<'g>),
) -> Tensor<'g> {
    let take = |state, rows: Rows, step: Step| {
        let tokens = step.iter().flat_map(|&(slot, first, count)| (first..first + count).map(move |at| (slot, at)));
        let (slots, positions): (Vec<u32>, Vec<u32>) = tokens.unzip();
        advance(state, rows, TokenSlots { slots: a.indices(rows, &slots), positions: a.indices(rows, &positions) })
    };
    let earlier = HISTORY.iter().map(|&(.., count)| count).sum();
    let (state, _) = take(a.g.state("state", SLOTS, cols), Rows::Fixed(earlier), HISTORY);
    take(state, a.tokens.into(), step).1
}
