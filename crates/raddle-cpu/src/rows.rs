//! The ops that do little with each row, and so are bound by memory.

use std::ops::Range;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{BinaryOp, DType, Draw, Extents, Mark, NO_TOKEN, Op, Penalty, RECALLED, Rows};

use crate::attention::merge_results;
use crate::math::{activate, layer_norm, rms_norm, rotate};
use crate::matmul;
use crate::pool::Pool;
use crate::sample::Shortlist;
use crate::simd::{Simd, vectorized};

/// How many rows of `cols` are worth handing to another thread: a few microseconds of work.
pub(crate) fn grain(cols: usize) -> usize {
    (16_384 / cols.max(1)).max(1)
}

/// Runs any op that has no kernel of its own.
///
/// # Safety
/// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
pub(crate) unsafe fn run<S: Simd>(
    simd: S,
    pool: &mut Pool,
    dispatch: &HostDispatch,
    live: &Extents,
) -> Result<(), Fault> {
    let (inputs, result) = dispatch.operands.split_at(dispatch.kernel.inputs);
    match (&dispatch.kernel.op, result) {
        // One thread, because an index may repeat.
        // SAFETY: the caller's promise.
        (Op::SetRows, _) => pool.run(1, 1, |_, _| unsafe { set_rows(inputs, live) }),
        (op, result) => pool.run(result[0].rows(live), grain(result[0].layout.ty.cols as usize), |_, rows| {
            // SAFETY: the caller's promise, and no other task has these rows.
            vectorized!(simd, unsafe { compute(simd, op, inputs, &result[0], rows, live) });
        }),
    }
}

/// # Safety
/// As for [`run`].
unsafe fn set_rows(inputs: &[HostOperand], live: &Extents) {
    let (state, values, indices) = (&inputs[0], &inputs[1], &inputs[2]);
    for row in 0..values.rows(live) {
        // SAFETY: the state is this op's to write, and is none of its other inputs.
        unsafe {
            let index = indices.row::<u32>(row)[0] as usize;
            if index < state.rows(live) {
                state.row_mut::<f32>(index).copy_from_slice(values.row(row));
            }
        }
    }
}

#[inline(always)]
fn binary(op: BinaryOp, a: f32, b: f32) -> f32 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Mul => a * b,
    }
}

/// # Safety
/// As for [`run`], and no other thread touches these rows of the result.
#[inline(always)]
unsafe fn compute<S: Simd>(
    simd: S,
    op: &Op,
    inputs: &[HostOperand],
    result: &HostOperand,
    rows: Range<usize>,
    live: &Extents,
) {
    for row in rows {
        // SAFETY: the row is this task's.
        let out = unsafe { result.row_mut::<f32>(row) };
        let input = |position: usize| {
            let operand = &inputs[position];
            // SAFETY: nothing writes an input. One of a single row applies to all.
            unsafe { operand.row::<f32>(if operand.layout.ty.rows == Rows::Fixed(1) { 0 } else { row }) }
        };
        let index = |position: usize| input(position)[0].to_bits();
        match *op {
            Op::GetRows { first } => {
                match index(1).checked_sub(first).filter(|&wanted| (wanted as usize) < inputs[0].rows(live)) {
                    Some(wanted) if inputs[0].layout.ty.dtype == DType::U32 => {
                        // SAFETY: nothing writes an input.
                        out.copy_from_slice(unsafe { inputs[0].row(wanted as usize) });
                    }
                    // SAFETY: nothing writes an input.
                    Some(wanted) => unsafe { matmul::decode_row(simd, &inputs[0], wanted as usize, out) },
                    None => out.fill(0.0),
                }
            }
            Op::GetColumns => {
                let x = input(0);
                for (out, col) in out.iter_mut().zip(input(1)) {
                    *out = x.get(col.to_bits() as usize).copied().unwrap_or(0.0);
                }
            }
            Op::Concat => {
                let mut first = 0;
                for part in (0..inputs.len()).map(input) {
                    out[first..][..part.len()].copy_from_slice(part);
                    first += part.len();
                }
            }
            Op::Unary(_) | Op::Activate(_) => {
                out.copy_from_slice(input(0));
                activate(simd, op.activation().expect("both ops have one"), out);
            }
            Op::Route { .. } => route(input(0), bytemuck::cast_slice_mut(out)),
            Op::Binary(op) => {
                for ((out, &a), &b) in out.iter_mut().zip(input(0)).zip(input(1)) {
                    *out = binary(op, a, b);
                }
            }
            Op::ScaleRows => {
                let factor = input(1)[0];
                out.iter_mut().zip(input(0)).for_each(|(out, x)| *out = x * factor);
            }
            Op::LayerNorm { eps } => layer_norm(simd, input(0), [input(1), input(2)], eps, out),
            Op::RmsNorm { eps } | Op::FusedNorm { eps, .. } => {
                let weight = input(1);
                for (out, x) in out.chunks_exact_mut(weight.len()).zip(input(0).chunks_exact(weight.len())) {
                    rms_norm(simd, x, weight, eps, out);
                }
                if let Op::FusedNorm { then, .. } = op {
                    for (position, &function) in (2..).zip(then) {
                        out.iter_mut().zip(input(position)).for_each(|(out, &b)| *out = binary(function, *out, b));
                    }
                }
            }
            Op::RopeTable => {
                let (cosines, sines) = out.split_at_mut(out.len() / 2);
                for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(input(1)) {
                    (*sin, *cos) = (index(0) as f32 * frequency).sin_cos();
                }
            }
            Op::Rope { pairing, head_dim } => {
                out.copy_from_slice(input(0));
                for head in out.chunks_exact_mut(head_dim as usize) {
                    rotate(pairing, input(1), head);
                }
            }
            Op::AttentionMerge { head_dim } => merge_results(head_dim as usize, input(0), input(1), out),
            Op::Sample => {
                // SAFETY: nothing writes an input.
                let penalized = unsafe { penalize(input(0), &inputs[2..], row, live) };
                let token =
                    Shortlist::default().draw(&Draw::from_row(input(1)), penalized.as_deref().unwrap_or(input(0)));
                out[0] = token.map_or(NO_TOKEN, |token| token as f32);
            }
            Op::Recall => {
                // SAFETY: nothing writes an input.
                let recall = |row| unsafe { recall(&inputs[1], row, live) }.unwrap_or(u32::MAX);
                out[0] = f32::from_bits(index(0).checked_sub(RECALLED).map_or(index(0), recall));
            }
            Op::KeepRows if index(1) == 0 => {}
            Op::KeepRows => out.copy_from_slice(input(0)),
            Op::SetRows
            | Op::KvWrite(_)
            | Op::MatMul
            | Op::FusedMatMul(_)
            | Op::Experts(_)
            | Op::Attention { .. }
            | Op::FusedAttention(_)
            | Op::CausalConv { .. }
            | Op::DeltaRule(_) => {
                unreachable!("{} has a kernel of its own", op.name())
            }
        }
    }
}

/// The token in a row of `table`, if any.
///
/// # Safety
/// As for [`run`].
unsafe fn recall(table: &HostOperand, row: u32, live: &Extents) -> Option<u32> {
    // SAFETY: nothing writes an input, and the row is live.
    let token = ((row as usize) < table.rows(live)).then(|| unsafe { table.row::<f32>(row as usize)[0] });
    token.filter(|&token| token >= 0.0).map(|token| token as u32)
}

/// A row of logits after its penalty, if `operands` give it one.
///
/// # Safety
/// As for [`run`], and the row is live.
unsafe fn penalize(logits: &[f32], operands: &[HostOperand], row: usize, live: &Extents) -> Option<Vec<f32>> {
    let [penalties, marks, table] = operands else { return None };
    // SAFETY: nothing writes an input, and each row is live.
    let (penalty, marks, recent) = unsafe {
        let penalty = Penalty::from_row(penalties.row(row));
        let marks = ((penalty.marks as usize) < marks.rows(live)).then(|| marks.row(penalty.marks as usize))?;
        (penalty, marks, recall(table, penalty.recent, live))
    };
    let mark = |token| if Some(token) == recent { Mark::Reply } else { Mark::of(token, marks) };
    Some((0..).zip(logits).map(|(token, &logit)| penalty.apply(logit, mark(token))).collect())
}

/// Fills `choices` with the columns of the largest `logits`, by insertion: few get as far as the list.
#[inline(always)]
fn route(logits: &[f32], choices: &mut [u32]) {
    let beats = |logit: f32, rival: f32| logit > rival || (rival.is_nan() && !logit.is_nan());
    for (expert, &logit) in logits.iter().enumerate() {
        let chosen = &choices[..expert.min(choices.len())];
        let place = chosen.iter().rposition(|&rival| !beats(logit, logits[rival as usize])).map_or(0, |at| at + 1);
        if place < choices.len() {
            choices.copy_within(place..choices.len() - 1, place + 1);
            choices[place] = expert as u32;
        }
    }
}
