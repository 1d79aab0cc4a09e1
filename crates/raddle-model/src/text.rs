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
    /// A second template, which some models have for conversations with tools.
    pub tool_template: Option<String>,
    /// How the model's publisher wants its tokens drawn.
    pub sampling: SamplingDefaults,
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

/// The sampling settings of `generation_config.json` or of GGUF's `general.sampling`, where the files give them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// At least 0, which always takes the likeliest token.
    pub temperature: Option<f32>,
    /// How many of the likeliest tokens are kept; 0 keeps all.
    pub top_k: Option<usize>,
    /// The share of the probability that is kept, from 0 to 1.
    pub top_p: Option<f32>,
    /// The least probability that is kept, as a share of the greatest, from 0 to 1.
    pub min_p: Option<f32>,
    /// The factor against tokens that have occurred; 1 changes nothing.
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    /// Files switch a setting off with a value past its range, such as a `top_k` of -1.
    pub(crate) fn within_range(self) -> Self {
        let clamp = |value: Option<f32>, most| value.filter(|it| it.is_finite()).map(|it| it.clamp(0.0, most));
        Self {
            temperature: clamp(self.temperature, f32::MAX),
            top_k: self.top_k,
            top_p: clamp(self.top_p, 1.0),
            min_p: clamp(self.min_p, 1.0),
            repetition_penalty: clamp(self.repetition_penalty, f32::MAX).filter(|&penalty| penalty > 0.0),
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
    /// The algorithm: `gpt2` for byte-level BPE, `llama` for SentencePiece, `gemma4` for BPE over characters.
    pub model: String,
    /// The model's architecture, which implies what the format has no setting for.
    pub architecture: Option<String>,
    /// The name of the rule that cuts text into words.
    pub pre_tokenizer: Option<String>,
    /// Each token's spelling and kind, by id.
    pub tokens: Vec<(String, TokenKind)>,
    /// BPE's merges by rank, each as its two parts with a space between.
    pub merges: Vec<String>,
    /// SentencePiece's score of each token: the higher, the sooner it is formed.
    pub scores: Vec<f32>,
    /// Whether SentencePiece puts a space before a text.
    pub add_space_prefix: Option<bool>,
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
