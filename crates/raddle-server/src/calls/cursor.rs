//! Steps through a text in which white space between the parts means nothing.

use serde::de::DeserializeOwned;

/// What is left of the text. A step that fails leaves it as it was.
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn expect(&mut self, literal: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(literal)?;
        Some(())
    }

    pub fn skips(&mut self, literal: &str) -> bool {
        self.expect(literal).is_some()
    }

    /// The text before the next `end`, which is passed too.
    pub fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, after) = self.0.split_once(end)?;
        self.0 = after;
        Some(before)
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next()?.ok()?;
        self.0 = &self.0[values.byte_offset()..];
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
