//! Making the tokens that have occurred less likely.

use super::{Sampling, saturate};
use crate::error::{Error, Result};

/// The largest presence or frequency penalty, either way. Far smaller ones already decide every draw.
const MOST_PENALTY: f32 = 100.0;

pub(super) struct Penalties {
    settings: Sampling,
    /// By token: `None` if it has not occurred, and otherwise how often it has in the reply.
    counts: Vec<Option<u32>>,
    /// The tokens that have occurred, each once. They are far fewer than the vocabulary.
    seen: Vec<u32>,
    /// The prompt, until logits show the size of the vocabulary.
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
        Ok(has_effect.then(|| Self { settings, counts: Vec::new(), seen: Vec::new(), uncounted: Vec::new() }))
    }

    pub(super) fn start(&mut self, prompt: &[u32]) {
        self.seen.drain(..).for_each(|token| self.counts[token as usize] = None);
        prompt.clone_into(&mut self.uncounted);
    }

    pub(super) fn apply(&mut self, logits: &mut [f32]) {
        if self.counts.len() < logits.len() {
            self.counts.resize(logits.len(), None);
            self.seen.reserve(logits.len());
        }
        while let Some(token) = self.uncounted.pop() {
            self.count(token, 0);
        }
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        for &token in &self.seen {
            let Some((logit, count)) = logits.get_mut(token as usize).zip(self.counts[token as usize]) else {
                continue;
            };
            let scaled = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            *logit = saturate(scaled - presence_penalty * count.min(1) as f32 - frequency_penalty * count as f32);
        }
    }

    /// Takes note of a token that was drawn from the logits of the last [`apply`](Self::apply).
    pub(super) fn record(&mut self, token: u32) {
        self.count(token, 1);
    }

    fn count(&mut self, token: u32, times: u32) {
        let Some(count) = self.counts.get_mut(token as usize) else { return };
        self.seen.extend(count.is_none().then_some(token));
        *count = Some(count.unwrap_or(0) + times);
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
