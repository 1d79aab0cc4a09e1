//! The generation loop: making steps of whatever some lanes need, and giving each its token.

use std::collections::VecDeque;

use super::lane::{Drawer, HasLane, Lane, Row};
use super::speculation::{Speculation, Speculator};
use crate::engine::{Engine, Feed, SequenceId, Step, Want};
use crate::error::{Error, Result};

/// A step's results last until two more have been queued.
const MOST_FLIGHTS: usize = 2;

/// A step that has been queued, and not yet read to its end.
#[derive(Clone, Copy)]
struct Flight {
    step: Step,
    /// Whether the speculator is to see its tokens.
    is_watched: bool,
}

/// Continues lanes, which may come and go between any two calls.
///
/// Where the engine can draw the tokens, a step can be queued before the one before it is done. Otherwise the host
/// draws from the logits, and for a lone lane it can then also check a [`Speculation`]. All these ways use the same
/// random number for the same token.
#[derive(Default)]
pub(crate) struct Stepper<'a> {
    flights: VecDeque<Flight>,
    speculator: Option<Box<Speculator<'a>>>,
    /// The lane that the speculator saw last, and the length of its history then.
    watched: Option<(SequenceId, usize)>,
    /// What the device drew in the step being read.
    tokens: Vec<Option<u32>>,
}

impl<'a> Stepper<'a> {
    /// It speculates whenever it has one lane. Its owner has at least `lanes`.
    pub(crate) fn new(speculation: Speculation<'a>, engine: &Engine, lanes: usize) -> Result<Self> {
        Ok(Self { speculator: Speculator::new(speculation, engine, lanes)?.map(Box::new), ..Self::default() })
    }

    pub(super) fn most_guesses(&self) -> usize {
        self.speculator.as_ref().map_or(0, |speculator| speculator.most_guesses)
    }

    /// Whether there is nothing to [read](Self::read).
    pub(crate) fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    /// Forgets the steps under way, which their lanes must [abandon](Lane::abandon_steps).
    pub(crate) fn clear(&mut self) {
        self.flights.clear();
        self.watched = None;
    }

    /// Whether no step can be queued until one has been [read](Self::read).
    pub(crate) fn must_read(&self, lanes: &[impl HasLane]) -> bool {
        // Going on without a lane that awaits the host would halve its speed.
        let awaits_host = |lane: &Lane| lane.awaited.front().is_some_and(|row| row.drawer == Drawer::Host);
        self.flights.len() == MOST_FLIGHTS || lanes.iter().map(HasLane::lane).any(awaits_host)
    }

    /// Queues a step, unless no lane needs one or a step must be read first. Says whether it has.
    pub(crate) fn queue(&mut self, engine: &mut Engine, lanes: &mut [impl HasLane]) -> Result<bool> {
        if self.must_read(lanes) {
            return Ok(false);
        }
        let is_watched = self.speculator.is_some() && lanes.len() == 1;
        for lane in lanes.iter_mut().map(HasLane::lane_mut) {
            let can_draw = !is_watched && engine.can_draw(&lane.sampler.peek(0)) && lane.sampler.can_delegate();
            lane.sampler.fit(engine.vocab());
            // The host takes over from the device only once it has the device's last token.
            if !can_draw && !lane.awaited.is_empty() {
                return Ok(false);
            }
            lane.drawer = if can_draw { Drawer::Device } else { Drawer::Host };
            lane.offer(engine.len(lane.sequence)?);
        }
        if lanes.iter().all(|it| it.lane().unfed.is_empty()) {
            return Ok(false);
        }
        allot(lanes, engine.micro_batch());

        let lone = Some(lanes[0].lane()).filter(|lane| is_watched && lane.is_due());
        let step = match lone.map(|lane| self.guess(lane)).transpose()?.flatten() {
            Some(feed) => engine.step(&[feed])?,
            None => engine.step_over(lanes.iter().filter_map(|it| it.lane().entry()))?,
        };
        for (index, lane) in lanes.iter_mut().map(HasLane::lane_mut).filter(|lane| lane.is_due()).enumerate() {
            lane.awaited.push_back(Row { step, index, drawer: lane.drawer });
        }
        self.flights.push_back(Flight { step, is_watched });
        Ok(true)
    }

    /// Sleeps until the oldest step is done, and [gives](Lane::drawn) a token to each lane that awaits one of it. An
    /// error here is the step's, and not a lane's.
    pub(crate) fn read(&mut self, engine: &mut Engine, lanes: &mut [impl HasLane]) -> Result<()> {
        let Some(flight @ Flight { step, is_watched }) = self.flights.pop_front() else { return Ok(()) };
        let has_logits = rows_in(lanes, step).any(|(lane, row)| lane.reads_logits(row.drawer));
        let has_tokens = rows_in(lanes, step).any(|(_, row)| row.drawer == Drawer::Device);
        if !has_logits && !has_tokens {
            return engine.wait(step);
        }
        rows_in(lanes, step).for_each(|(lane, _)| lane.sampler.prepare());
        if has_tokens {
            self.tokens.clear();
            self.tokens.extend(engine.tokens(step)?);
        }
        let (logits, vocab) = (has_logits.then(|| engine.logits(step)).transpose()?, engine.vocab());
        let mut last = None;
        for (lane, row) in rows_in(lanes, step) {
            let logits = logits.as_deref().map_or(&[][..], |logits| &logits[row.index * vocab..][..vocab]);
            let drawn = match row.drawer {
                Drawer::Host => lane.sampler.sample(logits),
                Drawer::Device => {
                    self.tokens[row.index].ok_or(Error::NotANumber).and_then(|token| lane.sampler.take(token, logits))
                }
            };
            lane.give(drawn);
            last = Some((lane, row));
        }
        drop(logits);

        let last = last.filter(|(lane, _)| is_watched && matches!(lane.drawn, Some(Ok(_))));
        let Some((speculator, (lane, row))) = self.speculator.as_mut().zip(last) else { return Ok(()) };
        self.watched = Some((lane.sequence, lane.history.len()));
        if speculator.confirms(&lane.history) {
            lane.awaited.push_front(Row { index: speculator.confirmed(), ..row });
            self.flights.push_front(flight);
            return Ok(());
        }
        engine.truncate(lane.sequence, lane.history.len() - 1)
    }

    /// The lone lane's last token with any guesses, unless its text is new to the speculator.
    fn guess(&mut self, lane: &Lane) -> Result<Option<Feed<'_>>> {
        let Some(speculator) = &mut self.speculator else { return Ok(None) };
        if lane.share > 1 || self.watched != Some((lane.sequence, lane.history.len())) {
            speculator.start(&lane.history);
            return Ok(None);
        }
        Ok(Some(Feed {
            sequence: lane.sequence,
            tokens: speculator.propose(&lane.history, lane.left)?,
            logits: Want::All,
        }))
    }
}

/// The lanes that await a token of `step`.
fn rows_in(lanes: &mut [impl HasLane], step: Step) -> impl Iterator<Item = (&mut Lane, Row)> {
    lanes.iter_mut().map(HasLane::lane_mut).filter_map(move |lane| lane.row_in(step).map(|row| (lane, row)))
}

/// Shares out the `room` of a step. Every lane that generates gets its token, so no prompt stalls it. Of what is left,
/// half is the oldest prompt's, so that it cannot starve, and the rest goes to those that are nearest their end.
fn allot(lanes: &mut [impl HasLane], mut room: usize) {
    for lane in lanes.iter_mut().map(HasLane::lane_mut).filter(|lane| lane.unfed.len() == 1) {
        (lane.share, room) = (1, room.saturating_sub(1));
    }
    let lack = |lane: &Lane| lane.unfed.len() - lane.share;
    let grant = |lane: &mut Lane, most: usize| {
        let granted = lack(lane).min(most);
        lane.share += granted;
        granted
    };
    let oldest = lanes.iter_mut().map(HasLane::lane_mut).find(|lane| lack(lane) > 0);
    room -= oldest.map_or(0, |lane| grant(lane, room.div_ceil(2)));
    while room > 0 {
        let prompts = lanes.iter_mut().map(HasLane::lane_mut).filter(|lane| lack(lane) > 0);
        let Some(nearest) = prompts.min_by_key(|lane| lack(lane)) else { break };
        room -= grant(nearest, room);
    }
}
