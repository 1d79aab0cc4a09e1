//! How likely the model found a token, and its alternatives.

use raddle_cpu::{Shortlist, log_softmax};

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

    /// `None` if a logit is NaN or plus infinity.
    pub(super) fn new(logits: &[f32], token: u32, count: usize, shortlist: &mut Shortlist) -> Option<Self> {
        let of = log_softmax(logits)?;
        Some(Self { chosen: of(token), top: shortlist.likeliest(logits, count).map(|it| (it, of(it))).collect() })
    }
}
