//! Turns SentencePiece's scores into the merges of BPE.
//!
//! SentencePiece joins the two neighbours whose joint spelling has the best score. Wherever a token comes about, no
//! join has crossed its edges, so it comes about just as it does when it stands alone. One merge for each token, the
//! last of those joins, therefore gives the same ids as all the ways to cut it in two, in much smaller tables.

use std::collections::HashMap;

use foldhash::fast::RandomState;
use raddle_model::{GgufVocabulary, TokenKind};
use tokenizers::models::bpe::Merges;

use crate::error::{Error, Result};

/// Real tokens have at most 16 characters or so. The limit bounds the time spent on a false one.
const MAX_TOKEN_BYTES: usize = 1024;

pub(super) fn check(vocabulary: &GgufVocabulary) -> Result<()> {
    let GgufVocabulary { tokens, scores, .. } = vocabulary;
    if scores.len() != tokens.len() {
        return Err(Error::tokenizer(format!("{} tokens have {} scores", tokens.len(), scores.len())));
    }
    if let Some(id) = tokens.iter().position(|(spelling, _)| spelling.len() > MAX_TOKEN_BYTES) {
        return Err(Error::tokenizer(format!("token {id} is longer than {MAX_TOKEN_BYTES} bytes")));
    }
    Ok(())
}

/// The merges among some tokens of a checked vocabulary, best first.
pub(super) fn merges(vocabulary: &GgufVocabulary, tokens: &[(&str, u32)]) -> Merges {
    let texts = tokens.iter().filter(|&&(_, id)| vocabulary.tokens[id as usize].1 != TokenKind::Control);
    let mut texts: Vec<_> = texts.map(|&(spelling, id)| (spelling, vocabulary.scores[id as usize])).collect();
    let mut joiner = Joiner { scores: texts.iter().copied().collect(), symbols: Vec::new() };

    // Among equal scores the leftmost pair wins, so a run of spaces grows from its left end: the longer token first.
    texts.sort_by(|(a, a_score), (b, b_score)| b_score.total_cmp(a_score).then(b.len().cmp(&a.len())));
    let halves = texts.into_iter().filter_map(|(token, _)| joiner.last_join(token));
    halves.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}

struct Joiner<'a> {
    scores: HashMap<&'a str, f32, RandomState>,
    symbols: Vec<Symbol>,
}

struct Symbol {
    start: usize,
    /// The score of this symbol joined with the next, if that is a token.
    joined: Option<f32>,
}

impl Joiner<'_> {
    /// The two tokens that SentencePiece joins last on its way to `token`, if it gets there.
    fn last_join<'t>(&mut self, token: &'t str) -> Option<(&'t str, &'t str)> {
        self.symbols.clear();
        self.symbols.extend(token.char_indices().map(|(start, _)| Symbol { start, joined: None }));
        (0..self.symbols.len()).for_each(|at| self.score(token, at));
        while self.symbols.len() > 2 {
            let pairs = self.symbols.iter().enumerate().filter_map(|(at, symbol)| Some((at, symbol.joined?)));
            let (at, _) = pairs.reduce(|best, pair| if pair.1 > best.1 { pair } else { best })?;
            self.symbols.remove(at + 1);
            (at.saturating_sub(1)..=at).for_each(|at| self.score(token, at));
        }
        let (left, right) = token.split_at(self.symbols.get(1)?.start);
        (self.scores.contains_key(left) && self.scores.contains_key(right)).then_some((left, right))
    }

    fn score(&mut self, token: &str, at: usize) {
        let end = self.symbols.get(at + 2).map_or(token.len(), |symbol| symbol.start);
        let pair = (at + 1 < self.symbols.len()).then(|| &token[self.symbols[at].start..end]);
        self.symbols[at].joined = pair.and_then(|pair| self.scores.get(pair).copied());
    }
}
