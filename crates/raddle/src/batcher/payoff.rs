//! Where a model with windows or recurrent states is worth a snapshot.
//!
//! Taking one and putting it back both hold up every request, and a fast GPU computes thousands of tokens in that time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::engine::{Engine, PAGE, Prefix};
use crate::error::Result;
use crate::generator::Lane;

/// A prompt's snapshot lies at least this far from its end, which a chat template may write differently next time.
const REWRITTEN_TOKENS: usize = 16;

/// A snapshot of up to this size is always worth a page of tokens. Its time would be mostly noise.
const SMALL_BYTES: usize = 4 << 20;

/// One slow copy asks for at most this many times the tokens that it saved.
const MOST_GROWTH: f64 = 4.0;

/// The lengths ahead at which one request stops for a snapshot.
#[derive(Default)]
pub(super) struct Marks {
    lengths: BTreeSet<usize>,
    /// When the work began that the next snapshot would save, and at which length.
    origin: Option<(Instant, usize)>,
}

impl Marks {
    pub(super) fn add(&mut self, len: usize, lane: &mut Lane) {
        self.lengths.insert(len);
        lane.pause = self.lengths.first().copied();
    }
}

pub(super) struct Payoff {
    /// The fewest tokens that a snapshot must save.
    pub(super) least: usize,
}

impl Payoff {
    pub(super) fn new() -> Self {
        Self { least: PAGE }
    }

    /// The marks of a lane that is about to begin with `prefix`.
    pub(super) fn marks(&self, engine: &Engine, lane: &mut Lane, Prefix { len, seen, .. }: Prefix) -> Marks {
        let mut marks = Marks { lengths: BTreeSet::new(), origin: Some((Instant::now(), len)) };
        lane.pause = None;
        if engine.needs_snapshots() && engine.can_share() {
            // Where two texts have parted, a third may.
            let fork = if seen >= len + self.least { seen } else { len };
            // A chat's next turn goes on from this one. That is less sure, so it has to save more.
            let end = lane.history.len().saturating_sub(REWRITTEN_TOKENS) / PAGE * PAGE;
            let worthy = [(fork, fork > len), (end, end >= fork + 2 * self.least)];
            worthy.into_iter().filter(|&(_, is_worthy)| is_worthy).for_each(|(len, _)| marks.add(len, lane));
        }
        marks
    }

    /// Takes a snapshot if the lane has come to a mark, and lets it go on.
    pub(super) fn pass(&mut self, engine: &mut Engine, lane: &mut Lane, marks: &mut Marks) -> Result<()> {
        let fed = engine.len(lane.sequence)?;
        if let Some((begun, from)) = marks.origin.filter(|_| marks.lengths.contains(&fed)) {
            engine.drain()?;
            let computed = Instant::now();
            // Nothing depends on a snapshot, and a device that is lost fails the next step too.
            if engine.snapshot(lane.sequence).is_ok_and(|bytes| bytes > SMALL_BYTES) {
                self.learn(fed - from, computed - begun, computed.elapsed());
            }
            marks.origin = Some((Instant::now(), fed));
        }
        marks.lengths.retain(|&len| len > fed);
        lane.pause = marks.lengths.first().copied();
        Ok(())
    }

    /// To pay, a snapshot must save more time than its two copies take.
    fn learn(&mut self, tokens: usize, computing: Duration, copying: Duration) {
        let factor = (2.0 * copying.div_duration_f64(computing)).min(MOST_GROWTH);
        self.least = ((tokens as f64 * factor) as usize).max(PAGE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_must_save_the_time_of_its_copies() {
        let least = |computing, copying| {
            let mut payoff = Payoff::new();
            payoff.learn(1024, Duration::from_secs(computing), Duration::from_secs(copying));
            payoff.least
        };
        assert_eq!([least(1000, 1), least(8, 1), least(8, 8), least(8, 800), least(0, 0)], [64, 256, 2048, 4096, 4096]);
    }
}
