//! Drawing a token from logits.

mod vocabulary;

use std::cmp::Ordering;

use raddle_ir::Draw;
use smallvec::SmallVec;

use self::vocabulary::Vocabulary;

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

/// The natural log of each token's probability. `None` if a logit is NaN or plus infinity, or all are minus infinity.
pub fn log_softmax(logits: &[f32]) -> Option<impl Fn(u32) -> f32> {
    let vocabulary = Vocabulary::new(logits)?;
    let (peak, log_total) = (vocabulary.peak, vocabulary.total().ln() as f32);
    Some(move |token| logits[token as usize] - peak - log_total)
}

/// Room for the likeliest tokens of a row of logits. It allocates only to grow past [`Draw::MAX_TOP_K`].
#[derive(Clone, Debug, Default)]
pub struct Shortlist(SmallVec<[Candidate; 4 * Draw::MAX_TOP_K]>);

impl Shortlist {
    /// The token that `draw` picks, if any.
    ///
    /// Past [`Draw::MAX_TOP_K`] tokens, the running sum need not follow the ranking: the distribution is the same, and
    /// a vocabulary is never sorted.
    pub fn draw(&mut self, draw: &Draw, logits: &[f32]) -> Option<u32> {
        let &Draw { top_k, top_p, min_p, temperature, uniform } = draw;
        if top_k >= logits.len() && top_k > Draw::MAX_TOP_K {
            return Some(Vocabulary::new(logits)?.draw(draw));
        }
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

    /// Up to `count` tokens that are not ruled out, the likeliest first. None if a logit is NaN or plus infinity.
    pub fn likeliest(&mut self, logits: &[f32], count: usize) -> impl Iterator<Item = u32> {
        if self.gather(logits, count.min(logits.len())).is_none() {
            self.0.clear();
        }
        self.0.sort_unstable_by(by_rank);
        self.0.iter().map(|candidate| candidate.token)
    }

    /// Keeps the `count` likeliest tokens. `None` if `count` is 0, or a logit is NaN or plus infinity.
    fn gather(&mut self, logits: &[f32], count: usize) -> Option<()> {
        let (candidates, last, mut threshold) = (&mut self.0, count.checked_sub(1)?, f32::NEG_INFINITY);
        candidates.clear();
        candidates.reserve((2 * count + LANES).min(logits.len()));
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

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// One token more, which is ruled out, and a `top_k` that leaves it out, make every token a candidate.
    #[test]
    fn a_whole_vocabulary_has_the_distribution_that_its_candidates_would() {
        const DRAWS: u32 = 2000;
        let (mut rng, mut shortlist) = (Rng::with_seed(1), Shortlist::default());
        for case in 0..48 {
            // The few likely tokens lie in several runs. In a third of the cases they all tie.
            let (len, spread) = (rng.usize(65..1500), [0.0, 2.0, 6.0][case % 3]);
            let mut logits =
                Vec::from_iter((0..len).map(|token| if token % 9 == 0 { -300.0 } else { f32::NEG_INFINITY }));
            (0..12).for_each(|_| logits[rng.usize(..len)] = spread * (rng.u8(..5) as f32 / 4.0 - 0.5));
            logits.push(f32::NEG_INFINITY);
            let (top_p, min_p) = ([0.0, 0.313, 0.851, 1.0][case / 3 % 4], [0.0, 0.0, 0.3, 1.0][case / 12]);
            let temperature = [0.0, 0.7, 1.0, 3.0, 3.0][case % 5];
            let [expected, found] = [len + 1, len].map(|len_given| {
                let mut counts = vec![0u32; len];
                for uniform in (0..DRAWS).map(|at| (f64::from(at) + 0.5) / f64::from(DRAWS)) {
                    let draw = Draw { top_k: len, top_p, min_p, temperature, uniform };
                    counts[shortlist.draw(&draw, &logits[..len_given]).unwrap() as usize] += 1;
                }
                counts
            });
            for (token, (expected, found)) in expected.into_iter().zip(found).enumerate() {
                // Five standard deviations, and so no draw at all of a token that is filtered out.
                assert!(
                    found.abs_diff(expected).pow(2) <= 25 * expected,
                    "case {case}, {token}: {found} for {expected}"
                );
            }
        }
    }

    #[test]
    fn a_whole_vocabulary_must_be_numbers_and_leave_a_token() {
        let draw = Draw { top_k: usize::MAX, ..Draw::NOTHING };
        for (token, bad) in [(3, f32::NAN), (99, -f32::NAN), (3, f32::INFINITY), (99, f32::INFINITY)] {
            let mut logits = [0.0; 100];
            logits[token] = bad;
            assert_eq!(Shortlist::default().draw(&draw, &logits), None);
        }
        assert_eq!(Shortlist::default().draw(&draw, &[f32::NEG_INFINITY; 100]), None);
    }
}
