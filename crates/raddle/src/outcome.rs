//! How a reply ended, and what it took.

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The model ended its turn.
    EndOfTurn,
    /// The reply has as many tokens as were asked for.
    Limit,
    /// The context has no room for more.
    ContextFull,
    /// The text came to one of a request's [stop strings](crate::Request::stop_strings).
    StopString,
}

impl Stop {
    /// Why a reply will end unless it ends by itself, if it may have `limit` tokens and has `room` for that many.
    pub(crate) fn at_the_latest(limit: usize, room: usize) -> Self {
        if room < limit { Self::ContextFull } else { Self::Limit }
    }
}

/// The tokens of a prompt, and of its reply so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// All of the prompt's.
    pub prompt_tokens: usize,
    /// Those of them that were not computed again.
    pub cached_tokens: usize,
    /// The reply's, with the one that ends the turn.
    pub reply_tokens: usize,
}
