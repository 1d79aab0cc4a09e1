//! A request that has been taken, and the making of its pieces.

use futures_channel::mpsc::{UnboundedSender, unbounded};
use raddle_text::{StreamDecoder, Tokenizer};

use super::payoff::Marks;
use super::request::Request;
use super::response::{Piece, Response, Update};
use crate::engine::{Bounds, SequenceId};
use crate::error::Result;
use crate::generator::{HasLane, Lane};
use crate::outcome::{Stop, Usage};
use crate::sampler::{Mask, Sampler, Steering};
use crate::stop_strings::StopStrings;

pub(super) struct Job {
    /// Its sequence is open only while it runs.
    pub(super) lane: Lane,
    pub(super) marks: Marks,
    /// Whether it has run before.
    pub(super) has_begun: bool,
    pub(super) usage: Usage,
    pub(super) reader: UnboundedSender<Update>,
    decoder: StreamDecoder,
    stop_strings: StopStrings,
    ignores_end_of_turn: bool,
    /// Why it will end unless it ends by itself.
    cut_short: Stop,
}

impl Job {
    /// Checks everything about `request`, so that it cannot spoil a step that it shares.
    pub(super) fn new(request: Request, bounds: Bounds, tokenizer: &Tokenizer) -> Result<(Self, Response)> {
        let Request { prompt, sampling, limit, stop_strings, ignores_end_of_turn, logit_bias, logprobs, constraint } =
            request;
        bounds.check_len(0, prompt.len())?;
        bounds.check_ids(prompt.iter().copied().chain(logit_bias.iter().map(|&(token, _)| token)))?;
        let mask = constraint.map(|constraint| Mask::new(constraint, bounds.vocab));
        let mut sampler = Sampler::steered(sampling, Steering { bias: logit_bias, mask, alternatives: logprobs })?;
        sampler.start(&prompt);

        let (limit, room) = (limit.unwrap_or(usize::MAX), bounds.room_after(prompt.len()));
        let (usage, (reader, updates)) = (Usage { prompt_tokens: prompt.len(), ..Usage::default() }, unbounded());
        let job = Self {
            lane: Lane::new(SequenceId::unique(), sampler, prompt, limit.min(room)),
            marks: Marks::default(),
            has_begun: false,
            usage,
            reader,
            decoder: tokenizer.decoder(),
            stop_strings: StopStrings::new(stop_strings)?,
            ignores_end_of_turn,
            cut_short: Stop::at_the_latest(limit, room),
        };
        Ok((job, Response::new(updates, usage)))
    }

    /// Whether its response has been dropped.
    pub(super) fn is_cancelled(&self) -> bool {
        self.reader.is_closed()
    }

    /// What to tell the reader of the token that the lane has been given, or of why it has not.
    pub(super) fn report(&mut self, drawn: Result<u32>, tokenizer: &Tokenizer) -> Update {
        let token = match drawn {
            Ok(token) => token,
            Err(error) => return Update { piece: Some(Err(error)), usage: self.usage, stop: None },
        };
        self.usage.reply_tokens += 1;
        let ends_turn = !self.ignores_end_of_turn && tokenizer.is_end_of_turn(token);
        let stop = if ends_turn { Some(Stop::EndOfTurn) } else { (self.lane.left == 0).then_some(self.cut_short) };
        let settled = self.stop_strings.push(if ends_turn { "" } else { self.decoder.push(token) });
        let (text, stop) = match settled {
            (text, Some(_)) => (text, Some(Stop::StopString)),
            (text, None) if stop.is_none() => (text, None),
            (text, None) => (text + &self.stop_strings.finish() + self.decoder.finish(), stop),
        };
        let piece = Piece { token, text, logprobs: self.lane.sampler.take_logprobs() };
        Update { piece: Some(Ok(piece)), usage: self.usage, stop }
    }
}

impl HasLane for Job {
    fn lane(&self) -> &Lane {
        &self.lane
    }

    fn lane_mut(&mut self) -> &mut Lane {
        &mut self.lane
    }
}
