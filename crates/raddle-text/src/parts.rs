//! What either kind of file gives for a tokenizer.

use std::collections::BTreeMap;

use tokenizers::vocab::AddedToken;

use crate::error::Result;
use crate::pieces::{Alphabet, Piece, Pieces};
use crate::windows::Anchors;
use crate::{gguf, roles};

pub(crate) struct Parts<'a> {
    pub tables: Tables,
    /// The tokens that are found in a text before anything else.
    pub added: BTreeMap<u32, AddedToken>,
    pub alphabet: Alphabet,
    pub anchors: Anchors,
    /// The tokens with their ids, which are below `size`. Added tokens may be missing.
    pub spellings: Vec<(&'a str, u32)>,
    pub size: usize,
    /// Whether a prompt starts with BOS where the other settings do not say.
    pub adds_bos: bool,
    /// That token, where they do not name it.
    pub bos: Option<u32>,
}

impl Parts<'_> {
    pub fn pieces(&self) -> Pieces {
        let size = self.added.last_key_value().map_or(0, |(&id, _)| id as usize + 1).max(self.size);
        let mut pieces = vec![Piece::Literal(""); size];
        for &(spelling, id) in &self.spellings {
            pieces[id as usize] = Piece::Spelled(spelling);
        }
        for (&id, AddedToken { content, special, .. }) in &self.added {
            pieces[id as usize] = match self.alphabet {
                _ if *special => Piece::Literal(if roles::is_shown(content) { content } else { "" }),
                Alphabet::Bytes => Piece::Literal(content),
                // Gemma's runs of spaces are added tokens.
                Alphabet::Characters => Piece::Spelled(content),
            };
        }
        Pieces::new(self.alphabet, &pieces)
    }
}

/// The source of the tables that turn text into ids.
pub(crate) enum Tables {
    Json(tokenizers::Tokenizer),
    Gguf(Box<gguf::Encoder>),
}

impl Tables {
    pub fn for_text(&self, text: &str) -> Result<tokenizers::Tokenizer> {
        match self {
            Self::Json(tokenizer) => Ok(tokenizer.clone()),
            Self::Gguf(encoder) => encoder.for_text(text),
        }
    }

    pub fn prepare(&self) -> Result<()> {
        if let Self::Gguf(encoder) = self { encoder.full().map(drop) } else { Ok(()) }
    }

    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        match self {
            Self::Json(tokenizer) => tokenizer.token_to_id(spelling),
            Self::Gguf(encoder) => encoder.id_of(spelling),
        }
    }
}
