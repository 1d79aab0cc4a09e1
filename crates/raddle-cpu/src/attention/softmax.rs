//! Attention over part of the keys, and how two such parts combine.

use std::f32::consts::LN_2;

use raddle_ir::NO_KEYS;

use crate::memory::LINE;

/// One query's attention over some keys, with scores as powers of 2. It lies in a row of [`Partial::pitch`] floats.
pub(super) struct Partial<'a> {
    /// The sum of each value times `2^(score - reference)`.
    pub(super) values: &'a mut [f32],
    /// A score that is the highest, or near enough that no power overflows.
    pub(super) reference: &'a mut f32,
    /// The sum of `2^(score - reference)`.
    pub(super) weight: &'a mut f32,
}

impl<'a> Partial<'a> {
    /// The length of a row for heads of `dim`: whole cache lines.
    pub(super) fn pitch(dim: usize) -> usize {
        (dim + 2).next_multiple_of(LINE / size_of::<f32>())
    }

    #[inline(always)]
    pub(super) fn of(row: &'a mut [f32], dim: usize) -> Self {
        let (values, [reference, weight, ..]) = row.split_at_mut(dim) else { unreachable!("a row has its pitch") };
        Self { values, reference, weight }
    }

    /// Makes each of `rows` the attention over no keys.
    pub(super) fn clear(rows: &mut [f32], dim: usize) {
        rows.fill(0.0);
        rows.chunks_exact_mut(Self::pitch(dim)).for_each(|row| *Partial::of(row, dim).reference = f32::MIN);
    }

    /// Takes in the keys of `other`. If that has none, no value changes.
    #[inline(always)]
    pub(super) fn absorb(&mut self, other: &Partial<'_>) {
        let reference = self.reference.max(*other.reference);
        let (own, theirs) = ((*self.reference - reference).exp2(), (*other.reference - reference).exp2());
        self.values.iter_mut().zip(&*other.values).for_each(|(value, other)| *value = *value * own + other * theirs);
        (*self.reference, *self.weight) = (reference, *self.weight * own + *other.weight * theirs);
    }

    /// Writes the head.
    #[inline(always)]
    pub(super) fn finish(&self, head: &mut [f32]) {
        let factor = if *self.weight == 0.0 { 0.0 } else { self.weight.recip() };
        // The sign of a zero can depend on masked terms, and so on the batch. Adding zero makes it positive.
        head.iter_mut().zip(&*self.values).for_each(|(out, value)| *out = value * factor + 0.0);
    }

    /// The natural log of the sum of `exp(score)`.
    pub(super) fn log_sum(&self) -> f32 {
        if *self.weight == 0.0 { NO_KEYS } else { *self.reference * LN_2 + self.weight.ln() }
    }
}

/// One row of an [`Op::AttentionMerge`](raddle_ir::Op::AttentionMerge).
pub(crate) fn merge_results(dim: usize, a: &[f32], b: &[f32], out: &mut [f32]) {
    let width = out.len() / (dim + 1) * dim;
    let (heads, log_sums) = out.split_at_mut(width);
    for (index, (head, log_sum)) in heads.chunks_exact_mut(dim).zip(log_sums).enumerate() {
        let (log_a, log_b) = (a[width + index], b[width + index]);
        let peak = log_a.max(log_b);
        let (weight_a, weight_b) = ((log_a - peak).exp(), (log_b - peak).exp());
        let sum = weight_a + weight_b;
        for ((out, a), b) in head.iter_mut().zip(&a[index * dim..]).zip(&b[index * dim..]) {
            *out = (a * weight_a + b * weight_b) / sum;
        }
        *log_sum = peak + sum.ln();
    }
}
