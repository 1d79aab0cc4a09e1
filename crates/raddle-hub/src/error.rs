//! What can keep a model from arriving.

use hf_hub::HFError;

use crate::location::RepoName;

/// The result of using the hub.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model could not be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The client could not be set up.
    #[error("cannot use the Hugging Face Hub: {0}; check HF_ENDPOINT")]
    Setup(String),
    /// The hub has no such model, or hides it.
    #[error("{0} is neither a path nor a public model on the Hugging Face Hub; for a private one, set HF_TOKEN")]
    NotFound(RepoName),
    /// The hub lists the model but withholds its files.
    #[error(
        "{0} is gated: accept its terms at https://huggingface.co/{0}, and set HF_TOKEN to a token of that account"
    )]
    Gated(RepoName),
    /// The repository is not a safetensors model with a tokenizer.
    #[error("{name} has no {file}; if it offers GGUF files, download one and give its path")]
    MissingFile {
        /// The model.
        name: RepoName,
        /// The file that it lacks.
        file: String,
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
    /// The hub or the disk failed in another way.
    #[error("cannot download {name}: {cause}")]
    Download {
        /// The model.
        name: RepoName,
        /// What failed.
        cause: String,
    },
}

impl Error {
    /// The hub answers 401 for a repository that does not exist, so as not to give private ones away.
    pub(crate) fn of_listing(name: &RepoName, error: HFError) -> Self {
        match Self::of_file(name, error) {
            Self::Gated(name) => Self::NotFound(name),
            other => other,
        }
    }

    pub(crate) fn of_file(name: &RepoName, error: HFError) -> Self {
        let name = name.clone();
        match error {
            HFError::RepoNotFound { .. } => Self::NotFound(name),
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Self::Gated(name),
            HFError::EntryNotFound { path, .. } => Self::MissingFile { name, file: path },
            HFError::Request { source, .. } => {
                let mut root: &dyn std::error::Error = &source;
                while let Some(deeper) = root.source() {
                    root = deeper;
                }
                Self::Network { name, cause: root.to_string() }
            }
            other => Self::download(&name, other),
        }
    }

    pub(crate) fn download(name: &RepoName, cause: impl ToString) -> Self {
        Self::Download { name: name.clone(), cause: cause.to_string() }
    }
}
