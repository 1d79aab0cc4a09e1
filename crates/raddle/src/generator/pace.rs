//! What checking guesses costs on this machine, and so how many are worth it.

/// The guesses that a step may check. With the token before them, they fill a size class.
pub(super) const GUESSES: [usize; 4] = [1, 3, 7, 15];

/// The least gain for which to guess.
const MARGIN: f32 = 1.05;

/// The weight of the latest step in a measured time.
const LEARNING_RATE: f32 = 0.25;

/// No step counts as slower than this many times what was expected: the process may have been held up.
const OUTLIER: f32 = 1.5;

/// How much of its excess over the first estimate a cost loses with each step, so that it is tried again some day.
const FORGETTING: f32 = 1.0 / 2048.0;

/// Moves an estimate towards a measurement.
pub(super) fn learn(estimate: &mut f32, measured: f32) {
    *estimate += LEARNING_RATE * (measured.min(OUTLIER * *estimate) - *estimate);
}

/// A number of guesses, and the tokens that they are expected to give in the time of a plain step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bet {
    pub(super) guesses: usize,
    pub(super) gain: f32,
}

/// The time to make and check each number of [`GUESSES`], in plain steps.
pub(super) struct Pace {
    costs: [f32; GUESSES.len()],
    first_costs: [f32; GUESSES.len()],
}

impl Pace {
    /// Until it is measured, each guess is taken to cost this `share` of a plain step.
    pub(super) fn new(share: f32) -> Self {
        let costs = GUESSES.map(|guesses| 1.0 + share * guesses as f32);
        Self { costs, first_costs: costs }
    }

    /// The best bet with these `odds` for each guess, if any pays.
    pub(super) fn bet(&self, odds: impl Iterator<Item = f32>) -> Option<Bet> {
        let (mut all_right, mut tokens, mut best) = (1.0, 1.0, None::<Bet>);
        for (guesses, odds) in (1..=GUESSES[GUESSES.len() - 1]).zip(odds) {
            all_right *= odds;
            tokens += all_right;
            let bet = GUESSES.binary_search(&guesses).ok().map(|at| Bet { guesses, gain: tokens / self.costs[at] });
            best = bet.filter(|bet| bet.gain > best.map_or(MARGIN, |best| best.gain)).or(best);
        }
        best
    }

    /// Takes note of a step with this many of its guesses, perhaps none, that took `cost` plain steps.
    pub(super) fn record(&mut self, guesses: usize, cost: f32) {
        for ((known, first), count) in self.costs.iter_mut().zip(self.first_costs).zip(GUESSES) {
            if count == guesses {
                learn(known, cost.max(1.0));
            } else {
                *known -= FORGETTING * (*known - first).max(0.0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::{repeat, repeat_n};

    use super::*;

    #[test]
    fn better_odds_get_more_guesses() {
        let guesses = |odds: f32, most: usize| Pace::new(0.1).bet(repeat_n(odds, most)).map(|bet| bet.guesses);
        assert_eq!(
            [0.1, 0.3, 0.7, 0.85, 0.99].map(|odds| guesses(odds, 99)),
            [None, Some(1), Some(3), Some(7), Some(15)]
        );
        assert_eq!([0, 2, 14].map(|most| guesses(0.99, most)), [None, Some(1), Some(7)]);
    }

    #[test]
    fn where_a_guess_costs_a_whole_step_little_time_is_lost() {
        let (mut pace, mut time, mut tokens) = (Pace::new(0.1), 0.0, 0.0);
        for _ in 0..2000 {
            let guesses = pace.bet(repeat(0.5)).map_or(0, |bet| bet.guesses);
            pace.record(guesses, 1.0 + guesses as f32);
            time += 1.0 + guesses as f32;
            tokens += 2.0 - 0.5f32.powi(guesses as i32);
        }
        assert!((1.001..1.02).contains(&(time / tokens)), "{time} for {tokens} tokens");
    }
}
