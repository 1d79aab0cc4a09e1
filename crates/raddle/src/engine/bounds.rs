//! Which tokens a sequence can hold, and how many.

use crate::error::{Error, Result};

/// The limits of an engine's sequences. They can be checked without the engine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) context: u32,
    pub(crate) trained_context: u32,
    pub(crate) vocab: u32,
}

impl Bounds {
    /// Whether a sequence of `len` tokens can take `count` more.
    pub(crate) fn check_len(self, len: usize, count: usize) -> Result<()> {
        if count == 0 {
            Err(Error::Usage("the prompt has no tokens".to_owned()))
        } else if len + count > self.context as usize {
            Err(Error::ContextExceeded { tokens: len + count, context: self.context, trained: self.trained_context })
        } else {
            Ok(())
        }
    }

    /// Whether the vocabulary has all of `tokens`.
    pub(crate) fn check_ids(self, tokens: impl IntoIterator<Item = u32>) -> Result<()> {
        let unknown = tokens.into_iter().find(|&token| token >= self.vocab);
        unknown.map_or(Ok(()), |token| Err(Error::UnknownToken { token, vocab: self.vocab }))
    }

    /// The most tokens that can follow a prompt that fits. The last of them is never fed.
    pub(crate) fn room_after(self, prompt: usize) -> usize {
        self.context as usize + 1 - prompt
    }
}
