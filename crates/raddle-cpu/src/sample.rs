//! Drawing a token from logits.

use std::cmp::Ordering;

use raddle_ir::Draw;
use smallvec::SmallVec;

/// Logits that are tested together.
const LANES: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Candidate {
    logit: f32,
    token: u32,
}

/// The likelier first, and of two equals the lower id.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Room for the likeliest tokens of a row of logits. It allocates only to grow past [`Draw::MAX_TOP_K`].
#[derive(Clone, Debug, Default)]
pub struct Shortlist(SmallVec<[Candidate; 4 * Draw::MAX_TOP_K]>);

impl Shortlist {
    /// The token that `draw` picks, if any.
    ///
    /// Past [`Draw::MAX_TOP_K`] tokens and without a `top_p`, the running sum does not follow the ranking: the
    /// distribution is the same, and a vocabulary need not be sorted.
    pub fn draw(&mut self, draw: &Draw, logits: &[f32]) -> Option<u32> {
        let &Draw { top_k, top_p, min_p, temperature, uniform } = draw;
        self.gather(logits, top_k.min(logits.len()))?;
        let candidates = &mut self.0;
        let best = candidates.iter().copied().min_by(by_rank)?;
        let weight = |candidate: &Candidate, temperature: f32| {
            f64::from(((candidate.logit - best.logit) / temperature.max(f32::MIN_POSITIVE)).exp())
        };
        let total = |candidates: &[Candidate], temperature: f32| -> f64 {
            candidates.iter().map(|candidate| weight(candidate, temperature)).sum()
        };

        // Both filters keep a prefix by rank, so min-p can go first and spare most of the sorting.
        let mut allowance = if top_p < 1.0 { f64::from(top_p) * total(candidates, 1.0) } else { f64::INFINITY };
        let floor = min_p.ln();
        candidates.retain(|candidate| candidate.logit - best.logit >= floor);
        if top_p < 1.0 || top_k <= Draw::MAX_TOP_K {
            candidates.sort_unstable_by(by_rank);
            let is_last = |candidate: &Candidate| {
                allowance -= weight(candidate, 1.0);
                allowance <= 0.0
            };
            let kept = candidates.iter().position(is_last).map_or(candidates.len(), |last| last + 1);
            candidates.truncate(kept);
        }

        let mut rest = uniform * total(candidates, temperature);
        let is_drawn = |candidate: &&Candidate| {
            rest -= weight(candidate, temperature);
            rest < 0.0
        };
        Some(candidates.iter().find(is_drawn).unwrap_or(&best).token)
    }

    /// Keeps the `count` likeliest tokens. `None` if that is 0, or a logit is NaN or plus infinity.
    fn gather(&mut self, logits: &[f32], count: usize) -> Option<()> {
        let (candidates, last) = (&mut self.0, count.checked_sub(1)?);
        candidates.clear();
        candidates.reserve((2 * count + LANES).min(logits.len()));
        let mut threshold = f32::NEG_INFINITY;
        for (first, chunk) in (0..).step_by(LANES).zip(logits.chunks(LANES)) {
            // Once the threshold has risen, this vectorised test passes over nearly every chunk. NaN fails it.
            if chunk.iter().fold(true, |all, &logit| all & (logit <= threshold)) {
                continue;
            }
            if chunk.iter().any(|logit| logit.is_nan() || *logit == f32::INFINITY) {
                return None;
            }
            // Adding zero makes the two zeros equals.
            let all = (first..).zip(chunk).map(|(token, &logit)| Candidate { logit: logit + 0.0, token });
            candidates.extend(all.filter(|candidate| candidate.logit > threshold));
            if candidates.len() >= 2 * count {
                threshold = candidates.select_nth_unstable_by(last, by_rank).1.logit;
                candidates.truncate(count);
            }
        }
        if candidates.len() > count {
            candidates.select_nth_unstable_by(last, by_rank);
            candidates.truncate(count);
        }
        Some(())
    }
}
