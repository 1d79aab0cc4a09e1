//! Reads a JSON object so that no field can go unnoticed.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::refusal::{Answered, Refusal};

/// The fields that have not been read yet. One that is null counts as absent.
pub(crate) struct Fields {
    /// The object's place in the request, with a final dot.
    place: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub fn new(place: String, mut object: Map<String, Value>) -> Self {
        object.retain(|_, value| !value.is_null());
        Self { place, unread: object }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.place)
    }

    pub fn invalid(&self, name: &str, reason: impl Display) -> Refusal {
        Refusal::invalid(&self.path(name), reason)
    }

    pub fn unsupported(&self, name: &str, reason: impl Display) -> Refusal {
        Refusal::unsupported(&self.path(name), reason)
    }

    pub fn is_text(&self, name: &str) -> bool {
        self.unread.get(name).is_some_and(Value::is_string)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Answered<Option<T>> {
        self.unread.remove(name).map(serde_json::from_value).transpose().map_err(|error| self.invalid(name, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Answered<T> {
        serde_json::from_value(self.require_value(name)?).map_err(|error| self.invalid(name, error))
    }

    /// Unlike [`require`](Self::require), it does not build the value anew.
    pub fn require_value(&mut self, name: &str) -> Answered<Value> {
        self.unread.remove(name).ok_or_else(|| self.invalid(name, "it is required"))
    }

    pub fn flag(&mut self, name: &str) -> Answered<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Answered<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self.invalid(name, format!("expected {} to {}, found {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// The one of a field's two names under which to read it.
    pub fn either<'a>(&mut self, name: &'a str, other: &'a str) -> Answered<&'a str> {
        let Some(own) = self.unread.get(name).cloned() else { return Ok(other) };
        match self.unread.remove(other) {
            Some(value) if value != own => Err(self.invalid(other, format!("it contradicts {name}"))),
            _ => Ok(name),
        }
    }

    pub fn object(&mut self, name: &str) -> Answered<Option<Self>> {
        Ok(self.take(name)?.map(|object| Self::new(self.path(name) + ".", object)))
    }

    pub fn require_object(&mut self, name: &str) -> Answered<Self> {
        Ok(Self::new(self.path(name) + ".", self.require(name)?))
    }

    pub fn objects(&mut self, name: &str) -> Answered<Vec<Self>> {
        let objects: Vec<_> = self.take(name)?.unwrap_or_default();
        let place = |index| format!("{}[{index}].", self.path(name));
        Ok(objects.into_iter().enumerate().map(|(index, object)| Self::new(place(index), object)).collect())
    }

    /// Passes over fields that cannot change the answer.
    pub fn skip(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses a field unless it has the value that stands for what is done anyway.
    pub fn only(&mut self, name: &str, neutral: impl Into<Value>) -> Answered<()> {
        let neutral = neutral.into();
        match self.unread.remove(name) {
            Some(value) if value != neutral => Err(self.unsupported(name, format!("only {neutral} is supported"))),
            _ => Ok(()),
        }
    }

    /// Refuses whatever has not been read.
    pub fn finish(self) -> Answered<()> {
        match self.unread.keys().next() {
            Some(name) => Err(self.unsupported(name, "this server does not support it: leave it out")),
            None => Ok(()),
        }
    }
}
