//! Cases for the ops that draw tokens and carry them from run to run.

use fastrand::Rng;
use raddle_ir::{DType, Draw, Mark, NO_TOKEN, Op, Penalty, RECALLED};

use super::case::{Case, Framing, Tolerance};
use crate::value::Value;

const PLAIN: Draw = Draw { top_k: 64, top_p: 1.0, min_p: 0.0, temperature: 1.0, uniform: 0.0 };

/// Each filter alone and at its ends, then all together. Most keep many tokens, so that one wrong rank shows.
const DRAWS: [Draw; 12] = [
    PLAIN,
    Draw { temperature: 50.0, ..PLAIN },
    Draw { top_k: 1000, temperature: 50.0, ..PLAIN },
    Draw { top_k: 1, ..PLAIN },
    Draw { top_k: 7, temperature: 0.3, ..PLAIN },
    Draw::NOTHING,
    Draw { temperature: 0.0, ..PLAIN },
    Draw { top_p: 0.43, temperature: 9.0, ..PLAIN },
    Draw { top_p: 0.0, ..PLAIN },
    Draw { min_p: 0.7, temperature: 9.0, ..PLAIN },
    Draw { min_p: 1.0, ..PLAIN },
    Draw { top_k: 40, top_p: 0.93, min_p: 0.05, temperature: 0.8, ..PLAIN },
];

/// The logit of a token in a row.
type Logit = fn(&mut Rng, u32, u32) -> f32;

fn bell(rng: &mut Rng) -> f32 {
    4.0 * (rng.f32() + rng.f32() + rng.f32() - 2.0)
}

pub(super) fn cases() -> Vec<Case> {
    let random: Logit = |rng, _, _| bell(rng);
    let rows: [(&str, u32, u32, Framing, Logit); 11] = [
        ("random", 1, 262_144, Framing::Whole, random),
        ("random", 3, 151_669, Framing::Odd, random),
        ("random", 48, 1000, Framing::Aligned, random),
        ("random", 12, 5, Framing::Odd, random),
        ("equal", 12, 3000, Framing::Whole, |rng, _, _| if rng.bool() { 0.0 } else { -0.0 }),
        ("tied", 12, 9001, Framing::Whole, |rng, _, _| -(rng.u32(1..20) as f32)),
        ("rising", 12, 5000, Framing::Whole, |_, _, token| token as f32 / 100.0),
        ("repeating", 2, 50_000, Framing::Whole, |_, _, token| (token % 512 * 77 % 512) as f32 / 50.0),
        // A kernel that deals tokens out to its threads, with a skew, finds all the likely ones in the hands of a few.
        ("crowded", 4, 40_000, Framing::Whole, |rng, _, token| {
            bell(rng) + f32::from(token % 20_480 % 1028 < 32) * 20.0
        }),
        (
            "masked",
            12,
            2000,
            Framing::Whole,
            |rng, row, _| {
                if rng.u32(..100) < row % 3 { bell(rng) } else { f32::NEG_INFINITY }
            },
        ),
        ("spoiled", 4, 2000, Framing::Whole, |rng, row, token| {
            if token == 1999 - 600 * row { [f32::NAN, -f32::NAN, f32::INFINITY, 9.0][row as usize] } else { bell(rng) }
        }),
    ];
    let mut cases = Vec::from(rows.map(|(kind, tokens, vocab, framing, logit)| {
        Case::new(format!("sample from {vocab} {kind} logits"), tokens, Tolerance::EXACT, |a| {
            let rng = &mut a.rng.borrow_mut().fork();
            let logits = Vec::from_iter((0..tokens * vocab).map(|at| logit(rng, at / vocab, at % vocab)));
            let draws = DRAWS.into_iter().cycle().take(tokens as usize);
            let draws = Vec::from_iter(draws.flat_map(|draw| Draw { uniform: rng.f64(), ..draw }.to_row()));
            let draws = a.framed(a.tokens, Draw::COLS as u32, &draws, framing);
            a.g.apply(Op::Sample, &[a.framed(a.tokens, vocab, &logits, framing), draws])
        })
    }));
    cases.extend([37, 9001].map(penalized));
    cases.push(Case::new("recall".to_owned(), 7, Tolerance::EXACT, |a| {
        let ids = a.indices(a.tokens, &[RECALLED + 2, 3, RECALLED, RECALLED + 1, RECALLED + 3, u32::MAX, 0]);
        let table = a.framed(3, 1, &[0.0, NO_TOKEN, 8.0], Framing::Odd);
        a.weight(DType::F32, 9, 4, 1.0).rows(a.g.apply(Op::Recall, &[ids, table]))
    }));
    cases.extend([(7, Framing::Odd), (70_000, Framing::Aligned)].map(|(cols, framing)| {
        Case::new(format!("keep_rows of {cols} columns"), 4, Tolerance::EXACT, |a| {
            let inputs = [a.floats(a.tokens, cols, 1.0, framing), a.indices(a.tokens, &[1, 0, 7, 1])];
            a.g.apply(Op::KeepRows, &inputs).rows(a.indices(a.tokens, &[0, 2, 2, 3]))
        })
    }));
    cases
}

/// Every combination of three rows of marks, of which one misses, and three of the table, of which one has a token.
fn penalized(vocab: u32) -> Case {
    const ROWS: u32 = 36;
    Case::new(format!("sample from {vocab} penalized logits"), ROWS, Tolerance::EXACT, |a| {
        let (rng, recent, words) = (&mut a.rng.borrow_mut().fork(), vocab - 2, vocab.div_ceil(Mark::PER_WORD));
        let logit = |at: u32| match (at / vocab, at % vocab) {
            (_, token) if token == recent => 4.5,
            (_, 7) => f32::NEG_INFINITY,
            (0, 5) => f32::INFINITY,
            (1, 5) => f32::NAN,
            _ => bell(rng),
        };
        let logits = a.framed(a.tokens, vocab, &Vec::from_iter((0..ROWS * vocab).map(logit)), Framing::Odd);
        let draws = Vec::from_iter((0..ROWS).flat_map(|_| Draw { uniform: rng.f64(), ..PLAIN }.to_row()));
        // Powers of two divide exactly on every device.
        let penalty = |row: u32| {
            let (repetition, presence) = [(2.0, 0.0), (1.0, -1.5), (0.5, 0.75), (4.0, 2.0)][row as usize / 9];
            Penalty { repetition, presence, marks: row % 3, recent: row / 3 % 3 }.to_row()
        };
        let mut marks = Vec::from_iter((0..2 * words).map(|_| rng.u32(..) & rng.u32(..)));
        marks[(recent / Mark::PER_WORD) as usize] = 0;
        let inputs = [
            logits,
            a.framed(a.tokens, Draw::COLS as u32, &draws, Framing::Whole),
            a.input(a.tokens, Value::from_indices(Penalty::COLS, &Vec::from_iter((0..ROWS).flat_map(penalty)))),
            a.input(2, Value::from_indices(words as usize, &marks)),
            a.framed(2, 1, &[NO_TOKEN, recent as f32], Framing::Odd),
        ];
        a.g.apply(Op::Sample, &inputs)
    })
}
