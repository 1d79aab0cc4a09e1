//! Encodes a long text a window at a time, to the ids of the whole.
//!
//! Merging an endless word at once outgrows the processor's caches, and a text that is too long shows only at its end.
//! So windows overlap by a bridge, which is also encoded alone. A row of tokens is BPE's own if each two neighbours are,
//! so where the bridge agrees with both windows, one can take over from the other. A bridge begins and ends at an
//! anchor, where the rule for words decides in the same way whatever lies further off.

use crate::error::{Error, Result};

const WINDOW_BYTES: usize = 64 << 10;

/// Several times the longest tokens, which is about as far as a cut changes any.
const BRIDGE_BYTES: usize = 1024;

/// The length of an anchor: more than follows the apostrophe of `'ll`.
const ANCHOR_LETTERS: usize = 3;

/// In a text that repeats itself, only some starts bring a bridge into step with the window before it.
const MAX_STARTS: usize = 64;

/// What an anchor may be made of. Digits are cut by their count, and white space by what ends it.
#[derive(Clone, Copy)]
pub(crate) enum Anchors {
    AnyOther,
    /// Where a change of case ends a word, a run of any other letters is cut by what lies at its ends.
    LowerCase,
}

impl Anchors {
    /// For a rule whose text has this pattern.
    pub fn of(pattern: &str) -> Self {
        if pattern.contains("{Lu}") { Self::LowerCase } else { Self::AnyOther }
    }

    fn admits(self, letter: char) -> bool {
        !letter.is_whitespace() && !letter.is_numeric() && (matches!(self, Self::AnyOther) || letter.is_lowercase())
    }

    /// Where each one within a bridge's length of `from` begins and ends.
    fn near(self, text: &str, from: usize) -> impl Iterator<Item = (usize, usize)> {
        let near = &text[from..text.floor_char_boundary(from + BRIDGE_BYTES)];
        near.char_indices().filter_map(move |(at, _)| {
            let mut letters = near[at..].char_indices().take_while(|&(_, letter)| self.admits(letter));
            let (last, letter) = letters.nth(ANCHOR_LETTERS - 1)?;
            Some((from + at, from + at + last + letter.len_utf8()))
        })
    }
}

#[derive(Default)]
struct Bridge {
    start: usize,
    ids: Vec<u32>,
}

/// What `encode` would give for all of `text`. It may fail instead if that is more than `most` ids.
pub(crate) fn encode(
    text: &str,
    most: usize,
    anchors: Anchors,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let (mut ids, mut bridge, mut width) = (Vec::new(), Bridge::default(), WINDOW_BYTES);
    loop {
        let target = text.floor_char_boundary(bridge.start.saturating_add(width));
        let anchor = anchors.near(text, target).next();
        let end = anchor.map_or(target, |(_, end)| end);
        let window = encode(&text[bridge.start..end])?;
        let Some(shared) = agreement(bridge.ids.iter(), window.iter()) else { return encode(text) };
        let (kept, added) = (ids.len() + shared - bridge.ids.len(), &window[shared..]);

        let mut next = None;
        if end < text.len() {
            if kept + added.len() > most.saturating_add(BRIDGE_BYTES) {
                return Err(Error::TooManyTokens { most });
            }
            next = anchor.map(|_| find_bridge(&text[..end], added, anchors, &encode)).transpose()?.flatten();
            if next.is_none() {
                width = if text.len() > most { width.saturating_mul(4) } else { usize::MAX };
                continue;
            }
        }
        ids.truncate(kept);
        ids.extend_from_slice(added);
        let Some(next) = next else { return Ok(ids) };
        (bridge, width) = (next, WINDOW_BYTES);
    }
}

/// A bridge at the end of `text` that ends as `ids` do.
fn find_bridge(
    text: &str,
    ids: &[u32],
    anchors: Anchors,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Option<Bridge>> {
    for (start, _) in anchors.near(text, text.floor_char_boundary(text.len() - 2 * BRIDGE_BYTES)).take(MAX_STARTS) {
        let own = encode(&text[start..])?;
        if !own.is_empty() && own.len() <= ids.len() && agreement(own.iter().rev(), ids.iter().rev()).is_some() {
            return Ok(Some(Bridge { start, ids: own }));
        }
    }
    Ok(None)
}

/// How many ids a bridge begins with that a window does too, if that is three in four.
fn agreement<'a>(
    bridge: impl ExactSizeIterator<Item = &'a u32>,
    window: impl Iterator<Item = &'a u32>,
) -> Option<usize> {
    let all = bridge.len();
    Some(bridge.zip(window).take_while(|(ours, theirs)| ours == theirs).count()).filter(|shared| 4 * shared >= 3 * all)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use fastrand::Rng;

    use super::*;
    use crate::{ControlTokens, Tokenizer};

    const BYTES: usize = 3 * WINDOW_BYTES;

    /// Runs of each of `parts`, of up to `most` copies.
    fn text(rng: &mut Rng, parts: &[&str], most: usize) -> String {
        let mut text = String::new();
        while text.len() < BYTES {
            text += &parts[rng.usize(..parts.len())].repeat(rng.usize(1..=most));
        }
        text
    }

    fn tokenizer(name: &str) -> Tokenizer {
        Tokenizer::open(format!("{}/../../tests/data/text/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn windows_give_the_ids_of_the_whole() {
        let words = ["the", "t", "e", "in", "l", "é", "ж"];
        let mixed =
            ["the", "ll", "e", "'", " ", "\n", "7", "A", "中", "/", "e\u{301}", "<|im_end|>", "</s>", "<think>"];
        let rng = &mut Rng::with_seed(0);
        let [word, letter, pair] = [text(rng, &words, 1), text(rng, &["l"], 1), text(rng, &["the"], 1)];
        let others = [1, 3, 40, 900].map(|most| text(rng, &mixed, most));
        let caseless = [text(rng, &["中", "T", "HE", "-", "'", "\u{301}"], 3), text(rng, &["=", "/", "\n", "S"], 3000)];
        for name in ["", "pieces", "smollm.gguf", "llama-bpe.gguf", "tekken.gguf", "llama.gguf", "gemma4.gguf"] {
            let (tokenizer, widest) = (tokenizer(name), Cell::new(0));
            let anchors = tokenizer.anchors;
            let whole = |text: &str| {
                widest.set(widest.get().max(text.len()));
                tokenizer.encode_at_once(&tokenizer.tables.for_text(&word)?, text, ControlTokens::Parse)
            };
            for (case, text) in [&word, &letter, &pair].into_iter().chain(&others).chain(&caseless).enumerate() {
                widest.set(0);
                let found = encode(text, usize::MAX, anchors, whole).unwrap();
                assert!(case > 3 || widest.get() < 2 * WINDOW_BYTES, "{name}, {case}: no bridge was found");
                assert!(found == whole(text).unwrap(), "{name}, {case}");
                assert!(encode(text, found.len(), anchors, whole).is_ok_and(|ids| ids == found), "{name}, {case}");
            }
        }
    }

    #[test]
    fn a_text_that_is_too_long_is_not_read_to_its_end() {
        for part in ["a", "A", " ", "中", "a b"] {
            let read = Cell::new(0);
            let bytes = |text: &str| {
                read.set(read.get() + text.len());
                Ok(text.bytes().map(u32::from).collect())
            };
            let outcome = encode(&part.repeat(4 << 20), 100_000, Anchors::LowerCase, bytes);
            assert!(matches!(outcome, Err(Error::TooManyTokens { most: 100_000 })), "{part:?}");
            assert!(read.get() < 400_000, "{} bytes of {part:?}", read.get());
        }
    }
}
