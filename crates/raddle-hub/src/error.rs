//! What can keep a model from arriving.

use std::io;
use std::path::{Path, PathBuf};

use crate::location::RepoName;

/// The result of using the hub.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The client could not be set up.
    #[error("cannot use the Hugging Face Hub: {0}")]
    Setup(String),
    /// The hub has no such model, or hides it.
    #[error("{0} is neither a path nor a public model on the Hugging Face Hub; for a private one, set HF_TOKEN")]
    NotFound(RepoName),
    /// The hub lists the model but withholds its files.
    #[error(
        "{0} is gated: accept its terms at https://huggingface.co/{id}, and set HF_TOKEN to a token of that account",
        id = .0.id
    )]
    Gated(RepoName),
    /// The repository lacks a file that the model needs.
    #[error("{name} cannot be run: the repository has no {file}")]
    MissingFile {
        /// The model.
        name: RepoName,
        /// The file that it lacks.
        file: String,
    },
    /// The tag fits none of the repository's GGUF files, or several.
    #[error(
        "{name} does not pick one GGUF file: write {}:NAME, with the end of one of {}",
        name.id,
        choices.join(", ")
    )]
    Unclear {
        /// The model.
        name: RepoName,
        /// The files to choose from.
        choices: Vec<String>,
    },
    /// The model is not cached, and the network may not be used.
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE forbids downloading it")]
    Offline(RepoName),
    /// The model is not cached, and the connection failed.
    #[error("{name} is not in the cache, and the Hugging Face Hub cannot be reached: {cause}")]
    Network {
        /// The model.
        name: RepoName,
        /// Why the connection failed.
        cause: String,
    },
    /// The hub failed in another way.
    #[error("cannot download {name}: {cause}")]
    Download {
        /// The model.
        name: RepoName,
        /// What failed.
        cause: String,
    },
    /// The cache cannot be written.
    #[error("cannot write {}: {cause}; HF_HOME moves the cache", path.display())]
    Cache {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system says.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn download(name: &RepoName, cause: impl ToString) -> Self {
        Self::Download { name: name.clone(), cause: cause.to_string() }
    }

    pub(crate) fn cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Cache { path: path.to_owned(), cause }
    }
}
