//! A request's reply, on its way from the batcher's thread to whoever reads it.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_channel::mpsc::UnboundedReceiver;
use futures_core::Stream;

use crate::error::{Error, Result};
use crate::outcome::{Stop, Usage};
use crate::sampler::Logprobs;

/// One token of a reply. The token that ends the turn has one too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The token's id.
    pub token: u32,
    /// The text that is settled with this token. It is empty for a control token, within a character, and while a stop
    /// string may be beginning. The last piece has what was still held back.
    pub text: String,
    /// If the request asked for them.
    pub logprobs: Option<Logprobs>,
}

/// What a response is sent.
pub(super) struct Update {
    /// `None` only for a reply of no tokens.
    pub(super) piece: Option<Result<Piece>>,
    pub(super) usage: Usage,
    pub(super) stop: Option<Stop>,
}

/// A reply that is being generated. **Dropping it cancels the request.**
///
/// As an [`Iterator`] it sleeps until each piece comes. Async code on any executor awaits
/// [`next_piece`](Self::next_piece) instead. Pieces that are not read pile up, at most a context of them, so that a slow
/// reader holds up nobody. An error is the last item.
///
/// ```
/// async fn relay(mut response: raddle::Response) -> raddle::Result<()> {
///     while let Some(piece) = response.next_piece().await {
///         print!("{}", piece?.text);
///     }
///     eprintln!("{:?} after {} tokens", response.stop(), response.usage().reply_tokens);
///     Ok(())
/// }
/// ```
#[must_use = "dropping a response cancels its request"]
pub struct Response {
    /// `None` once the last item has been given.
    updates: Option<UnboundedReceiver<Update>>,
    usage: Usage,
    stop: Option<Stop>,
}

impl Response {
    pub(super) fn new(updates: UnboundedReceiver<Update>, usage: Usage) -> Self {
        Self { updates: Some(updates), usage, stop: None }
    }

    /// The next piece, or `None` at the end. Dropping the future loses nothing.
    pub async fn next_piece(&mut self) -> Option<Result<Piece>> {
        poll_fn(|context| self.poll_piece(context)).await
    }

    /// The same in the form that a `Stream` is made of.
    pub fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Piece>>> {
        let Some(updates) = &mut self.updates else { return Poll::Ready(None) };
        let closed = Update { piece: Some(Err(Error::Closed)), usage: self.usage, stop: None };
        let Update { piece, usage, stop } = ready!(Pin::new(updates).poll_next(context)).unwrap_or(closed);
        (self.usage, self.stop) = (usage, stop);
        if stop.is_some() || matches!(piece, Some(Err(_))) {
            self.updates = None;
        }
        Poll::Ready(piece)
    }

    /// Sleeps until the end, and gives the text of all the pieces that have not been read.
    pub fn text(self) -> Result<String> {
        self.map(|piece| Ok(piece?.text)).collect()
    }

    /// Why the reply ended, once its last piece has been read.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// The tokens up to the last piece that was read.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

impl Iterator for Response {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_piece())
    }
}
