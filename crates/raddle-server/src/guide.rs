//! Holds the tokens that are drawn to a grammar.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use raddle::text::Tokenizer;
use raddle::{Constraint, ConstraintError};

/// Compiles grammars for one vocabulary.
pub(crate) struct Guides(ParserFactory);

/// One reply's place in a grammar.
pub(crate) struct Guide(Matcher);

impl Guides {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let tokens = 0..tokenizer.vocab_size() as u32;
        let ends: Vec<_> = tokens.clone().filter(|&token| tokenizer.is_end_of_turn(token)).collect();
        let end = *ends.first().ok_or("the model has no token that ends a turn")?;
        let word = |token| match tokenizer.is_control(token) || tokenizer.is_end_of_turn(token) {
            // No text of a grammar matches a word with this mark.
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.spelling(token).as_bytes()].concat(),
            false => tokenizer.bytes_of(token).to_vec(),
        };
        let words: Vec<_> = tokens.map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&ends);
        // The model draws every token, forced ones too, so llguidance has no need to encode text as the tokenizer does.
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: String) -> Result<Guide, String> {
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(grammar)));
        // Some faults show only in the first mask.
        matcher.compute_mask().map_err(|error| reason(&error.to_string()).to_owned())?;
        Ok(Guide(matcher))
    }
}

/// An error without its place in the grammar and its advice on options, neither of which a client has.
fn reason(error: &str) -> &str {
    let line = error.lines().next().unwrap_or_default();
    let line = line.split_once("JSON schema: ").map_or(line, |(_, reason)| reason);
    line.split_once(". Enable").map_or(line, |(reason, _)| reason)
}

impl Clone for Guide {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Constraint for Guide {
    fn allow(&mut self, mask: &mut [u32]) -> Result<(), ConstraintError> {
        let allowed = self.0.compute_mask_or_eos()?;
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word = *allowed);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), ConstraintError> {
        // A grammar that has ended allows the end of the turn, but takes no more tokens.
        if self.0.is_stopped() && !self.0.is_error() { Ok(()) } else { Ok(self.0.consume_token(token)?) }
    }
}
