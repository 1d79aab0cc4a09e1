//! Guessing that a text goes on as it did the last time that it ended this way.

/// Longer matches are not told apart.
const LONGEST_MATCH: usize = 32;

/// How often a match of 1, 2, 4, 8, 16 or 32 tokens is taken to foretell the next, before the text has shown it.
const FIRST_ODDS: [f32; LONGEST_MATCH.ilog2() as usize + 1] = [0.15, 0.3, 0.55, 0.75, 0.85, 0.9];

/// The weight of the latest outcome in the odds.
const LEARNING_RATE: f32 = 0.06;

/// The longest end of a text that occurs earlier in it. Every token shows whether that foretold it, so the odds are
/// learnt without risking a step.
pub(super) struct Ngrams {
    /// The position that follows the latest such occurrence.
    next: usize,
    /// The tokens that match; 0 if the last one is new.
    len: usize,
    odds: [f32; FIRST_ODDS.len()],
}

fn bracket(len: usize) -> usize {
    len.min(LONGEST_MATCH).ilog2() as usize
}

impl Ngrams {
    pub(super) fn new() -> Self {
        Self { next: 0, len: 0, odds: FIRST_ODDS }
    }

    /// Turns to another text. A scan needs no index, and takes about a thousandth of the time of attending to as much.
    pub(super) fn search(&mut self, text: &[u32]) {
        (self.next, self.len) = (0, 0);
        let Some((last, earlier)) = text.split_last() else { return };
        for next in (1..text.len()).rev().filter(|&next| earlier[next - 1] == *last) {
            let pairs = text[..next].iter().rev().zip(text.iter().rev());
            let len = pairs.take(LONGEST_MATCH).take_while(|(old, new)| old == new).count();
            if len > self.len {
                (self.next, self.len) = (next, len);
            }
        }
    }

    /// Takes note that the text has grown by one token.
    pub(super) fn observe(&mut self, text: &[u32]) {
        if self.len > 0 {
            let (is_right, odds) = (text.last() == Some(&text[self.next]), &mut self.odds[bracket(self.len)]);
            *odds += LEARNING_RATE * (f32::from(is_right) - *odds);
            if is_right {
                // No other match can have grown by more.
                (self.next, self.len) = (self.next + 1, self.len + 1);
                return;
            }
        }
        self.search(text);
    }

    /// For each guess, the chance that it is right if those before it are.
    pub(super) fn odds(&self) -> impl Iterator<Item = f32> {
        (self.len..).take_while(|&len| len > 0).map(|len| self.odds[bracket(len)])
    }

    /// The guesses. A match that runs into the end of the text repeats.
    pub(super) fn guesses<'t>(&self, text: &'t [u32]) -> impl Iterator<Item = u32> + use<'t> {
        text[self.next..].iter().copied().cycle()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses(text: &[u32]) -> Vec<u32> {
        let mut ngrams = Ngrams::new();
        ngrams.search(text);
        ngrams.guesses(text).zip(ngrams.odds()).map(|(token, _)| token).take(4).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guesses(&[1, 2, 3, 4, 5, 2, 6, 1, 2]), [3, 4, 5, 2]);
        assert_eq!(guesses(&[2, 3, 4, 2, 5, 6, 7, 2]), [5, 6, 7, 2]);
        assert_eq!(guesses(&[9, 1, 2, 1]), [2, 1, 2, 1]);
        assert!(guesses(&[1, 2, 3]).is_empty() && guesses(&[]).is_empty());
    }

    #[test]
    fn the_odds_follow_the_text() {
        let odds_after = |text: Vec<u32>| {
            let mut ngrams = Ngrams::new();
            (1..=text.len()).for_each(|len| ngrams.observe(&text[..len]));
            ngrams.odds().next().unwrap()
        };
        let mut rng = fastrand::Rng::with_seed(1);
        assert!(odds_after((0..300).map(|at| at % 50).collect()) > 0.99);
        assert!(odds_after((0..2000).map(|_| rng.u32(..30)).collect()) < 0.15);
    }
}
