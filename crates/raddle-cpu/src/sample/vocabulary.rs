//! Passes over all the logits, for draws that no `top_k` narrows down.

use std::f32::consts::LOG2_E;

use crate::isa::{Detected, Isa, with_simd};
use crate::math::exp2;
use crate::simd::{MAX_LANES, Simd, vectorized};

/// The logits whose weights are summed in `f32`, and among which a draw is looked for one by one.
const RUN: usize = 512;

/// A row of logits that are all numbers, and not all ruled out. A token's weight is 1 for the likeliest.
pub(super) struct Vocabulary<'a> {
    simd: Detected,
    logits: &'a [f32],
    /// The highest logit.
    pub(super) peak: f32,
}

impl<'a> Vocabulary<'a> {
    /// `None` if a logit is NaN or plus infinity, or all are minus infinity.
    pub(super) fn new(logits: &'a [f32]) -> Option<Self> {
        // AMX adds nothing here, and asking for it takes a system call.
        let simd = Isa::ALL.into_iter().filter(|&isa| isa != Isa::Amx).find_map(Isa::detect)?;
        let peak = with_simd!(simd, simd => vectorized!(simd, peak(logits)))?;
        peak.is_finite().then_some(Self { simd, logits, peak })
    }

    /// The sum of the weights.
    pub(super) fn total(&self, temperature: f32) -> f64 {
        self.logits.chunks(RUN).map(|run| self.weigh(run, temperature)).sum()
    }

    /// The token at which the running sum of the weights, in the order of the ids, passes this share of their total.
    pub(super) fn draw(&self, temperature: f32, uniform: f64) -> Option<u32> {
        let mut rest = uniform * self.total(temperature);
        let mut is_drawn = |logits: &[f32]| {
            let weight = self.weigh(logits, temperature);
            let is_drawn = rest < weight;
            rest -= if is_drawn { 0.0 } else { weight };
            is_drawn
        };
        let drawn = self
            .logits
            .chunks(RUN)
            .position(&mut is_drawn)
            .and_then(|run| Some(run * RUN + self.logits[run * RUN..].chunks(1).position(is_drawn)?));
        // Rounding can leave a trace of the sum over.
        drawn.or_else(|| self.logits.iter().position(|&logit| logit == self.peak)).map(|token| token as u32)
    }

    fn weigh(&self, logits: &[f32], temperature: f32) -> f64 {
        let slope = LOG2_E / temperature.max(f32::MIN_POSITIVE);
        with_simd!(self.simd, simd => vectorized!(simd, sum_powers(simd, logits, self.peak, slope))).into()
    }
}

/// The largest of `logits`, unless one is NaN.
#[inline(always)]
fn peak(logits: &[f32]) -> Option<f32> {
    const WIDTH: usize = 4 * MAX_LANES;
    let ((rows, rest), mut peaks, mut has_nan) = (logits.as_chunks::<WIDTH>(), [f32::NEG_INFINITY; WIDTH], false);
    for row in rows {
        for (peak, &logit) in peaks.iter_mut().zip(row) {
            *peak = if logit > *peak { logit } else { *peak };
            has_nan |= logit.is_nan();
        }
    }
    let peak = peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max);
    (!has_nan && !rest.iter().any(|logit| logit.is_nan())).then_some(peak)
}

/// The sum of `2^((logit - peak) * slope)`.
#[inline(always)]
fn sum_powers<S: Simd>(simd: S, logits: &[f32], peak: f32, slope: f32) -> f32 {
    let (vectors, mut sums) = (logits.chunks_exact(S::LANES), simd.splat(0.0));
    let rest: f32 = vectors.remainder().iter().map(|logit| ((logit - peak) * slope).exp2()).sum();
    for vector in vectors {
        let power = exp2(simd, simd.mul(simd.sub(simd.load(vector), simd.splat(peak)), simd.splat(slope)));
        sums = simd.add(sums, power);
    }
    simd.sum_lanes(sums) + rest
}
