//! Passes over all the logits, for draws that no `top_k` narrows down.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use fastrand::Rng;
use raddle_ir::Draw;

use super::Candidate;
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
    pub(super) fn total(&self) -> f64 {
        self.weight_ahead(Candidate { logit: f32::NEG_INFINITY, token: 0 }, 1.0)
    }

    /// Draws as if there were no top-p, and then sees whether top-p keeps the token. If not, it keeps none behind it
    /// either, so the next try is among those ahead. That halves the weight on average, and needs no ranking.
    pub(super) fn draw(&self, &Draw { top_p, min_p, temperature, mut uniform, .. }: &Draw) -> u32 {
        let mut bar = Candidate { logit: self.peak + min_p.ln().min(0.0), token: u32::MAX };
        let allowance = (top_p < 1.0).then(|| f64::from(top_p) * self.total());
        let mut rng = Rng::with_seed(uniform.to_bits());
        loop {
            bar = self.draw_ahead(bar, temperature, uniform);
            let is_within = |allowance: f64| self.weight_ahead(bar, 1.0) < allowance.max(f64::MIN_POSITIVE);
            if allowance.is_none_or(is_within) {
                return bar.token;
            }
            uniform = rng.f64();
        }
    }

    /// Of the tokens that rank ahead of `bar`, the one at which the running sum of the weights, in the order of the
    /// ids, passes this share of their total.
    fn draw_ahead(&self, bar: Candidate, temperature: f32, uniform: f64) -> Candidate {
        let mut rest = uniform * self.weight_ahead(bar, temperature);
        let mut is_drawn = |tokens: &Range<usize>| {
            let weight = self.weigh(tokens.clone(), bar, temperature);
            let is_drawn = rest < weight;
            rest -= if is_drawn { 0.0 } else { weight };
            is_drawn
        };
        let drawn = self.runs().find(&mut is_drawn).and_then(|mut run| run.find(|&at| is_drawn(&(at..at + 1))));
        // Rounding can leave a trace of the sum over.
        let token = drawn.or_else(|| self.logits.iter().position(|&logit| logit == self.peak)).unwrap_or(0);
        Candidate { logit: self.logits[token], token: token as u32 }
    }

    fn weight_ahead(&self, bar: Candidate, temperature: f32) -> f64 {
        self.runs().map(|run| self.weigh(run, bar, temperature)).sum()
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.logits.len()).step_by(RUN).map(|first| first..self.logits.len().min(first + RUN))
    }

    /// The weight of those of some tokens that rank ahead of `bar`.
    fn weigh(&self, tokens: Range<usize>, bar: Candidate, temperature: f32) -> f64 {
        let slope = LOG2_E / temperature.max(f32::MIN_POSITIVE);
        let (lower, higher) =
            self.logits[tokens.clone()].split_at((bar.token as usize).clamp(tokens.start, tokens.end) - tokens.start);
        let sum = |logits: &[f32], least: f32| match logits {
            [] => 0.0,
            _ => with_simd!(self.simd, simd => vectorized!(simd, sum_powers(simd, logits, least, self.peak, slope))),
        };
        (sum(lower, bar.logit) + sum(higher, bar.logit.next_up())).into()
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

/// The sum of `2^((logit - peak) * slope)` over those of up to a run of `logits` that reach `least`.
#[inline(always)]
fn sum_powers<S: Simd>(simd: S, logits: &[f32], least: f32, peak: f32, slope: f32) -> f32 {
    let (mut exponents, mut sums) = ([f32::NEG_INFINITY; RUN], simd.splat(0.0));
    for (exponent, &logit) in exponents.iter_mut().zip(logits) {
        *exponent = if logit >= least { (logit - peak) * slope } else { f32::NEG_INFINITY };
    }
    for vector in exponents[..logits.len().next_multiple_of(S::LANES)].chunks_exact(S::LANES) {
        sums = simd.add(sums, exp2(simd, simd.load(vector)));
    }
    simd.sum_lanes(sums)
}
