//! What is asked of a batcher.

use crate::sampler::{Constraint, Sampling};

/// A prompt, and how to continue it.
///
/// ```
/// use raddle::{Request, Sampling};
///
/// let prompt = vec![1, 4093, 198];
/// let request = Request {
///     sampling: Sampling { seed: Some(7), ..Sampling::default() },
///     limit: Some(100),
///     stop_strings: vec!["\n\n".to_owned()],
///     ..Request::new(prompt)
/// };
/// ```
#[derive(Default)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// How to choose each token.
    pub sampling: Sampling,
    /// The most tokens in the reply. It also ends where the context does.
    pub limit: Option<usize>,
    /// The reply ends before the first of these. Text that may be the start of one is held back until that is settled.
    pub stop_strings: Vec<String>,
    /// Whether the reply goes on past the end of the model's turn, as a load test wants.
    pub ignores_end_of_turn: bool,
    /// What to add to the logits of some tokens. Minus infinity rules a token out.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for each token's [`Logprobs`](crate::Logprobs), with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Decides which tokens may come next.
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// With the default sampling, and no other end than the turn's or the context's.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt, ..Self::default() }
    }
}
