//! The ops that draw tokens and carry them from run to run, written as plainly as possible.

use raddle_ir::{Draw, Mark, NO_TOKEN, Penalty, RECALLED};

use crate::value::Value;

pub(super) fn sample(logits: &Value, draws: &Value) -> Value {
    let token = |row| draw(&logits.row(row), Draw::from_row(&draws.row(row))).map_or(NO_TOKEN, |token| token as f32);
    Value::from_floats(1, &Vec::from_iter((0..logits.rows()).map(token)))
}

pub(super) fn penalize(logits: &Value, penalties: &Value, marks: &Value, table: &Value) -> Value {
    let (penalties, words, table) = (penalties.indices(), marks.indices(), table.floats());
    let row = |(row, penalty): (usize, Penalty)| {
        let Some(marks) = words.chunks(marks.cols).nth(penalty.marks as usize) else { return logits.row(row) };
        let recent = table.get(penalty.recent as usize).filter(|&&token| token >= 0.0).map(|&token| token as u32);
        let mark = |token| if Some(token) == recent { Mark::Reply } else { Mark::of(token, marks) };
        (0..).zip(logits.row(row)).map(|(token, logit)| penalty.apply(logit, mark(token))).collect()
    };
    let rows = penalties.chunks(Penalty::COLS).map(Penalty::from_row).enumerate();
    Value::from_floats(logits.cols, &Vec::from_iter(rows.flat_map(row)))
}

fn draw(logits: &[f32], draw: Draw) -> Option<usize> {
    if logits.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
        return None;
    }
    let mut ranking: Vec<usize> = (0..logits.len()).filter(|&token| logits[token].is_finite()).collect();
    ranking.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    ranking.truncate(draw.top_k);
    let best = f64::from(logits[*ranking.first()?]);
    let weight = |token: usize, temperature: f32| {
        ((f64::from(logits[token]) - best) / f64::from(temperature.max(f32::MIN_POSITIVE))).exp()
    };
    let sum = |tokens: &[usize], temperature: f32| tokens.iter().map(|&token| weight(token, temperature)).sum::<f64>();
    let is_kept = |&rank: &usize| {
        (draw.top_p >= 1.0 || sum(&ranking[..rank], 1.0) < f64::from(draw.top_p) * sum(&ranking, 1.0))
            && weight(ranking[rank], 1.0) >= f64::from(draw.min_p)
    };
    let kept = &ranking[..1 + (1..ranking.len()).take_while(is_kept).count()];
    let passes = |&rank: &usize| sum(&kept[..=rank], draw.temperature) > draw.uniform * sum(kept, draw.temperature);
    Some(kept[(0..kept.len()).find(passes).unwrap_or(0)])
}

pub(super) fn recall(ids: &Value, table: &Value) -> Value {
    let table = table.floats();
    let recall = |id: u32| match id.checked_sub(RECALLED).map(|row| table.get(row as usize)) {
        None => id,
        Some(Some(&token)) if token >= 0.0 => token as u32,
        Some(_) => u32::MAX,
    };
    Value::from_indices(1, &Vec::from_iter(ids.indices().into_iter().map(recall)))
}

/// The other rows are NaN, so that whatever relies on them shows.
pub(super) fn keep_rows(x: &Value, wanted: &Value) -> Value {
    let row = |(row, wanted): (usize, u32)| if wanted == 0 { vec![f32::NAN; x.cols] } else { x.row(row) };
    Value::from_floats(x.cols, &Vec::from_iter(wanted.indices().into_iter().enumerate().flat_map(row)))
}
