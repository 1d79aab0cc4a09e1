//! Carries text through a template so that no part of it can come out as a control token.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::{AhoCorasick, MatchKind};

use crate::error::{Error, Result};

/// A code point that Unicode reserves for a program's internal use. Six hex digits follow it.
const ESCAPE: char = '\u{fdd0}';
const DIGITS: usize = 6;

/// Hides every character with which a control token starts. Hiding only whole tokens would not do: a template can
/// join two texts, or cut something out of one.
pub(crate) struct Escaper {
    hidden: BTreeSet<char>,
    spellings: AhoCorasick,
    ids: Vec<u32>,
}

/// A stretch of a template's output.
pub(crate) enum Segment {
    Control(u32),
    Text(String),
}

impl Escaper {
    pub fn new(controls: &BTreeMap<u32, String>) -> Result<Self> {
        let spellings = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(controls.values());
        Ok(Self {
            hidden: controls.values().filter_map(|spelling| spelling.chars().next()).chain([ESCAPE]).collect(),
            spellings: spellings.map_err(Error::tokenizer)?,
            ids: controls.keys().copied().collect(),
        })
    }

    pub fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for character in text.chars() {
            if self.hidden.contains(&character) {
                escaped += &format!("{ESCAPE}{:0DIGITS$x}", u32::from(character));
            } else {
                escaped.push(character);
            }
        }
        escaped
    }

    /// Cuts at the control tokens that were never escaped, and restores the text between them.
    pub fn split(&self, output: &str) -> Vec<Segment> {
        let mut segments = Vec::new();
        let mut start = 0;
        for found in self.spellings.find_iter(output) {
            segments.push(Segment::Text(unescape(&output[start..found.start()])));
            segments.push(Segment::Control(self.ids[found.pattern()]));
            start = found.end();
        }
        segments.push(Segment::Text(unescape(&output[start..])));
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
