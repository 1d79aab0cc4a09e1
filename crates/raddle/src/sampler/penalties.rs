//! Making the tokens that have occurred less likely.

use std::ops::RangeInclusive;

use raddle_ir::{Mark, Penalty};

use super::{Sampling, saturate};
use crate::error::{Error, Result};

/// The largest presence or frequency penalty, either way. Far smaller ones already decide every draw.
const MOST_PENALTY: f32 = 100.0;

/// A device does not saturate, so it gets only repetition penalties that take no sound logit out of range.
const MODERATE: RangeInclusive<f32> = 0.01..=100.0;

pub(super) struct Penalties {
    penalty: Penalty,
    frequency: f32,
    marks: Vec<u32>,
    /// How often each token has occurred in the reply.
    counts: Vec<u32>,
    /// The tokens that have occurred, each once. They are far fewer than the vocabulary.
    seen: Vec<u32>,
    /// The prompt, until the size of the vocabulary is known.
    uncounted: Vec<u32>,
}

impl Penalties {
    /// `None` if they would change nothing.
    pub(super) fn new(settings: Sampling) -> Result<Option<Self>> {
        let Sampling {
            repetition_penalty: repetition, presence_penalty: presence, frequency_penalty: frequency, ..
        } = settings;
        let is_in_range = |penalty: f32| penalty.abs() <= MOST_PENALTY;
        if !(repetition > 0.0 && repetition.is_finite() && is_in_range(presence) && is_in_range(frequency)) {
            return Err(Error::Usage(format!(
                "the repetition penalty ({repetition}) must be above 0, and the penalties for presence ({presence}) and \
                 frequency ({frequency}) from -{MOST_PENALTY} to {MOST_PENALTY}"
            )));
        }
        let has_effect = (repetition, presence, frequency) != (1.0, 0.0, 0.0);
        let (penalty, [marks, counts, seen, uncounted]) =
            (Penalty { repetition, presence, ..Penalty::NONE }, Default::default());
        Ok(has_effect.then_some(Self { penalty, frequency, marks, counts, seen, uncounted }))
    }

    pub(super) fn start(&mut self, prompt: &[u32]) {
        self.marks.fill(0);
        self.seen.drain(..).for_each(|token| self.counts[token as usize] = 0);
        prompt.clone_into(&mut self.uncounted);
    }

    /// Makes room for `vocab` tokens, and marks those of the prompt.
    pub(super) fn fit(&mut self, vocab: usize) {
        if self.counts.len() < vocab {
            self.counts.resize(vocab, 0);
            self.marks.resize(vocab.div_ceil(Mark::PER_WORD as usize), 0);
            self.seen.reserve(vocab);
        }
        while let Some(token) = self.uncounted.pop() {
            self.note(token, Mark::Prompt);
        }
    }

    pub(super) fn apply(&mut self, logits: &mut [f32]) {
        self.fit(logits.len());
        for &token in &self.seen {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            let penalized = self.penalty.apply(*logit, Mark::of(token, &self.marks));
            *logit = saturate(penalized - self.frequency * self.counts[token as usize] as f32);
        }
    }

    /// Marks have no room for a count.
    pub(super) fn can_delegate(&self) -> bool {
        self.frequency == 0.0 && MODERATE.contains(&self.penalty.repetition)
    }

    pub(super) fn for_device(&self) -> (Penalty, &[u32]) {
        (self.penalty, &self.marks)
    }

    /// Takes note of a token that was drawn.
    pub(super) fn record(&mut self, token: u32) {
        self.note(token, Mark::Reply);
    }

    fn note(&mut self, token: u32, mark: Mark) {
        let Some(count) = self.counts.get_mut(token as usize) else { return };
        *count += u32::from(mark == Mark::Reply);
        self.seen.extend((Mark::of(token, &self.marks) == Mark::Absent).then_some(token));
        mark.set(token, &mut self.marks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_counts_the_prompt() {
        let settings =
            Sampling { repetition_penalty: 2.0, presence_penalty: 0.5, frequency_penalty: 0.25, ..Sampling::GREEDY };
        let mut penalties = Penalties::new(settings).unwrap().unwrap();
        let applied = |penalties: &mut Penalties| {
            let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
            penalties.apply(&mut logits);
            logits
        };
        penalties.start(&[0, 1, 1, 2, u32::MAX]);
        assert_eq!(applied(&mut penalties), [2.0, -8.0, 2.0, 4.0, 4.0]);
        [2, 3, 3].into_iter().for_each(|token| penalties.record(token));
        assert_eq!(applied(&mut penalties), [2.0, -8.0, 1.25, 1.0, 4.0]);
        penalties.start(&[4]);
        assert_eq!(applied(&mut penalties), [4.0, -4.0, 4.0, 4.0, 2.0]);
    }
}
