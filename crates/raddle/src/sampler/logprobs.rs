//! How likely the model found a token, and its alternatives.

/// Natural logs of the model's own probabilities, before any bias, penalty, constraint, filter or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token that was drawn.
    pub chosen: f32,
    /// The likeliest tokens with theirs, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most tokens in [`top`](Self::top).
    pub const MAX_TOP: usize = 64;

    pub(super) fn new(logits: &[f32], token: u32, count: usize) -> Self {
        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_sum = logits.iter().map(|logit| f64::from((logit - max).exp())).sum::<f64>().ln() as f32;
        let logprob = |logit: f32| logit - max - log_sum;

        let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        for (token, &logit) in (0..).zip(logits) {
            if top.len() < count || top.last().is_some_and(|&(_, least)| logit > least) {
                top.insert(top.partition_point(|&(_, other)| other >= logit), (token, logit));
                top.truncate(count);
            }
        }
        top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        Self { chosen: logprob(logits[token as usize]), top }
    }
}
