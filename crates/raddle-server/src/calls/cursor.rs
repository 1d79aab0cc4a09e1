//! Steps through a text in which white space between the parts means nothing.

use serde::de::DeserializeOwned;

/// A step that fails leaves the text as it was.
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether a step has failed only because the text ended within a value.
    pub has_run_out: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, has_run_out: false }
    }

    pub fn expect(&mut self, literal: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(literal)?;
        Some(())
    }

    pub fn skips(&mut self, literal: &str) -> bool {
        self.expect(literal).is_some()
    }

    /// The text before the next `end`, which is passed too.
    pub fn until(&mut self, end: &str) -> Option<&'a str> {
        self.until_followed(end, |_| true)
    }

    /// The same for the first `end` that has the right text after it.
    pub fn until_followed(&mut self, end: &str, is_right: impl Fn(&str) -> bool) -> Option<&'a str> {
        let text = self.rest;
        let found =
            text.match_indices(end).map(|(at, _)| (&text[..at], &text[at + end.len()..])).find(|it| is_right(it.1));
        self.has_run_out |= found.is_none();
        let (before, after) = found?;
        self.rest = after;
        Some(before)
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = values.next()?.inspect_err(|error| self.has_run_out |= error.is_eof()).ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(value)
    }

    /// Items with commas between them, and then `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.skips(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Some(items)
    }
}
