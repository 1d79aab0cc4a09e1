//! Guessing the next tokens, so that one step can check several.

use std::iter::repeat_n;
use std::time::Instant;

use super::ngrams::Ngrams;
use super::pace::{Bet, GUESSES, Pace, learn};
use super::tokens::TokenGenerator;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::sampler::Sampling;

const MOST_GUESSES: usize = GUESSES[GUESSES.len() - 1];

/// What a guess is taken to add to the time of a step until that is measured: to check it, and to draft it too.
const CHECK_COST: f32 = 0.1;
const DRAFT_COST: f32 = 0.25;

/// How often a draft model is taken to be right until it has shown it.
const FIRST_DRAFT_ODDS: f32 = 0.7;

/// The weight of each of its guesses in those odds, and of the first odds for each step in which it makes none.
const DRAFT_LEARNING_RATE: f32 = 0.05;
const DRAFT_FORGETTING: f32 = 1.0 / 256.0;

/// Models with one tokenizer pad their vocabularies differently, but by no more than this.
const VOCABULARY_PADDING: usize = 1024;

/// Where guesses of the next tokens come from.
///
/// One step gives the logits after each guess, and a guess stands only if it is the very token that the sampler draws
/// there. So the distribution is exact, and on the CPU, whose logits do not depend on batching, so is the text for a
/// seed. Guesses are made only while the measured times and hit rates say that they pay.
#[non_exhaustive]
pub enum Speculation<'a> {
    /// [`Ngrams`](Self::Ngrams) if the engine has only the CPU and the model allows it, and otherwise none.
    Auto,
    /// No guesses.
    Off,
    /// The tokens that followed where the text so far has ended the same way.
    Ngrams,
    /// Those, or the likeliest tokens of a smaller model with the same tokenizer, whichever promise more.
    Draft(&'a mut Engine),
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Ngrams,
    Drafter,
}

pub(super) struct Speculator<'a> {
    ngrams: Ngrams,
    ngram_pace: Pace,
    drafter: Option<Drafter<'a>>,
    /// The most guesses that the engine can check and take back.
    pub(super) most_guesses: usize,
    /// The seconds of a step without guesses.
    plain_time: Option<f32>,
    /// The tokens of the step under way: the last one given, then the guesses.
    proposal: Vec<u32>,
    source: Source,
    /// The guesses that have turned out right so far.
    confirmed: usize,
    /// When work on the step began, until it has been timed.
    begun: Option<Instant>,
}

struct Drafter<'a> {
    tokens: TokenGenerator<'a>,
    pace: Pace,
    odds: f32,
    /// The vocabulary that it has in common with the engine.
    vocab: u32,
}

impl<'a> Speculator<'a> {
    /// `None` if there is to be no speculation for that many `sequences` of `engine`.
    pub(super) fn new(speculation: Speculation<'a>, engine: &Engine, sequences: usize) -> Result<Option<Self>> {
        let most_guesses = MOST_GUESSES.min(engine.most_outputs() - 1).min(engine.most_rewind());
        let obstacle = if sequences != 1 {
            Some("it works on one sequence at a time")
        } else if engine.most_rewind() == 0 {
            Some("this model's recurrent state cannot take a wrong guess back")
        } else {
            (most_guesses == 0).then_some("a step must have room for the logits of two tokens")
        };
        let drafter = match (speculation, obstacle) {
            (Speculation::Off, _) | (Speculation::Auto, Some(_)) => return Ok(None),
            (Speculation::Auto, _) if !engine.has_only_cpu() => return Ok(None),
            (_, Some(obstacle)) => return Err(Error::Usage(format!("speculation cannot be used: {obstacle}"))),
            (Speculation::Auto | Speculation::Ngrams, None) => None,
            (Speculation::Draft(draft), None) => Some(Drafter::new(draft, engine.vocab())?),
        };
        Ok(Some(Self {
            ngrams: Ngrams::new(),
            ngram_pace: Pace::new(CHECK_COST),
            drafter,
            most_guesses,
            plain_time: None,
            proposal: Vec::with_capacity(1 + MOST_GUESSES),
            source: Source::Ngrams,
            confirmed: 0,
            begun: None,
        }))
    }

    /// Turns to a new prompt, whose step has no guesses.
    pub(super) fn start(&mut self, prompt: &[u32]) {
        self.ngrams.search(prompt);
        self.proposal.clear();
        (self.confirmed, self.begun) = (0, None);
    }

    /// The tokens for a step that gives at most `most` more: the last of `history`, and any guesses.
    pub(super) fn propose(&mut self, history: &[u32], most: usize) -> Result<&[u32]> {
        let room = if self.plain_time.is_some() { self.most_guesses.min(most - 1) } else { 0 };
        (self.source, self.confirmed, self.begun) = (Source::Ngrams, 0, Some(Instant::now()));
        self.proposal.clear();
        self.proposal.extend(history.last());
        let ngram_bet = self.ngram_pace.bet(self.ngrams.odds().take(room));
        let is_better = |bet: &Bet| ngram_bet.is_none_or(|other| bet.gain > other.gain);
        let draft_bet = self.drafter.as_mut().and_then(|drafter| drafter.bet(history, room)).filter(is_better);
        if let Some((drafter, bet)) = self.drafter.as_mut().zip(draft_bet) {
            self.source = Source::Drafter;
            drafter.draft(history, bet.guesses, &mut self.proposal)?;
        } else if let Some(bet) = ngram_bet {
            self.proposal.extend(self.ngrams.guesses(history).take(bet.guesses));
        }
        Ok(&self.proposal)
    }

    /// The guesses of the step under way that were right, which is also its row of logits for the next token.
    pub(super) fn confirmed(&self) -> usize {
        self.confirmed
    }

    /// Whether the token that `history` has just gained was the next guess.
    pub(super) fn confirms(&mut self, history: &[u32]) -> bool {
        if let Some(begun) = self.begun.take() {
            self.record(begun.elapsed().as_secs_f32());
        }
        self.ngrams.observe(history);
        let Some(guess) = self.proposal.get(1 + self.confirmed) else { return false };
        let is_right = history.last() == Some(guess);
        if let (Some(Drafter { odds, .. }), Source::Drafter) = (&mut self.drafter, self.source) {
            *odds += DRAFT_LEARNING_RATE * (f32::from(is_right) - *odds);
        }
        self.confirmed += usize::from(is_right);
        is_right
    }

    fn record(&mut self, seconds: f32) {
        let (guesses, plain_time) = (self.proposal.len() - 1, self.plain_time.get_or_insert(seconds));
        if guesses == 0 {
            learn(plain_time, seconds);
        }
        let guesses_of = |source| if source == self.source { guesses } else { 0 };
        self.ngram_pace.record(guesses_of(Source::Ngrams), seconds / *plain_time);
        if let Some(Drafter { pace, odds, .. }) = &mut self.drafter {
            pace.record(guesses_of(Source::Drafter), seconds / *plain_time);
            if self.source != Source::Drafter {
                *odds += DRAFT_FORGETTING * (FIRST_DRAFT_ODDS - *odds).max(0.0);
            }
        }
    }
}

impl<'a> Drafter<'a> {
    fn new(draft: &'a mut Engine, vocab: usize) -> Result<Self> {
        let own = draft.vocab();
        if own.abs_diff(vocab) > VOCABULARY_PADDING {
            return Err(Error::Usage(format!(
                "the draft model has a vocabulary of {own}, but the model one of {vocab}: they must share a tokenizer"
            )));
        } else if draft.most_rewind() < MOST_GUESSES {
            return Err(Error::Usage(
                "the draft model cannot take guesses back: use one without recurrent layers".into(),
            ));
        }
        let (tokens, pace) = (TokenGenerator::new(draft, &[Sampling::GREEDY])?, Pace::new(DRAFT_COST));
        Ok(Self { tokens, pace, odds: FIRST_DRAFT_ODDS, vocab: own.min(vocab) as u32 })
    }

    fn bet(&mut self, history: &[u32], room: usize) -> Option<Bet> {
        let room = room.min((self.tokens.engine().context() as usize).saturating_sub(history.len()));
        self.pace.bet(repeat_n(self.odds, room)).filter(|_| history.iter().all(|&token| token < self.vocab))
    }

    fn draft(&mut self, history: &[u32], guesses: usize, proposal: &mut Vec<u32>) -> Result<()> {
        self.tokens.start(&[history], guesses)?;
        while let Some(&[token]) = self.tokens.next_round()? {
            proposal.push(token.min(self.vocab - 1));
        }
        Ok(())
    }
}
