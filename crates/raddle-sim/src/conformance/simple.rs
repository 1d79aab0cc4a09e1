//! Cases for the ops that work row by row.

use raddle_ir::{Activation, BinaryOp, Blob, DType, Op, Pairing};

use super::case::{Case, Framing, Tolerance};
use crate::value::Value;

/// Tokens, columns and framing.
const SHAPES: [(u32, u32, Framing); 3] = [(1, 1, Framing::Whole), (7, 257, Framing::Odd), (70, 576, Framing::Aligned)];

pub(super) fn elementwise() -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, cols, framing) in SHAPES {
        let name = |op: &str| format!("{op} of {cols} columns, {framing:?}");
        // A scale of 60 takes `exp` past the range of `f32` on both sides.
        let wide = if cols > 300 { 60.0 } else { 3.0 };
        cases.extend([
            Case::new(name("silu"), tokens, Tolerance::SINGLE, |a| a.floats(a.tokens, cols, wide, framing).silu()),
            Case::new(name("relu"), tokens, Tolerance::EXACT, |a| a.floats(a.tokens, cols, 1.0, framing).relu()),
            Case::new(name("add"), tokens, Tolerance::EXACT, |a| {
                a.floats(a.tokens, cols, 1.0, framing) + a.floats(a.tokens, cols, 1.0, Framing::Whole)
            }),
            Case::new(name("mul by a row"), tokens, Tolerance::EXACT, |a| {
                a.floats(a.tokens, cols, 1.0, Framing::Whole) * a.floats(1, cols, 1.0, framing)
            }),
            Case::new(name("scale_rows"), tokens, Tolerance::EXACT, |a| {
                a.floats(a.tokens, cols, 1.0, framing).scale_rows(a.floats(a.tokens, 1, 1.0, framing))
            }),
            Case::new(name("layer_norm"), tokens, Tolerance { relative: 3e-5, scale: 1.0 }, |a| {
                // A mean this far from zero spoils a variance that is taken from the mean square.
                let x = Value::random(&mut a.rng.borrow_mut(), DType::F32, tokens as usize, cols as usize, 1.0);
                let x = a.framed(a.tokens, cols, &Vec::from_iter(x.floats().into_iter().map(|x| x + 20.0)), framing);
                x.layer_norm(a.weight(DType::F32, 1, cols, 1.0), a.weight(DType::F32, 1, cols, 1.0), 1e-5)
            }),
            Case::new(name("get_columns"), tokens, Tolerance::EXACT, |a| {
                let mut columns = Vec::from_iter((0..cols + 2).chain([0, u32::MAX]));
                a.rng.borrow_mut().shuffle(&mut columns);
                a.floats(a.tokens, cols, 1.0, framing)
                    .get_columns(a.input(1, Value::from_indices(columns.len(), &columns)))
            }),
            Case::new(name("concat"), tokens, Tolerance::EXACT, |a| {
                let parts = [(cols, framing), (5, Framing::Whole), (cols + 1, framing)];
                a.g.apply(Op::Concat, &parts.map(|(cols, framing)| a.floats(a.tokens, cols, 1.0, framing)))
            }),
        ]);
        let functions = [Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid, Activation::SoftCap(7.5)];
        cases.extend(functions.map(|function| {
            Case::new(name(Op::Activate(function).name()), tokens, Tolerance::SINGLE, |a| {
                a.floats(a.tokens, cols, wide, framing).activate(function)
            })
        }));
    }
    cases.push(Case::new("add of fixed rows".to_owned(), 4, Tolerance::EXACT, |a| {
        let x = a.floats(9, 40, 1.0, Framing::Whole);
        x.columns(0, 20) + x.columns(17, 20)
    }));
    let norms = [
        (1, 4096, 4096, 1.0, Framing::Whole),
        (2, 9000, 9000, 1.0, Framing::Aligned),
        (7, 257, 257, 1e-3, Framing::Odd),
        (33, 384, 128, 3e3, Framing::Aligned),
        (3, 30, 6, 1.0, Framing::Odd),
    ];
    cases.extend(norms.map(|(tokens, cols, group, scale, framing)| {
        Case::new(format!("rms_norm of {cols} columns by {group}, {framing:?}"), tokens, Tolerance::SINGLE, |a| {
            a.floats(a.tokens, cols, scale, framing).rms_norm(a.weight(DType::F32, 1, group, 1.0), 1e-6)
        })
    }));
    let endings: [&[BinaryOp]; 3] = [&[BinaryOp::Add], &[BinaryOp::Add, BinaryOp::Mul], &[BinaryOp::Mul]];
    cases.extend(norms.into_iter().zip(endings.into_iter().cycle()).map(
        |((tokens, cols, group, scale, framing), then)| {
            Case::new(
                format!("fused_norm of {cols} columns by {group}, then {then:?}"),
                tokens,
                Tolerance::SINGLE,
                |a| {
                    let own = [a.floats(a.tokens, cols, scale, framing), a.weight(DType::F32, 1, group, 1.0)];
                    let others = [a.floats(a.tokens, cols, 1.0, framing), a.weight(DType::F32, 1, cols, 1.0)];
                    a.g.apply(Op::FusedNorm { eps: 1e-6, then: then.to_vec() }, &[&own, &others[..then.len()]].concat())
                },
            )
        },
    ));
    cases
}

pub(super) fn rows() -> Vec<Case> {
    // Decoding may fuse a multiplication with the subtraction of a minimum.
    let decoded = Tolerance { relative: 1e-6, scale: 1.0 };
    let tables = DType::WEIGHTS.map(|dtype| {
        let cols = if dtype.block_len() == 1 { 77 } else { 3 * dtype.block_len() as u32 };
        Case::new(format!("get_rows of {dtype}"), 9, decoded, |a| {
            let indices = a.indices(a.tokens, &[10, 46, 47, 9, 27, 27, u32::MAX, 0, 26]);
            a.g.apply(Op::GetRows { first: 10 }, &[a.weight(dtype, 37, cols, 1.0), indices])
        })
    });
    let mut cases = Vec::from(tables);
    cases.push(Case::new("get_rows of indices".to_owned(), 5, Tolerance::EXACT, |a| {
        // Read as numbers, some of these are subnormal.
        let table = a.input(4, Value::from_indices(2, &[1, 2, 1 << 30, 3, 7, 1 << 22, 0, 9]));
        a.g.apply(Op::GetRows { first: 1 }, &[table, a.indices(a.tokens, &[2, 0, 4, 5, 1])])
    }));
    for (tokens, cols, framing) in SHAPES {
        cases.push(Case::new(format!("get_rows of {cols} activations, {framing:?}"), tokens, Tolerance::EXACT, |a| {
            // Some of these rows are dead in runs with fewer tokens.
            let indices = a.indices(a.extent("outputs", 4), &[tokens - 1, 0, tokens, tokens / 2]);
            a.floats(a.tokens, cols, 1.0, framing).rows(indices)
        }));
        cases.push(Case::new(format!("set_rows of {cols} columns, {framing:?}"), tokens, Tolerance::EXACT, |a| {
            let rows = tokens + 3;
            let mut targets: Vec<u32> = (0..rows + 2).collect();
            a.rng.borrow_mut().shuffle(&mut targets);
            let all = a.indices(rows, &(0..rows).collect::<Vec<_>>());
            let state = a.g.state("state", rows, cols).set_rows(a.floats(rows, cols, 1.0, Framing::Whole), all);
            let targets = a.indices(a.tokens, &targets[..tokens as usize]);
            state.set_rows(a.floats(a.tokens, cols, 1.0, framing), targets).value().rows(all)
        }));
    }
    cases
}

pub(super) fn rope() -> Vec<Case> {
    let mut cases = Vec::new();
    for (tokens, head_dim, heads, framing) in
        [(1, 128, 8, Framing::Whole), (9, 6, 5, Framing::Odd), (40, 64, 3, Framing::Aligned)]
    {
        // Vulkan allows `sin` and `cos` an absolute error of 2^-11.
        let table = Tolerance { relative: 5e-4, scale: 1.0 };
        cases.push(Case::new(format!("rope_table for heads of {head_dim}"), tokens, table, |a| {
            let pairs = head_dim / 2;
            let frequencies: Vec<f32> = (0..pairs).map(|pair| 5e5f32.powf(-(pair as f32) / pairs as f32)).collect();
            let positions: Vec<u32> = (0..tokens).map(|token| 131_071 / (1 + token * token)).collect();
            let frequencies = a.g.weight("frequencies", DType::F32, 1, pairs, Blob::new(frequencies));
            a.indices(a.tokens, &positions).rope_table(frequencies)
        }));
        cases.extend([Pairing::Neighbours, Pairing::Halves].map(|pairing| {
            Case::new(
                format!("rope of {head_dim} in {heads} wider heads, {pairing:?}"),
                tokens,
                Tolerance::SINGLE,
                |a| {
                    let table = a.floats(a.tokens, head_dim, 0.6, framing);
                    a.floats(a.tokens, heads * (head_dim + 11), 1.0, framing).partial_rope(
                        table,
                        pairing,
                        head_dim + 11,
                    )
                },
            )
        }));
        cases.extend([Pairing::Neighbours, Pairing::Halves].map(|pairing| {
            Case::new(format!("rope of {heads} heads of {head_dim}, {pairing:?}"), tokens, Tolerance::SINGLE, |a| {
                let table = a.floats(a.tokens, head_dim, 0.6, framing);
                a.floats(a.tokens, heads * head_dim, 1.0, framing).rope(table, pairing)
            })
        }));
    }
    cases
}
