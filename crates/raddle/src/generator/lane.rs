//! One sequence that is being continued.

use std::collections::VecDeque;
use std::ops::Range;

use crate::engine::{Entry, Feed, SequenceId, Step, Want};
use crate::error::Result;
use crate::sampler::Sampler;

/// Where a token is drawn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drawer {
    Host,
    Device,
}

/// The place of a lane's token among the results of a step.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) step: Step,
    pub(super) index: usize,
    pub(super) drawer: Drawer,
}

/// A text, the sequence that holds it, and how it goes on.
pub(crate) struct Lane {
    pub(crate) sequence: SequenceId,
    pub(crate) sampler: Sampler,
    /// The prompt and the tokens given since. The sequence may be behind or ahead of it, but never differs from it.
    pub(crate) history: Vec<u32>,
    /// The most tokens that are still to be given.
    pub(crate) left: usize,
    /// A length at which the reading of the history stops.
    pub(crate) pause: Option<usize>,
    /// What the last [read](super::Stepper::read) has given it, until its owner takes that.
    pub(crate) drawn: Option<Result<u32>>,
    /// Its tokens in the steps under way, the next one first.
    pub(super) awaited: VecDeque<Row>,
    /// The positions that the step being composed could take.
    pub(super) unfed: Range<usize>,
    /// How many of them it does take.
    pub(super) share: usize,
    /// Who is to draw from that step.
    pub(super) drawer: Drawer,
}

impl Lane {
    pub(crate) fn new(sequence: SequenceId, sampler: Sampler, history: Vec<u32>, left: usize) -> Self {
        let (awaited, drawer) = (VecDeque::with_capacity(2), Drawer::Host);
        Self { sequence, sampler, history, left, pause: None, drawn: None, awaited, unfed: 0..0, share: 0, drawer }
    }

    /// How many tokens `text` begins with that the history does too.
    pub(crate) fn shared(&self, text: &[u32]) -> usize {
        self.history.iter().zip(text).take_while(|(old, new)| old == new).count()
    }

    /// Gives up the tokens of the steps under way. They have used no random number, so they can be drawn again.
    pub(crate) fn abandon_steps(&mut self) {
        self.awaited.clear();
    }

    /// The length that the sequence must reach before the lane can give a token that it does not yet await.
    pub(crate) fn reach(&self) -> usize {
        self.history.len() + self.awaited.len()
    }

    /// Whether it may give more tokens than those that it awaits.
    pub(crate) fn needs_step(&self) -> bool {
        self.left > self.awaited.len()
    }

    /// Finds the positions that the next step could take, when the sequence has `fed` tokens.
    pub(super) fn offer(&mut self, fed: usize) {
        let end = match self.pause {
            _ if !self.needs_step() => fed,
            Some(pause) if self.awaited.is_empty() => pause.min(self.reach()),
            _ => self.reach(),
        };
        (self.unfed, self.share) = (fed..end, 0);
    }

    /// Whether the step being composed gives it a token.
    pub(super) fn is_due(&self) -> bool {
        self.share > 0 && self.unfed.start + self.share == self.reach()
    }

    /// Its part in that step, if any.
    pub(super) fn entry(&self) -> Option<Entry<'_>> {
        // A token that is only awaited is fed before anyone knows whether it is the last.
        let tokens = self.history.get(self.unfed.start..self.unfed.start + self.share).unwrap_or(&[Feed::DRAWN]);
        let logits = match self.drawer {
            _ if !self.is_due() => Want::Nothing,
            Drawer::Host => Want::Last,
            Drawer::Device => Want::Token(self.sampler.peek(self.awaited.len())),
        };
        let penalty = self.sampler.penalty().filter(|_| matches!(logits, Want::Token(_)));
        let keeps_logits = self.is_due() && self.reads_logits(self.drawer);
        let feed = Feed { sequence: self.sequence, tokens, logits };
        (self.share > 0).then_some(Entry { feed, penalty, keeps_logits })
    }

    /// Whether the host needs the logits of a token that `drawer` draws.
    pub(super) fn reads_logits(&self, drawer: Drawer) -> bool {
        drawer == Drawer::Host || self.sampler.wants_logprobs()
    }

    /// The row of the next token, if it is in `step`.
    pub(super) fn row_in(&self, step: Step) -> Option<Row> {
        self.awaited.front().copied().filter(|row| row.step == step)
    }

    /// Takes the token that it awaits, or the reason why there is none.
    pub(super) fn give(&mut self, drawn: Result<u32>) {
        self.awaited.pop_front();
        self.history.extend(drawn.as_ref().ok());
        self.left = if drawn.is_ok() { self.left - 1 } else { 0 };
        self.drawn = Some(drawn);
    }
}

/// What has a lane.
pub(crate) trait HasLane {
    fn lane(&self) -> &Lane;
    fn lane_mut(&mut self) -> &mut Lane;
}
