//! What can go wrong between text and tokens.

/// The result of working with text.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A tokenizer or a chat template could not be made or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files could not be read.
    #[error(transparent)]
    Files(#[from] raddle_model::Error),
    /// The tokenizer is of another kind than byte-level BPE or SentencePiece's BPE.
    #[error("the model's tokenizer is {0}, but only byte-level BPE and SentencePiece's BPE are supported")]
    UnsupportedTokenizer(String),
    /// A GGUF file names no rule for cutting text into words, or an unknown one. A guess would give wrong ids.
    #[error("unknown pre-tokenizer `{name}`: tokenizer.ggml.pre must be one of {known}")]
    UnknownPreTokenizer {
        /// The name in the file, or `default` if it has none.
        name: String,
        /// The names that are supported.
        known: String,
    },
    /// The vocabulary contradicts itself, or needs a component that is not built in.
    #[error("the model's tokenizer cannot be used: {0}")]
    Tokenizer(String),
    /// A text was given up, since it has more tokens than were asked for.
    #[error("the text has more than {most} tokens")]
    TooManyTokens {
        /// The limit.
        most: usize,
    },
    /// The model is not made for conversations.
    #[error("the model has no chat template")]
    NoChatTemplate,
    /// The chat template is not valid Jinja, refused the messages, or did not finish.
    #[error("the model's chat template failed: {0}")]
    Template(String),
}

impl From<tokenizers::Error> for Error {
    fn from(cause: tokenizers::Error) -> Self {
        Self::tokenizer(cause)
    }
}

impl Error {
    pub(crate) fn tokenizer(cause: impl ToString) -> Self {
        Self::Tokenizer(cause.to_string())
    }

    pub(crate) fn template(cause: minijinja::Error) -> Self {
        Self::Template(cause.to_string())
    }
}
