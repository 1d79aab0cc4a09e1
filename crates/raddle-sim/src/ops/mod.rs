//! Every op, written as plainly as possible. Sums are `f64`, and each node's result is rounded to `f32`.

mod paged;
mod recurrent;
mod sample;

use std::f64::consts::{FRAC_2_PI, PI};

use raddle_ir::{Activation, BinaryOp, DType, Mixture, MixtureInputs, Op, Pairing, Projection, Weighting};

use self::paged::merge;
use self::recurrent::{convolve, delta_rule, recur};
use crate::value::Value;

/// What an expert's down matrix is multiplied by.
#[derive(Clone, Copy)]
pub(crate) enum Gates {
    /// The products of gate and up.
    Exact,
    /// Those, rounded as coarsely as a backend may: to 8 bits, with one step for each of the matrix's blocks.
    Rounded,
}

/// Gives the op's result, or updates its state among the `inputs`.
pub(crate) fn apply(op: &Op, inputs: &mut [Value], gates: Gates) -> Option<Value> {
    Some(match (op, inputs) {
        (Op::GetRows { first }, [table, indices]) => {
            let rows = indices.indices().into_iter().map(|index| locate(index, *first, table));
            if table.dtype == DType::U32 {
                let (all, zeros) = (table.indices(), vec![0; table.cols]);
                let row = |row: Option<usize>| row.map_or(&zeros[..], |row| &all[row * table.cols..][..table.cols]);
                return Some(Value::from_indices(table.cols, &Vec::from_iter(rows.flat_map(row).copied())));
            }
            from_rows(rows.map(|row| row.map_or_else(|| vec![0.0; table.cols], |row| table.row(row))))
        }
        (Op::SetRows, [state, values, indices]) => {
            for (index, new) in indices.indices().into_iter().zip(values.bytes.chunks(values.row_bytes())) {
                if let Some(row) = locate(index, 0, state) {
                    state.bytes[row * new.len()..][..new.len()].copy_from_slice(new);
                }
            }
            return None;
        }
        (Op::GetColumns, [x, columns]) => from_rows(x.floats().chunks(x.cols).map(|row| {
            columns.indices().into_iter().map(|col| row.get(col as usize).copied().unwrap_or(0.0)).collect()
        })),
        (Op::Concat, parts) => concat(parts),
        (Op::Unary(function), [x]) => unary((*function).into(), x),
        (Op::Activate(function), [x]) => unary(*function, x),
        (Op::Binary(function), [a, b]) => binary(*function, a, b),
        (Op::ScaleRows, [x, factors]) => {
            from_rows((0..x.rows()).map(|row| x.row(row).into_iter().map(|x| x * factors.row(row)[0]).collect()))
        }
        (Op::LayerNorm { eps }, [x, weight, bias]) => binary(BinaryOp::Add, &rms_norm(&centre(x), weight, *eps), bias),
        (Op::RmsNorm { eps }, [x, weight]) => rms_norm(x, weight, *eps),
        (Op::FusedNorm { eps, then }, [x, weight, others @ ..]) => {
            then.iter().zip(others).fold(rms_norm(x, weight, *eps), |x, (function, other)| binary(*function, &x, other))
        }
        (Op::MatMul | Op::FusedMatMul(_), inputs) => project(&op.projection(&*inputs)?),
        (Op::Route { count }, [logits]) => route(logits, *count as usize),
        (Op::Experts(mixture), inputs) => mix(mixture, &mixture.roles(&*inputs)?, gates),
        (Op::Sample, [logits, draws]) => sample::sample(logits, draws),
        (Op::Sample, [logits, draws, penalties, marks, table]) => {
            sample::sample(&sample::penalize(logits, penalties, marks, table), draws)
        }
        (Op::Recall, [ids, table]) => sample::recall(ids, table),
        (Op::KeepRows, [x, wanted]) => sample::keep_rows(x, wanted),
        (Op::RopeTable, [positions, frequencies]) => from_rows(positions.indices().into_iter().map(|position| {
            let angles: Vec<f64> = frequencies.row(0).iter().map(|f| f64::from(position as f32 * f)).collect();
            angles.iter().map(|angle| angle.cos()).chain(angles.iter().map(|angle| angle.sin())).map(round).collect()
        })),
        (Op::Rope { pairing, head_dim }, [x, table]) => rope(*pairing, *head_dim, x, table),
        (Op::KvWrite(_) | Op::Attention { .. } | Op::FusedAttention(_), inputs) => {
            return paged::apply(&op.paged()?, inputs);
        }
        (Op::CausalConv { activation }, [state, x, taps, slots, positions]) => {
            let sums = recur(state, x.cols, slots, positions, |state, token| convolve(state, &x.row(token), taps));
            activation.map(|function| unary(function, &sums)).unwrap_or(sums)
        }
        (Op::DeltaRule(rule), [state, qkv, a, b, rates, slots, positions]) => {
            recur(state, rule.value_cols() as usize, slots, positions, |state, token| {
                delta_rule(rule, state, [&qkv.row(token), &a.row(token), &b.row(token)], rates)
            })
        }
        (Op::AttentionMerge { head_dim }, [a, b]) => {
            from_rows((0..a.rows()).map(|row| merge(*head_dim as usize, &a.row(row), &b.row(row))))
        }
        (op, inputs) => panic!("{op} cannot take {} inputs", inputs.len()),
    })
}

fn round(x: f64) -> f32 {
    x as f32
}

fn from_rows(rows: impl Iterator<Item = Vec<f32>>) -> Value {
    let rows: Vec<Vec<f32>> = rows.collect();
    Value::from_floats(rows[0].len(), &rows.concat())
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The row of `table` that `index` names, if its rows are numbered from `first`.
fn locate(index: u32, first: u32, table: &Value) -> Option<usize> {
    index.checked_sub(first).map(|row| row as usize).filter(|&row| row < table.rows())
}

fn concat(parts: &[Value]) -> Value {
    from_rows((0..parts[0].rows()).map(|row| parts.iter().flat_map(|part| part.row(row)).collect()))
}

fn unary(function: Activation, x: &Value) -> Value {
    let each = |x: f64| match function {
        Activation::Silu => x * sigmoid(x),
        Activation::Relu => x.max(0.0),
        Activation::Gelu => x * normal_below(x),
        Activation::GeluTanh => x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        Activation::Sigmoid => sigmoid(x),
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
    };
    Value::from_floats(x.cols, &x.floats().into_iter().map(|x| round(each(x.into()))).collect::<Vec<_>>())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The chance that a standard normal number is below `x`, as its density times `x + x³/3 + x⁵/(3·5) + ...`.
fn normal_below(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (1..150).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

fn binary(function: BinaryOp, a: &Value, b: &Value) -> Value {
    let each = |(a, b): (f32, f32)| match function {
        BinaryOp::Add => a + b,
        BinaryOp::Mul => a * b,
    };
    Value::from_floats(
        a.cols,
        &a.floats().into_iter().zip(b.floats().into_iter().cycle()).map(each).collect::<Vec<_>>(),
    )
}

fn rms_norm(x: &Value, weight: &Value, eps: f32) -> Value {
    let weight = weight.row(0);
    let normalise = |group: &[f32]| -> Vec<f32> {
        let rms = (dot(group, group) / group.len() as f64 + f64::from(eps)).sqrt();
        group.iter().zip(&weight).map(|(&x, &w)| round(f64::from(x) / rms * f64::from(w))).collect()
    };
    Value::from_floats(x.cols, &x.floats().chunks(weight.len()).flat_map(normalise).collect::<Vec<_>>())
}

fn centre(x: &Value) -> Value {
    from_rows(x.floats().chunks(x.cols).map(|row| {
        let mean = row.iter().copied().map(f64::from).sum::<f64>() / row.len() as f64;
        row.iter().map(|&x| round(f64::from(x) - mean)).collect()
    }))
}

fn matmul(x: &Value, matrix: &Value) -> Value {
    let (x, matrix, width) = (x.floats(), matrix.floats(), x.cols);
    from_rows(x.chunks(width).map(|x| matrix.chunks(width).map(|w| round(dot(x, w))).collect()))
}

fn project(roles: &Projection<&Value>) -> Value {
    let x = roles.norm.map_or_else(|| roles.x.clone(), |(weight, eps)| rms_norm(roles.x, weight, eps));
    let add = |sum: Value, term: Option<&Value>| term.map(|term| binary(BinaryOp::Add, &sum, term)).unwrap_or(sum);
    let parts: Vec<Value> =
        roles.segments.iter().map(|segment| add(matmul(&x, segment.matrix), segment.bias)).collect();
    match (roles.epilogue.activation(), roles.factor.or(parts.get(1))) {
        (Some(activation), Some(factor)) => binary(BinaryOp::Mul, &unary(activation, &parts[0]), factor),
        (Some(activation), None) => unary(activation, &parts[0]),
        (None, _) => add(concat(&parts), roles.residual),
    }
}

fn route(logits: &Value, count: usize) -> Value {
    let choose = |row: Vec<f32>| {
        let rank = |&expert: &u32| Some(row[expert as usize]).filter(|logit| !logit.is_nan());
        let mut experts = Vec::from_iter(0..row.len() as u32);
        experts.sort_by(|a, b| rank(b).partial_cmp(&rank(a)).expect("no NaN is left"));
        experts.into_iter().take(count)
    };
    Value::from_indices(count, &Vec::from_iter((0..logits.rows()).map(|row| logits.row(row)).flat_map(choose)))
}

fn mix(mixture: &Mixture, roles: &MixtureInputs<&Value>, gates: Gates) -> Value {
    let x = roles.norm.map_or_else(|| roles.x.clone(), |(weight, eps)| rms_norm(roles.x, weight, eps));
    let feed_forward = |x: &Value, expert: usize| {
        let [gate, up, down] = [roles.gate, roles.up, roles.down].map(|stack| {
            let bytes = stack.bytes.len() / mixture.held as usize;
            Value { bytes: stack.bytes[expert * bytes..][..bytes].to_vec(), ..*stack }
        });
        let hidden = binary(BinaryOp::Mul, &unary(mixture.activation, &matmul(x, &gate)), &matmul(x, &up));
        match (gates, down.dtype.block_format()) {
            (Gates::Rounded, Some(format)) => matmul(&round_to_bytes(&hidden, format.len), &down).row(0),
            _ => matmul(&hidden, &down).row(0),
        }
    };
    let sums = from_rows(roles.choices.indices().chunks(roles.choices.cols).enumerate().map(|(token, choices)| {
        let logits = Vec::from_iter(roles.logits.row(token).into_iter().map(f64::from));
        let rivals = match mixture.weighting {
            Weighting::Chosen => choices.iter().filter_map(|&choice| logits.get(choice as usize).copied()).collect(),
            Weighting::All => logits.clone(),
        };
        let mut sum = vec![0.0; x.cols];
        for &choice in choices.iter().filter(|choice| (mixture.first..mixture.first + mixture.held).contains(choice)) {
            let scale = roles.scales.map_or(1.0, |scales| scales.row(0)[choice as usize]);
            let weight = (logits[choice as usize] - log_sum_exp(&rivals)).exp() * f64::from(scale);
            let terms = feed_forward(&Value::from_floats(x.cols, &x.row(token)), (choice - mixture.first) as usize);
            sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * f64::from(term));
        }
        sum.into_iter().map(round).collect()
    }));
    roles.residual.map(|residual| binary(BinaryOp::Add, &sums, residual)).unwrap_or(sums)
}

/// Rounds each `len` numbers to multiples of a 127th of their largest magnitude.
fn round_to_bytes(x: &Value, len: usize) -> Value {
    let round_group = |group: &[f32]| -> Vec<f32> {
        let step = (group.iter().map(|x| x.abs()).fold(0.0, f32::max) / 127.0).max(f32::MIN_POSITIVE);
        group.iter().map(|x| (x / step).round() * step).collect()
    };
    Value::from_floats(x.cols, &x.floats().chunks(len).flat_map(round_group).collect::<Vec<_>>())
}

fn log_sum_exp(scores: &[f64]) -> f64 {
    let max = scores.iter().copied().fold(f64::MIN, f64::max);
    max + scores.iter().map(|score| (score - max).exp()).sum::<f64>().ln()
}

fn rope(pairing: Pairing, head_dim: u32, x: &Value, table: &Value) -> Value {
    let half = table.cols / 2;
    from_rows((0..x.rows()).map(|row| {
        let (mut heads, table) = (x.row(row), table.row(row));
        for head in heads.chunks_mut(head_dim as usize) {
            for pair in 0..half {
                let (i, j) = match pairing {
                    Pairing::Neighbours => (2 * pair, 2 * pair + 1),
                    Pairing::Halves => (pair, pair + half),
                };
                let ([a, b], [cos, sin]) = ([head[i], head[j]], [table[pair], table[pair + half]]);
                (head[i], head[j]) = (round(dot(&[a, -b], &[cos, sin])), round(dot(&[b, a], &[cos, sin])));
            }
        }
        heads
    }))
}
