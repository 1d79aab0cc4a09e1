//! The settings under an architecture's prefix. Any of them may change the arithmetic, so each must be read.

use std::collections::BTreeSet;

use super::Gguf;
use super::value::{FromValue, PerLayer};
use crate::error::ErrorKind;
use crate::family::Family;

pub(super) struct Settings<'a> {
    gguf: &'a Gguf,
    pub family: Family,
    unread: BTreeSet<&'a str>,
}

impl<'a> Settings<'a> {
    pub fn new(gguf: &'a Gguf, family: Family) -> Self {
        let is_ours = |key: &&str| key.split_once('.').is_some_and(|(prefix, _)| prefix == family.name());
        Self { gguf, family, unread: gguf.metadata.keys().map(String::as_str).filter(is_ours).collect() }
    }

    pub fn get<T: FromValue>(&mut self, name: &str) -> Result<Option<T>, ErrorKind> {
        self.gguf.get(&self.read(name))
    }

    pub fn require<T: FromValue>(&mut self, name: &str) -> Result<T, ErrorKind> {
        self.gguf.require(&self.read(name))
    }

    /// The value for `layers` of a setting that may have one for each layer, but the same for all of these.
    pub fn uniform(&mut self, name: &str, layers: impl Iterator<Item = usize>) -> Result<Option<u32>, ErrorKind> {
        let Some(setting) = self.get::<PerLayer>(name)? else { return Ok(None) };
        let mut values = layers.map(|layer| setting.of(layer));
        let Some(first) = values.next() else { return Ok(None) };
        if first.is_some() && values.all(|value| value == first) { Ok(first) } else { Err(self.refusal(name)) }
    }

    /// Accepts a setting only with a value at which it changes nothing.
    pub fn allow<T: FromValue>(&mut self, name: &str, is_neutral: impl Fn(T) -> bool) -> Result<(), ErrorKind> {
        if self.get(name)?.is_none_or(is_neutral) { Ok(()) } else { Err(self.refusal(name)) }
    }

    /// The error for a setting that is present.
    pub fn refusal(&mut self, name: &str) -> ErrorKind {
        let key = self.read(name);
        ErrorKind::unsupported(&key, self.gguf.show(&key))
    }

    /// Fails if a setting is left.
    pub fn finish(self) -> Result<(), ErrorKind> {
        self.unread.first().map_or(Ok(()), |key| Err(ErrorKind::unsupported(key, self.gguf.show(key))))
    }

    /// Marks a setting as read, and gives its full key.
    fn read(&mut self, name: &str) -> String {
        let key = format!("{}.{name}", self.family.name());
        self.unread.remove(key.as_str());
        key
    }
}
