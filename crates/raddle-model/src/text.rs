//! What a model's files say about text, as plain data.

use std::path::Path;

use crate::error::{At, Result};
use crate::source::Source;

/// The makings of a model's tokenizer and chat template.
#[derive(Clone, Debug)]
pub struct TextData {
    /// The tokens, and how text is cut into them.
    pub vocabulary: Vocabulary,
    /// The token that begins a sequence.
    pub bos: Option<TokenRef>,
    /// The token that ends a sequence.
    pub eos: Option<TokenRef>,
    /// Further tokens that end generation.
    pub other_ends: Vec<u32>,
    /// Whether a prompt starts with `bos`. Where the files do not say, the vocabulary decides.
    pub add_bos: Option<bool>,
    /// The Jinja source of the chat template.
    pub chat_template: Option<String>,
}

impl TextData {
    /// Reads from any path that [`Model::open`](crate::Model::open) takes. The weights and the architecture play no
    /// part, so a vocabulary-only GGUF will do.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        match Source::open(path.as_ref())? {
            Source::Gguf(gguf) => gguf.text().at(path.as_ref()),
            Source::Folder(folder) => folder.text(),
        }
    }
}

/// A token, in the way that the files name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenRef {
    /// By its id.
    Id(u32),
    /// By its spelling.
    Text(String),
}

/// A vocabulary in the form that its file has.
#[derive(Clone, Debug)]
pub enum Vocabulary {
    /// The content of a `tokenizer.json`.
    Json(String),
    /// The `tokenizer.ggml` metadata of a GGUF file.
    Gguf(GgufVocabulary),
}

/// The `tokenizer.ggml` metadata of a GGUF file.
#[derive(Clone, Debug)]
pub struct GgufVocabulary {
    /// The algorithm: `gpt2` for byte-level BPE, `llama` for SentencePiece.
    pub model: String,
    /// The name of the rule that cuts text into words.
    pub pre_tokenizer: Option<String>,
    /// Each token's spelling and kind, by id.
    pub tokens: Vec<(String, TokenKind)>,
    /// BPE's merges by rank, each as its two parts with a space between.
    pub merges: Vec<String>,
}

/// What a GGUF token is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A piece of text, spelled in the algorithm's alphabet.
    Normal,
    /// Structure rather than text, such as the end of a turn.
    Control,
    /// A piece of text that is spelled as it is, and matched before anything else.
    UserDefined,
    /// Padding.
    Unused,
}
