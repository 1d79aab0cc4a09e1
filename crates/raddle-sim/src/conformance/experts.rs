//! Cases for routing and for mixtures of experts.

use raddle_ir::{Activation, DType, Mixture, Op, Weighting};

use super::case::{Author, Case, Framing, Tolerance};
use super::matmul::exact_in_bytes;
use crate::value::Value;

pub(super) fn cases() -> Vec<Case> {
    routes().into_iter().chain(mixtures()).collect()
}

fn routes() -> [Case; 5] {
    let shapes = [
        (1, 128, 8, Framing::Whole),
        (70, 8, 2, Framing::Aligned),
        (9, 5, 5, Framing::Odd),
        (3, 515, 10, Framing::Odd),
        (2, 1, 1, Framing::Whole),
    ];
    shapes.map(|(tokens, experts, count, framing)| {
        Case::new(format!("route to {count} of {experts}, {framing:?}"), tokens, Tolerance::EXACT, |a| {
            let mut rng = a.rng.borrow_mut().fork();
            // So few values that there are ties.
            let logit = |_| match rng.i8(-12..12) {
                -12 => f32::NAN,
                -11 => f32::NEG_INFINITY,
                -10 => -0.0,
                step => f32::from(step) / 4.0,
            };
            a.framed(a.tokens, experts, &Vec::from_iter((0..tokens * experts).map(logit)), framing).route(count)
        })
    })
}

/// The experts of the layer, the choices of a token, and the widths of a token and of an expert.
type Shape = (u32, u32, u32, u32);

fn mixtures() -> Vec<Case> {
    use DType::{BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
    let plain = |held| Mixture {
        activation: Activation::Silu,
        weighting: Weighting::Chosen,
        first: 0,
        held,
        scaled: false,
        norm: None,
        residual: false,
    };
    let forms: [(Shape, [DType; 3], Mixture); 7] = [
        ((6, 2, 256, 256), [Q4_K, Q4_K, Q6_K], plain(6)),
        ((20, 8, 64, 96), [Q4_0, Q8_0, Q5_0], Mixture { weighting: Weighting::All, ..plain(20) }),
        ((5, 3, 37, 21), [F32, F16, BF16], Mixture { activation: Activation::GeluTanh, scaled: true, ..plain(5) }),
        ((8, 3, 96, 32), [Q8_0, Q8_0, Q8_0], Mixture { first: 2, scaled: true, ..plain(3) }),
        ((4, 2, 128, 64), [F16, F16, F16], Mixture { residual: true, ..plain(4) }),
        ((4, 1, 256, 64), [Q4_K, Q4_K, Q8_0], Mixture { residual: true, norm: Some(1e-5), ..plain(4) }),
        ((4, 2, 64, 64), [Q4_0, Q4_0, Q4_0], Mixture { first: 1, norm: Some(1e-5), ..plain(2) }),
    ];
    let mut cases = Vec::new();
    for (shape @ (experts, _, width, hidden), dtypes, mixture) in forms {
        let rounds = dtypes.iter().any(|dtype| dtype.block_len() > 1);
        let tolerance = if rounds { Tolerance::BYTE } else { Tolerance::HALF };
        for (tokens, framing) in [(1, Framing::Whole), (6, Framing::Odd), (70, Framing::Aligned)] {
            let op = Op::Experts(mixture);
            cases.push(Case::new(format!("{op} of {shape:?}, {dtypes:?}"), tokens, tolerance, |a| {
                let stack =
                    |dtype, rows, cols| a.weight(dtype, mixture.held * rows, cols, (cols as f32).sqrt().recip());
                // Far from zero, where a softmax that does not subtract the maximum overflows.
                let logits = Value::random(&mut a.rng.borrow_mut(), F32, tokens as usize, experts as usize, 1.0);
                let logits = Vec::from_iter(logits.floats().into_iter().map(|logit| logit + 100.0));
                let mut inputs = vec![
                    exact_in_bytes(a, width, if mixture.norm.is_some() { 2048.0 } else { 1.0 }, framing),
                    a.framed(a.tokens, experts, &logits, framing),
                    a.input(a.tokens, choices(a, shape)),
                    stack(dtypes[0], hidden, width),
                    stack(dtypes[1], hidden, width),
                    stack(dtypes[2], width, hidden),
                ];
                inputs.extend(mixture.scaled.then(|| a.weight(F32, 1, experts, 1.0)));
                inputs.extend(mixture.norm.map(|_| a.weight(F32, 1, width, 0.7)));
                inputs.extend(mixture.residual.then(|| a.floats(a.tokens, width, 1.0, framing)));
                a.g.apply(op, &inputs)
            }));
        }
    }
    cases
}

/// Nearly every token chooses the second expert and none the last. A few choices repeat or name no expert.
fn choices(a: &Author<'_>, (experts, count, ..): Shape) -> Value {
    let mut rng = a.rng.borrow_mut().fork();
    let of_token = |token: usize| {
        let mut chosen = Vec::from_iter((0..experts - 1).filter(|&expert| expert != 1));
        rng.shuffle(&mut chosen);
        chosen.insert(rng.usize(..count as usize), 1);
        chosen.truncate(count as usize);
        match token {
            2 => chosen[0] = experts,
            3 => chosen.fill(2),
            4 => chosen.fill(u32::MAX),
            _ => {}
        }
        chosen
    };
    Value::from_indices(count as usize, &Vec::from_iter((0..a.count(a.tokens)).flat_map(of_token)))
}
