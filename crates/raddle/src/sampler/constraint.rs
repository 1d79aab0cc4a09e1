//! Letting the caller say which tokens may come next.

use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Why a [`Constraint`] cannot go on.
pub type ConstraintError = Box<dyn std::error::Error + Send + Sync>;

/// Limits a reply to a language, such as the JSON of some schema.
///
/// For each token, [`allow`](Self::allow) is called while the devices compute its logits, and then
/// [`accept`](Self::accept). Both run on the batcher's thread, so a slow one delays every request. An error or a panic
/// fails only this request.
///
/// ```
/// use raddle::{Constraint, ConstraintError};
///
/// /// Allows one of some tokens, and then only the end of the turn.
/// struct OneOf {
///     tokens: Vec<u32>,
///     end_of_turn: u32,
/// }
///
/// impl Constraint for OneOf {
///     fn allow(&mut self, mask: &mut [u32]) -> Result<(), ConstraintError> {
///         self.tokens.iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
///         Ok(())
///     }
///
///     fn accept(&mut self, _: u32) -> Result<(), ConstraintError> {
///         self.tokens = vec![self.end_of_turn];
///         Ok(())
///     }
/// }
/// ```
pub trait Constraint: Send {
    /// Sets bit `token % 32` of word `token / 32` for each token that may come next. The mask comes zeroed, with a bit
    /// for each of the model's logits.
    fn allow(&mut self, mask: &mut [u32]) -> std::result::Result<(), ConstraintError>;

    /// Takes note of the token that was drawn, even if it ends the turn.
    fn accept(&mut self, token: u32) -> std::result::Result<(), ConstraintError>;
}

/// A constraint, and what it allows next.
pub(crate) struct Mask {
    /// It is never locked. The mutex keeps samplers and generators `Sync`, which a constraint need not be.
    constraint: Mutex<Box<dyn Constraint>>,
    words: Vec<u32>,
    /// What came of filling the words, if that has been done for the next token.
    filled: Option<Result<()>>,
}

impl Mask {
    pub(crate) fn new(constraint: Box<dyn Constraint>, vocab: u32) -> Self {
        Self { constraint: Mutex::new(constraint), words: vec![0; vocab.div_ceil(u32::BITS) as usize], filled: None }
    }

    pub(super) fn prepare(&mut self) {
        self.filled = Some(self.fill());
    }

    pub(super) fn apply(&mut self, logits: &mut [f32]) -> Result<()> {
        self.fill()?;
        for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(&self.words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, token: u32) -> Result<()> {
        contained(|| self.constraint.get_mut().accept(token))
    }

    fn fill(&mut self) -> Result<()> {
        self.filled.take().unwrap_or_else(|| {
            self.words.fill(0);
            contained(|| self.constraint.get_mut().allow(&mut self.words))
        })
    }
}

/// A constraint that has failed is never called again, so what a panic leaves behind does not matter.
fn contained(call: impl FnOnce() -> std::result::Result<(), ConstraintError>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("it panicked".into())).map_err(Error::Constraint)
}
