//! What a batcher is doing, and has done.

/// A batcher's gauges, and its counts since it began. A request is counted before its reader hears of its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// Requests that have a sequence.
    pub running: usize,
    /// Requests that wait for one, or for room in the cache.
    pub waiting: usize,
    /// The tokens that the cache has room for, in whole pages.
    pub cache_tokens: usize,
    /// The part of that which running requests hold.
    pub cache_tokens_used: usize,
    /// The part that is kept for its prefixes, until it is needed.
    pub cache_tokens_kept: usize,
    /// Requests whose reply came to its end.
    pub finished: u64,
    /// Requests that ended with an error.
    pub failed: u64,
    /// Requests whose response was dropped before that.
    pub cancelled: u64,
    /// Requests that met a full queue.
    pub refused: u64,
    /// How often a request has given up its pages, to be computed again later.
    pub preempted: u64,
    /// The prompts' tokens, of the requests that have begun.
    pub prompt_tokens: u64,
    /// Those of them that came from the cache.
    pub cached_tokens: u64,
    /// The replies' tokens.
    pub reply_tokens: u64,
    /// Steps that were queued.
    pub steps: u64,
    /// Whether the last step failed, as every step does on a lost device, or the batcher's thread has died. While it
    /// is set, an idle batcher tries a step each second, so it clears by itself once a failure has passed.
    pub is_failing: bool,
}
