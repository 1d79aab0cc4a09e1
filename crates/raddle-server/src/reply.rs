//! Runs an order on the batcher, and gives its replies as they grow.

use std::mem::take;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use raddle::text::Tokenizer;
use raddle::{Batcher, Constraint, Logprobs, Request, Response, Sampling, Stop, Usage};

use crate::calls::CallFormat;
use crate::reader::{Parts, Reader};
use crate::refusal::Answered;
use crate::request::Order;

/// What one of a request's replies has gained. Added up, they are the whole reply.
#[derive(Default)]
pub(crate) struct Delta {
    /// Which reply it is.
    pub index: usize,
    pub parts: Parts,
    /// The reply's calls before these.
    pub earlier_calls: usize,
    /// `None` unless they were asked for.
    pub scores: Option<Vec<Score>>,
    pub end: Option<End>,
}

pub(crate) struct Score {
    pub token: u32,
    /// The reply's characters before this token.
    pub offset: usize,
    pub logprobs: Logprobs,
}

#[derive(Clone, Copy)]
pub(crate) struct End {
    /// OpenAI's `finish_reason`.
    pub reason: &'static str,
    pub usage: Usage,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.parts == Parts::default() && self.scores.as_ref().is_none_or(Vec::is_empty) && self.end.is_none()
    }

    pub fn append(&mut self, later: Self) {
        self.parts.reasoning += &later.parts.reasoning;
        self.parts.content += &later.parts.content;
        self.parts.calls.extend(later.parts.calls);
        if let Some(scores) = later.scores {
            self.scores.get_or_insert_default().extend(scores);
        }
        self.end = later.end;
    }
}

/// The replies to one request. Dropping it cancels them.
pub(crate) struct Replies {
    pub count: usize,
    pub deltas: BoxStream<'static, Answered<Delta>>,
}

impl Replies {
    pub fn start(order: Order, batcher: &Batcher, tokenizer: &Arc<Tokenizer>) -> Answered<Self> {
        let Order { settings, task } = order;
        let markers = Markers::new(tokenizer, task.toolbox.as_ref().map(|toolbox| toolbox.format));
        let mut replies = Vec::new();
        for (prompt, copy) in task.prompts.iter().flat_map(|prompt| (0..settings.copies).map(move |at| (prompt, at))) {
            let seed = settings.sampling.seed.map(|seed| seed.wrapping_add(copy as u64));
            let response = batcher.submit(Request {
                sampling: Sampling { seed, ..settings.sampling },
                limit: task.limit,
                ignores_end_of_turn: settings.ignores_end_of_turn,
                logit_bias: settings.logit_bias.clone(),
                logprobs: task.logprobs,
                constraint: task.guide.clone().map(|guide| Box::new(guide) as Box<dyn Constraint>),
                ..Request::new(prompt.tokens.clone())
            })?;
            replies.push(Reply {
                index: replies.len(),
                response,
                reader: Reader::new(task.thought, task.toolbox.clone(), settings.stop_strings.clone()),
                markers: markers.clone(),
                echo: prompt.echo.clone(),
                characters: 0,
                is_scored: task.logprobs.is_some(),
                pays_for_prompt: copy == 0,
            });
        }
        Ok(Self { count: replies.len(), deltas: stream::select_all(replies.into_iter().map(Reply::deltas)).boxed() })
    }
}

/// The control tokens that a format's reader must see, although they have no text.
#[derive(Clone)]
pub(crate) struct Markers(Vec<(u32, &'static str)>);

impl Markers {
    pub fn new(tokenizer: &Tokenizer, format: Option<CallFormat>) -> Self {
        let known = format.into_iter().flat_map(CallFormat::markers).filter_map(|it| Some((tokenizer.id_of(it)?, it)));
        Self(known.filter(|&(token, _)| tokenizer.bytes_of(token).is_empty()).collect())
    }

    pub fn spelling(&self, token: u32) -> &'static str {
        self.0.iter().find(|(marker, _)| *marker == token).map_or("", |(_, spelling)| spelling)
    }
}

struct Reply {
    index: usize,
    response: Response,
    reader: Reader,
    markers: Markers,
    echo: String,
    characters: usize,
    is_scored: bool,
    /// A prompt counts once, however many replies it has.
    pays_for_prompt: bool,
}

impl Reply {
    fn deltas(self) -> BoxStream<'static, Answered<Delta>> {
        let next = async |reply: Option<Self>| {
            let mut reply = reply?;
            let delta = reply.next().await;
            let goes_on = delta.as_ref().is_ok_and(|delta| delta.end.is_none());
            Some((delta, goes_on.then_some(reply)))
        };
        stream::unfold(Some(self), next).boxed()
    }

    async fn next(&mut self) -> Answered<Delta> {
        let mut delta = Delta {
            index: self.index,
            parts: Parts { content: take(&mut self.echo), ..Parts::default() },
            earlier_calls: self.reader.calls(),
            scores: self.is_scored.then(Vec::new),
            end: None,
        };
        while delta.is_empty() {
            if let Some(piece) = self.response.next_piece().await.transpose()? {
                if let Some(logprobs) = piece.logprobs.filter(|_| self.response.stop() != Some(Stop::EndOfTurn)) {
                    let score = Score { token: piece.token, offset: self.characters, logprobs };
                    delta.scores.get_or_insert_default().push(score);
                }
                self.characters += piece.text.chars().count();
                self.reader.push(&(piece.text + self.markers.spelling(piece.token)), &mut delta.parts);
            } else if self.response.stop().is_none() {
                return Err(raddle::Error::Closed.into());
            }
            if self.response.stop().is_some() || self.reader.is_done() {
                self.reader.finish(&mut delta.parts);
                delta.end = Some(self.end());
            }
        }
        Ok(delta)
    }

    fn end(&self) -> End {
        let reason = match self.response.stop() {
            Some(Stop::Limit | Stop::ContextFull) if !self.reader.is_done() => "length",
            _ if self.reader.calls() > 0 => "tool_calls",
            _ => "stop",
        };
        let mut usage = self.response.usage();
        if !self.pays_for_prompt {
            (usage.prompt_tokens, usage.cached_tokens) = (0, 0);
        }
        End { reason, usage }
    }
}
