//! What can be wrong with a model's files.

use std::io;
use std::path::{Path, PathBuf};

use raddle_ir::{DType, GraphError};

use crate::family::Family;
use crate::impostor::Impostor;

/// The result of reading a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {kind}", path.display())]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong with it.
    pub kind: ErrorKind,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Nothing exists at the path.
    #[error("no such file or folder")]
    NotFound,
    /// The operating system could not read the file.
    #[error("cannot be read: {0}")]
    Io(io::Error),
    /// The content is of no known format.
    #[error("expected a GGUF or safetensors file, but it starts with \"{}\"", start.escape_ascii())]
    UnknownFormat {
        /// The first bytes.
        start: Vec<u8>,
    },
    /// The content is of a known kind, but is no model that can be run.
    #[error("{0}")]
    NotAModel(Impostor),
    /// One of the files of a model that has several is absent.
    #[error("this shard of the model is missing: download it into the same folder as the others")]
    MissingShard,
    /// A GGUF file is one of several, but its name does not lead to the others.
    #[error(
        "the file is shard {number} of {count}, and the others are found by its name: \
         put them all in one folder, and call this one NAME-{number:05}-of-{count:05}.gguf"
    )]
    RenamedShard {
        /// The file's place among the shards, from 1.
        number: u32,
        /// The number of shards.
        count: u32,
    },
    /// A folder holds no weights that can be read.
    #[error(
        "the folder holds neither model.safetensors nor model.safetensors.index.json: \
         name a GGUF file itself, and convert other checkpoints to safetensors"
    )]
    NoWeights,
    /// A folder has no `tokenizer.json`.
    #[error(
        "the folder holds no tokenizer.json: download it too, or write it from the other files with transformers: \
         AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
    )]
    NoTokenizer,
    /// A text file is in another encoding.
    #[error("the file is not text in UTF-8: save it as that")]
    NotUtf8,
    /// The file ends early.
    #[error("the file is truncated: it has {size} bytes, but {part} needs {needed}; download it again")]
    Truncated {
        /// The header, or the first tensor that is cut off.
        part: String,
        /// The size at which the file would hold that part.
        needed: u64,
        /// The size of the file.
        size: u64,
    },
    /// The file breaks the rules of its format, or contradicts itself.
    #[error("the file is damaged: {0}")]
    Malformed(String),
    /// The model is of a family that the decoder does not cover.
    #[error("unknown architecture `{:.80}`: Raddle runs {}", .0.escape_debug().to_string(), Family::list())]
    UnknownArchitecture(String),
    /// A tensor is stored in a type that cannot be decoded.
    #[error(
        "{tensor} has the unsupported weight type {found}: use a file, such as a Q4_K_M, whose types are among {}",
        DType::WEIGHTS.map(|dtype| dtype.to_string()).join(", ")
    )]
    UnsupportedWeightType {
        /// The tensor's name.
        tensor: String,
        /// The type's name in the file's format.
        found: String,
    },
    /// A setting asks for something that is not implemented.
    #[error("{key} = {value} is not supported")]
    UnsupportedSetting {
        /// The setting's name.
        key: String,
        /// Its value.
        value: String,
    },
    /// A required setting is absent.
    #[error("the setting {0} is missing")]
    MissingSetting(String),
    /// A tensor that the decoder needs is absent.
    #[error("the tensor {0} is missing")]
    MissingTensor(String),
    /// A tensor would have no effect on the result, so the model is not the one that the decoder computes.
    #[error("the tensor {0} has no place in the decoder: this variant of the architecture is not supported")]
    UnusedTensor(String),
    /// A tensor's shape contradicts the settings.
    #[error("{tensor} has the shape {found:?}, but the model's settings call for {expected:?}")]
    WrongShape {
        /// The tensor's name.
        tensor: String,
        /// The shape that follows from the settings, rows first.
        expected: Vec<u64>,
        /// The shape in the file, rows first.
        found: Vec<u64>,
    },
    /// The graph cannot be built, as for a cache of no pages.
    #[error("cannot build the graph: {0}")]
    Graph(GraphError),
}

impl ErrorKind {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.to_owned(), kind: self }
    }

    pub(crate) fn unsupported(key: &str, value: impl ToString) -> Self {
        Self::UnsupportedSetting { key: key.to_owned(), value: value.to_string() }
    }
}

impl From<io::Error> for ErrorKind {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::NotFound } else { Self::Io(error) }
    }
}

impl From<serde_json::Error> for ErrorKind {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// Attaches the place to a failure.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<ErrorKind>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| error.into().at(path))
    }
}
