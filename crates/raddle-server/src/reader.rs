//! Takes a reply apart as it arrives: reasoning, then the answer and its calls.

use std::mem::take;
use std::sync::Arc;

use raddle::StopStrings;

use crate::calls::{Call, CallFormat, Reading, Toolbox};
use crate::dialect::{Thought, ThoughtMarks};

/// A reply, or a stretch of one.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

/// The parts that it gives add up to the same however the text is cut.
pub(crate) struct Reader {
    state: State,
    toolbox: Option<Arc<Toolbox>>,
    /// They end the content alone: reasoning and arguments are not the client's to cut.
    stops: StopStrings,
    margin: Margin,
    calls: usize,
}

enum State {
    /// Too little has come to tell whether it opens a thought.
    Start {
        marks: ThoughtMarks,
        held: String,
    },
    Thought(Scanner),
    /// Too little has come to tell whether the whole answer is a call.
    AnswerStart {
        held: String,
    },
    Answer(Scanner),
    Call {
        held: String,
        closer: Scanner,
    },
    /// A stop string has come, or the only call that is wanted.
    Done,
}

/// Drops the white space on both sides of markup, and no other.
#[derive(Default)]
struct Margin {
    held: String,
    is_after_markup: bool,
}

impl Margin {
    const AFTER_MARKUP: Self = Self { held: String::new(), is_after_markup: true };

    fn pass(&mut self, text: &str) -> String {
        let text = if self.is_after_markup { text.trim_start() } else { text };
        self.is_after_markup &= text.is_empty();
        let (words, space) = text.split_at(text.trim_end().len());
        let passed = if words.is_empty() { String::new() } else { take(&mut self.held) + words };
        self.held += space;
        passed
    }
}

/// Looks for one marker, or for none.
struct Scanner {
    marker: &'static str,
    search: StopStrings,
}

impl Scanner {
    fn new(marker: Option<&'static str>) -> Self {
        let search = marker.and_then(|marker| StopStrings::new(vec![marker.to_owned()]).ok());
        Self { marker: marker.unwrap_or_default(), search: search.unwrap_or_default() }
    }

    /// What is known to come before the marker, and what follows it once it has come.
    fn push(&mut self, text: &str) -> (String, Option<String>) {
        let (before, found) = self.search.push(text);
        (before, found.map(|mut found| found.split_off(self.marker.len())))
    }
}

impl Reader {
    pub fn new(thought: Thought, toolbox: Option<Arc<Toolbox>>, stops: StopStrings) -> Self {
        let mut reader = Self { state: State::Done, toolbox, stops, margin: Margin::default(), calls: 0 };
        match thought {
            Thought::Absent => reader.state = reader.answer(),
            Thought::Possible(marks) => reader.state = State::Start { marks, held: String::new() },
            Thought::Open(marks) => reader.after_markup(State::Thought(Scanner::new(Some(marks.closer)))),
        }
        reader
    }

    /// Whether the reply has ended before the model has.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// How many calls it has given.
    pub fn calls(&self) -> usize {
        self.calls
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        let mut rest = self.step(text, parts);
        while let Some(text) = rest {
            rest = self.step(&text, parts);
        }
    }

    /// Gives whatever was held back. Calls that cannot be read become content, so that nothing is lost.
    pub fn finish(&mut self, parts: &mut Parts) {
        let rest = match &mut self.state {
            State::Start { held, .. } => {
                let held = take(held);
                self.state = self.answer();
                self.push(&held, parts);
                return self.finish(parts);
            }
            State::Thought(closer) => return parts.reasoning += &self.margin.pass(&closer.search.finish()),
            State::AnswerStart { held } => take(held),
            State::Answer(opener) => opener.search.finish(),
            State::Call { held, closer } => {
                let text = take(held) + &closer.search.finish();
                match self.parse(&text) {
                    Reading::Calls(calls, rest) => {
                        self.give_calls(calls, parts);
                        rest.to_owned()
                    }
                    _ => [self.opener(), &text].concat(),
                }
            }
            State::Done => return,
        };
        let rest = self.margin.pass(&rest) + &take(&mut self.margin.held);
        self.give_content(&rest, parts);
        if !self.is_done() {
            parts.content += &self.stops.finish();
        }
    }

    /// Reads until the state changes, and then gives what is left of the text.
    fn step(&mut self, text: &str, parts: &mut Parts) -> Option<String> {
        match &mut self.state {
            State::Start { marks, held } => {
                *held += text;
                let opener = [marks.opener, marks.label].concat();
                if let Some(rest) = held.trim_start().strip_prefix(&opener) {
                    let (rest, thought) = (rest.to_owned(), State::Thought(Scanner::new(Some(marks.closer))));
                    self.after_markup(thought);
                    return Some(rest);
                }
                let rest = (!opener.starts_with(held.trim_start())).then(|| take(held))?;
                self.state = self.answer();
                Some(rest)
            }
            State::Thought(closer) => {
                let (before, rest) = closer.push(text);
                parts.reasoning += &self.margin.pass(&before);
                rest.inspect(|_| self.after_markup(self.answer()))
            }
            State::AnswerStart { held } => {
                *held += text;
                let is_call = held.trim_start().chars().next()? == '{';
                let rest = take(held);
                self.state = if is_call { self.call() } else { State::Answer(Scanner::new(None)) };
                Some(rest)
            }
            State::Answer(opener) => {
                let (before, rest) = opener.push(text);
                let mut content = self.margin.pass(&before);
                if self.toolbox.is_none() {
                    content += &take(&mut self.margin.held);
                }
                self.give_content(&content, parts);
                rest.filter(|_| !self.is_done()).inspect(|_| self.state = self.call())
            }
            State::Call { held, closer } => {
                let (before, rest) = closer.push(text);
                *held += &before;
                let (rest, mut held) = (rest?, take(held));
                let closer = self.format().and_then(CallFormat::closer);
                held.extend(closer);
                match self.parse(&held) {
                    Reading::Calls(calls, _) => self.give_calls(calls, parts),
                    Reading::Unfinished => self.state = State::Call { held, closer: Scanner::new(closer) },
                    Reading::Text { rest: unread } => {
                        self.state = self.answer();
                        let content = self.margin.pass(&[self.opener(), &held[..held.len() - unread.len()]].concat());
                        self.give_content(&content, parts);
                        return Some([unread, &rest].concat());
                    }
                }
                Some(rest)
            }
            State::Done => None,
        }
    }

    fn parse<'a>(&self, text: &'a str) -> Reading<'a> {
        self.toolbox.as_ref().map_or(Reading::Text { rest: text }, |toolbox| toolbox.format.parse(text, &toolbox.tools))
    }

    fn give_calls(&mut self, mut calls: Vec<Call>, parts: &mut Parts) {
        parts.content += &self.stops.finish();
        self.after_markup(self.answer());
        if self.toolbox.as_ref().is_some_and(|toolbox| !toolbox.is_parallel) {
            calls.truncate(1);
            self.state = State::Done;
        }
        self.calls += calls.len();
        parts.calls.append(&mut calls);
    }

    fn give_content(&mut self, text: &str, parts: &mut Parts) {
        if !self.is_done() {
            let (before, rest) = self.stops.push(text);
            parts.content += &before;
            if rest.is_some() {
                self.state = State::Done;
            }
        }
    }

    fn after_markup(&mut self, state: State) {
        (self.state, self.margin) = (state, Margin::AFTER_MARKUP);
    }

    fn format(&self) -> Option<CallFormat> {
        self.toolbox.as_ref().map(|toolbox| toolbox.format)
    }

    fn opener(&self) -> &'static str {
        self.format().and_then(CallFormat::opener).unwrap_or_default()
    }

    fn answer(&self) -> State {
        match self.format().map(CallFormat::opener) {
            Some(None) => State::AnswerStart { held: String::new() },
            opener => State::Answer(Scanner::new(opener.flatten())),
        }
    }

    fn call(&self) -> State {
        State::Call { held: String::new(), closer: Scanner::new(self.format().and_then(CallFormat::closer)) }
    }
}
