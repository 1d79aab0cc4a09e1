//! Text to token ids and back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use raddle_model::{TextData, TokenKind, TokenRef, Vocabulary};
use tokenizers::EncodeOptions;

use crate::decoder::StreamDecoder;
use crate::error::{Error, Result};
use crate::escape::Escaper;
use crate::pieces::{Piece, Pieces};
use crate::{gguf, json};

/// Control tokens that end a turn wherever they exist. Many files list only one of a model's ends.
const KNOWN_ENDS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];

/// What becomes of the spelling of a control token, such as `<|im_end|>`, in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlTokens {
    /// It becomes that token. For prompts whose author may shape the conversation.
    Parse,
    /// It is text like any other.
    AsText,
}

/// A model's byte-level BPE tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Arc<Pieces>,
    /// The spelling of each control token.
    controls: BTreeMap<u32, String>,
    pub(crate) escaper: Escaper,
    bos: Option<u32>,
    eos: Option<u32>,
    adds_bos: bool,
    ends: BTreeSet<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a GGUF file, with or without weights, or of a safetensors folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(&TextData::read(path)?)
    }

    /// Builds the tokenizer that a model's files describe.
    pub fn new(data: &TextData) -> Result<Self> {
        let (inner, adds_bos) = match &data.vocabulary {
            Vocabulary::Json(source) => json::build(source)?,
            Vocabulary::Gguf(vocabulary) => gguf::build(vocabulary)?,
        };
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let controls: BTreeMap<_, _> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).collect();
        let pieces = pieces(&inner, &data.vocabulary);

        let resolve = |role: &str, token: &Option<TokenRef>| match token {
            None => Ok(None),
            Some(TokenRef::Id(id)) if (*id as usize) < pieces.len() => Ok(Some(*id)),
            Some(TokenRef::Text(text)) if let Some(id) = inner.token_to_id(text) => Ok(Some(id)),
            Some(token) => Err(Error::tokenizer(format!("its {role} token, {token:?}, is not in the vocabulary"))),
        };
        let (bos, eos) = (resolve("BOS", &data.bos)?, resolve("EOS", &data.eos)?);
        let bos = bos.or(inner.get_post_processor().single().prefix.first().map(|(token, _)| token.id()));
        let known_ends = controls.iter().filter(|(_, spelling)| KNOWN_ENDS.contains(&spelling.as_str()));
        let ends = known_ends.map(|(&id, _)| id).chain(eos).chain(data.other_ends.iter().copied()).collect();
        Ok(Self {
            escaper: Escaper::new(&controls)?,
            inner,
            pieces: Arc::new(pieces),
            controls,
            bos,
            eos,
            adds_bos: data.add_bos.unwrap_or(adds_bos),
            ends,
        })
    }

    /// The ids of a text, and nothing else.
    pub fn encode(&self, text: &str, control_tokens: ControlTokens) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials()
            .with_encode_special_tokens(control_tokens == ControlTokens::AsText)
            .without_padding()
            .without_truncation();
        let mut tokens = Vec::new();
        self.inner.encode_into(text, &options, &mut tokens).map_err(Error::tokenizer)?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The ids of a text that starts a sequence: with BOS in front if the model wants it and the text lacks it.
    pub fn encode_prompt(&self, text: &str, control_tokens: ControlTokens) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, control_tokens)?;
        if let Some(bos) = self.bos.filter(|bos| self.adds_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The text of some ids, without control tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.pieces.get(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A decoder for ids that arrive one by one.
    pub fn decoder(&self) -> StreamDecoder {
        StreamDecoder::new(self.pieces.clone())
    }

    /// The number of ids. A model may have more logits than this.
    pub fn vocab_size(&self) -> usize {
        self.pieces.len()
    }

    /// The token that begins a sequence, whether or not the model wants it added.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a sequence. To stop generating, ask [`is_end_of_turn`](Self::is_end_of_turn).
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether generation stops at this token.
    pub fn is_end_of_turn(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    /// Whether this token is structure rather than text.
    pub fn is_control(&self, id: u32) -> bool {
        self.controls.contains_key(&id)
    }

    /// The text that encodes to this token when control tokens are parsed.
    pub(crate) fn spelling(&self, id: u32) -> String {
        self.controls.get(&id).cloned().unwrap_or_else(|| self.decode(&[id]))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

fn pieces(inner: &tokenizers::Tokenizer, vocabulary: &Vocabulary) -> Pieces {
    match vocabulary {
        Vocabulary::Gguf(vocabulary) => Pieces::new(vocabulary.tokens.iter().map(|(spelling, kind)| match kind {
            TokenKind::Normal => Piece::ByteLevel(spelling.clone()),
            TokenKind::UserDefined => Piece::Literal(spelling.clone()),
            TokenKind::Control | TokenKind::Unused => Piece::Silent,
        })),
        Vocabulary::Json(_) => {
            let mut by_id: BTreeMap<_, _> = inner.get_vocab(false).map(|(s, id)| (id, Piece::ByteLevel(s))).collect();
            for (id, token) in inner.get_added_vocabulary().get_added_tokens_decoder() {
                by_id.insert(id, if token.special { Piece::Silent } else { Piece::Literal(token.content) });
            }
            let ids = by_id.last_key_value().map(|(&last, _)| 0..=last).into_iter().flatten();
            Pieces::new(ids.map(|id| by_id.remove(&id).unwrap_or(Piece::Silent)))
        }
    }
}
