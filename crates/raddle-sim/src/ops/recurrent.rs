//! The recurrent ops.

use raddle_ir::DeltaRule;

use super::{dot, from_rows, locate, round, sigmoid};
use crate::value::Value;

/// Calls `step` with each token's row of the state, for `cols` of the result.
pub(super) fn recur(
    state: &mut Value,
    cols: usize,
    slots: &Value,
    positions: &Value,
    step: impl Fn(&mut [f32], usize) -> Vec<f32>,
) -> Value {
    from_rows(slots.indices().into_iter().zip(positions.indices()).enumerate().map(|(token, (slot, position))| {
        let Some(slot) = locate(slot, 0, state) else { return vec![0.0; cols] };
        let mut row = if position == 0 { vec![0.0; state.cols] } else { state.row(slot) };
        let result = step(&mut row, token);
        let bytes: &[u8] = bytemuck::cast_slice(&row);
        state.bytes[slot * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        result
    }))
}

pub(super) fn convolve(state: &mut [f32], x: &[f32], taps: &Value) -> Vec<f32> {
    let (recent, taps) = ([state, x].concat(), taps.floats());
    state.copy_from_slice(&recent[x.len()..]);
    let column = |rows: &[f32], col: usize| Vec::from_iter(rows[col..].iter().copied().step_by(x.len()));
    (0..x.len()).map(|col| round(dot(&column(&recent, col), &column(&taps, col)))).collect()
}

/// The state holds each head's matrix column by column.
pub(super) fn delta_rule(rule: &DeltaRule, state: &mut [f32], [qkv, a, b]: [&[f32]; 3], rates: &Value) -> Vec<f32> {
    let (key_dim, key_cols, [speeds, biases]) =
        (rule.key_dim as usize, rule.key_cols() as usize, [0, 1].map(|row| rates.row(row)));
    let unit = |x: &[f32]| {
        let length = (dot(x, x) + f64::from(DeltaRule::EPS)).sqrt();
        Vec::from_iter(x.iter().map(|&x| round(f64::from(x) / length)))
    };
    let step = |(col, column): (usize, &mut [f32])| {
        let head = col / rule.value_dim as usize;
        let [q, k] =
            [0, key_cols].map(|start| unit(&qkv[start + rule.key_head(head as u32) as usize * key_dim..][..key_dim]));
        let decay = (f64::from(speeds[head]) * f64::from(a[head] + biases[head]).exp().ln_1p()).exp();
        let change = (f64::from(qkv[2 * key_cols + col]) - decay * dot(&k, column)) * sigmoid(b[head].into());
        column.iter_mut().zip(k).for_each(|(s, k)| *s = round(decay * f64::from(*s) + f64::from(k) * change));
        round(dot(&q, column) / (key_dim as f64).sqrt())
    };
    state.chunks_mut(key_dim).enumerate().map(step).collect()
}
