//! Text to token ids and back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use raddle_model::{TextData, TokenRef, Vocabulary};
use tokenizers::EncodeOptions;
use tokenizers::vocab::AddedToken;

use crate::decoder::StreamDecoder;
use crate::error::{Error, Result};
use crate::escape::Escaper;
use crate::parts::{Parts, Tables};
use crate::pieces::Pieces;
use crate::windows::{self, Anchors};
use crate::{gguf, json, roles};

/// What becomes of the spelling of a control token, such as `<|im_end|>`, in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlTokens {
    /// It becomes that token. For prompts whose author may shape the conversation.
    Parse,
    /// It is text like any other.
    AsText,
}

/// A model's tokenizer: byte-level BPE, or SentencePiece's BPE.
pub struct Tokenizer {
    pub(crate) tables: Tables,
    pub(crate) anchors: Anchors,
    pieces: Arc<Pieces>,
    pub(crate) controls: BTreeMap<u32, AddedToken>,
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
        match &data.vocabulary {
            Vocabulary::Json(source) => Self::assemble(json::build(&json::parse(source)?)?, data),
            Vocabulary::Gguf(vocabulary) => Self::assemble(gguf::build(vocabulary)?, data),
        }
    }

    fn assemble(parts: Parts<'_>, data: &TextData) -> Result<Self> {
        if parts.spellings.is_empty() {
            return Err(Error::tokenizer("it has no tokens"));
        }
        let (pieces, Parts { tables, anchors, added: mut controls, adds_bos, bos: own_bos, .. }) =
            (parts.pieces(), parts);
        controls.retain(|_, token| token.special);

        let resolve = |role: &str, token: &Option<TokenRef>| match token {
            None => Ok(None),
            Some(TokenRef::Id(id)) if (*id as usize) < pieces.len() => Ok(Some(*id)),
            Some(TokenRef::Text(text)) if let Some(id) = tables.id_of(text) => Ok(Some(id)),
            Some(token) => Err(Error::tokenizer(format!("its {role} token, {token:?}, is not in the vocabulary"))),
        };
        let (bos, eos) = (resolve("BOS", &data.bos)?.or(own_bos), resolve("EOS", &data.eos)?);
        let end = roles::sequence_end(controls.values().map(|token| token.content.as_str()));
        let is_end = |spelling: &str| roles::is_end(spelling) || Some(spelling) == end;
        let known_ends = controls.iter().filter(|(_, token)| is_end(&token.content));
        let ends = known_ends.map(|(&id, _)| id).chain(eos).chain(data.other_ends.iter().copied()).collect();
        Ok(Self {
            escaper: Escaper::new(&controls)?,
            tables,
            anchors,
            pieces: Arc::new(pieces),
            controls,
            bos,
            eos,
            adds_bos: data.add_bos.unwrap_or(adds_bos),
            ends,
        })
    }

    /// Builds the full tables of a GGUF vocabulary now, and finds any merge that is damaged. Otherwise the first few
    /// short texts do without them, which gets a program to its first token sooner, and a later text waits for them.
    pub fn prepare(&self) -> Result<()> {
        self.tables.prepare()
    }

    /// The ids of a text, and nothing else.
    pub fn encode(&self, text: &str, control_tokens: ControlTokens) -> Result<Vec<u32>> {
        self.encode_within(text, control_tokens, usize::MAX)
    }

    pub(crate) fn encode_within(&self, text: &str, control_tokens: ControlTokens, most: usize) -> Result<Vec<u32>> {
        let tables = self.tables.for_text(text)?;
        windows::encode(text, most, self.anchors, |window| self.encode_at_once(&tables, window, control_tokens))
    }

    pub(crate) fn encode_at_once(
        &self,
        tables: &tokenizers::Tokenizer,
        text: &str,
        control_tokens: ControlTokens,
    ) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials()
            .with_encode_special_tokens(control_tokens == ControlTokens::AsText)
            .without_padding()
            .without_truncation();
        let mut tokens = Vec::new();
        tables.encode_into(text, &options, &mut tokens)?;
        let ids: Vec<_> = tokens.into_iter().map(u32::from).collect();
        // No published vocabulary merges text into a control token, but nothing in the formats forbids it.
        if control_tokens == ControlTokens::AsText
            && let Some(token) = ids.iter().find_map(|id| self.controls.get(id))
        {
            return Err(Error::tokenizer(format!("it makes the control token {} of plain text", token.content)));
        }
        Ok(ids)
    }

    /// The ids of a text that starts a sequence: with BOS in front if the model wants it and the text lacks it.
    pub fn encode_prompt(&self, text: &str, control_tokens: ControlTokens) -> Result<Vec<u32>> {
        self.encode_prompt_within(text, control_tokens, usize::MAX)
    }

    /// The same, but a long text is given up with [`Error::TooManyTokens`] soon after it has passed `most` tokens, so
    /// that the work does not grow with its size. The ids that it does give may still be more than that.
    pub fn encode_prompt_within(&self, text: &str, control_tokens: ControlTokens, most: usize) -> Result<Vec<u32>> {
        let mut ids = self.encode_within(text, control_tokens, most)?;
        if let Some(bos) = self.bos.filter(|bos| self.adds_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The text of some ids, without control tokens but for those with which Gemma 4 marks thoughts and tool calls.
    /// The space that SentencePiece puts before a text stays.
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

    /// The token that the model's files spell in this way, such as `[TOOL_CALLS]`.
    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.tables.id_of(spelling)
    }

    /// The bytes that a token adds to a [decoded](Self::decode) text. They may start or end within a character.
    pub fn bytes_of(&self, id: u32) -> &[u8] {
        self.pieces.get(id)
    }

    /// The text that encodes to this token when control tokens are parsed.
    pub fn spelling(&self, id: u32) -> String {
        self.controls.get(&id).map_or_else(|| self.decode(&[id]), |token| token.content.clone())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}
