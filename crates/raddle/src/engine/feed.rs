//! What a step is asked to do for one sequence.

use raddle_ir::{Draw, Penalty};

use super::pages::SequenceId;

/// What a step gives for a feed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    /// Nothing.
    Nothing,
    /// The logits of the last token.
    Last,
    /// The logits of each token.
    All,
    /// A token drawn from the last one's logits, if the engine [can](super::Engine::can_draw) make this draw.
    Token(Draw),
}

impl Want {
    pub(super) fn has_logits(self) -> bool {
        matches!(self, Self::Last | Self::All)
    }
}

/// Tokens to append to a sequence.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// The sequence.
    pub sequence: SequenceId,
    /// At least one token.
    pub tokens: &'a [u32],
    /// What to give for them.
    pub logits: Want,
}

impl Feed<'_> {
    /// Stands for the token that the last step with any [`Want::Token`] draws for this sequence. That step need not be
    /// done yet, so the device can go from one to the next without the host.
    pub const DRAWN: u32 = u32::MAX;

    /// The feed's rows among the step's results.
    pub(super) fn rows(&self) -> usize {
        match self.logits {
            Want::Nothing => 0,
            Want::Last | Want::Token(_) => 1,
            Want::All => self.tokens.len(),
        }
    }
}

/// A feed, with what a generator can ask of its draw besides.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) feed: Feed<'a>,
    /// With the marks of the sequence's tokens but for [`Feed::DRAWN`]. The step sets the penalty's rows.
    pub(crate) penalty: Option<(Penalty, &'a [u32])>,
    /// Whether its rows of logits are to reach the host.
    pub(crate) keeps_logits: bool,
}
