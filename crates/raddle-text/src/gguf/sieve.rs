//! Rules out the tokens that cannot occur in a text.

use crate::pieces::{Alphabet, SPACE, lone_byte};

const SLOT_BITS: u32 = 18;
const LETTER_BITS: u32 = 21;
const RUN_LETTERS: u32 = 3;

/// The runs of up to three letters in a text, hashed. It lets through every part of the text, and with a merge its
/// three tokens.
pub(super) struct Sieve(Vec<bool>);

impl Sieve {
    pub fn of(text: &str, alphabet: Alphabet) -> Self {
        let mut seen = vec![false; 1 << SLOT_BITS];
        for run in runs(alphabet.spell(text).chars()) {
            (1..=RUN_LETTERS).for_each(|letters| seen[slot(last(letters, run))] = true);
        }
        Self(seen)
    }

    /// Takes a token, or a merge as GGUF writes it.
    pub fn passes(&self, spelling: &str) -> bool {
        // A space before the text may be SentencePiece's own.
        let letters = spelling.strip_prefix(SPACE).unwrap_or(spelling).chars().filter(|&letter| letter != ' ');
        // `tokenizers` wants a token for every byte, which is spelled in two bytes at most, or by its number.
        spelling.len() <= 2 || runs(letters).all(|run| self.0[slot(run)]) || lone_byte(spelling).is_some()
    }
}

/// Each letter, in the low bits, with those just before it.
fn runs(letters: impl Iterator<Item = char>) -> impl Iterator<Item = u64> {
    letters.scan(0, |run, letter| {
        *run = last(RUN_LETTERS, *run << LETTER_BITS | u64::from(letter));
        Some(*run)
    })
}

fn last(letters: u32, run: u64) -> u64 {
    run & ((1 << (letters * LETTER_BITS)) - 1)
}

/// Fibonacci hashing.
fn slot(run: u64) -> usize {
    (run.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS)) as usize
}
