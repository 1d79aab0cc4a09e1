//! Carries text through a template so that no part of it can come out as a control token.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::{Map, Value};
use tokenizers::vocab::AddedToken;

use crate::error::{Error, Result};

/// A code point that Unicode reserves for a program's internal use. Six hex digits follow it.
const ESCAPE: char = '\u{fdd0}';
const DIGITS: usize = 6;

/// What templates look for in messages, to drop old thoughts and to tell tools from users.
const MARKUP: [&str; 4] = ["<think>", "</think>", "<tool_response>", "</tool_response>"];

/// Hides one character of every control token, wherever that character occurs. Hiding only whole tokens would not do:
/// a template can join two texts, or cut something out of one.
pub(crate) struct Escaper {
    hidden: BTreeSet<char>,
    /// The markup that stays as it is, since no control token can start with it.
    spared: Vec<&'static str>,
    spellings: AhoCorasick,
    ids: Vec<u32>,
}

/// A stretch of a template's output.
pub(crate) enum Segment {
    Control(u32),
    Text(String),
}

impl Escaper {
    pub fn new(controls: &BTreeMap<u32, AddedToken>) -> Result<Self> {
        let spellings = || controls.values().map(|token| token.content.as_str());
        // Hiding a letter would garble the names of roles and of fields.
        let to_hide = |spelling: &str| spelling.chars().find(char::is_ascii_punctuation).or(spelling.chars().next());
        let is_harmless = |markup: &&str| spellings().all(|it| !it.contains(markup) && !markup.contains(it));
        let matcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings());
        Ok(Self {
            hidden: spellings().filter_map(to_hide).chain([ESCAPE]).collect(),
            spared: MARKUP.into_iter().filter(is_harmless).collect(),
            spellings: matcher.map_err(Error::tokenizer)?,
            ids: controls.keys().copied().collect(),
        })
    }

    /// Escapes every text and every key, at any depth.
    pub fn escape_all(&self, object: &Map<String, Value>) -> Map<String, Value> {
        object.iter().map(|(key, value)| (self.escape(key), self.escape_value(value))).collect()
    }

    fn escape_value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_value(item)).collect(),
            Value::Object(object) => self.escape_all(object).into(),
            other => other.clone(),
        }
    }

    fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if self.hidden.contains(&character) && !self.spared.iter().any(|markup| text[at..].starts_with(markup)) {
                escaped += &format!("{ESCAPE}{:0DIGITS$x}", u32::from(character));
            } else {
                escaped.push(character);
            }
        }
        escaped
    }

    /// Cuts at the control tokens that were never escaped, and restores the text between them.
    pub fn split(&self, output: &str, controls: &BTreeMap<u32, AddedToken>) -> Vec<Segment> {
        let mut segments = Vec::new();
        let mut rest = output;
        while let Some(found) = self.spellings.find(rest) {
            let (id, before, after) = (self.ids[found.pattern()], &rest[..found.start()], &rest[found.end()..]);
            let AddedToken { lstrip, rstrip, .. } = controls[&id];
            let before = if lstrip { before.trim_end() } else { before };
            segments.extend([Segment::Text(unescape(before)), Segment::Control(id)]);
            rest = if rstrip { after.trim_start() } else { after };
        }
        segments.push(Segment::Text(unescape(rest)));
        segments
    }
}

fn unescape(escaped: &str) -> String {
    let mut parts = escaped.split(ESCAPE);
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (digits, rest) = part.split_at_checked(DIGITS).unwrap_or(("", part));
        text.extend(u32::from_str_radix(digits, 16).ok().and_then(char::from_u32));
        text.push_str(rest);
    }
    text
}
