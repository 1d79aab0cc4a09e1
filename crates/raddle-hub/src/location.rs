//! Tells a path from a name on the hub.

use std::fmt;
use std::path::{Path, PathBuf};

/// A name that ends in one of these is a file that has gone missing, not a repository.
const FILE_EXTENSIONS: [&str; 7] = ["gguf", "safetensors", "json", "bin", "pt", "pth", "onnx"];

/// Where a user's argument says that a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// On this machine. The path need not exist: opening it reports that.
    Path(PathBuf),
    /// On the hub.
    Hub(RepoName),
}

impl Location {
    /// Only `owner/repo` is a name on the hub, and only if it neither exists as a path nor looks like a file.
    pub fn of(argument: impl AsRef<Path>) -> Self {
        let path = argument.as_ref();
        let is_file = path.extension().is_some_and(|ours| FILE_EXTENSIONS.iter().any(|e| ours.eq_ignore_ascii_case(e)));
        match path.to_str().and_then(RepoName::parse) {
            Some(name) if !is_file && path.symlink_metadata().is_err() => Self::Hub(name),
            _ => Self::Path(path.to_owned()),
        }
    }
}

/// The name of a model on the hub.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoName {
    pub(crate) owner: String,
    pub(crate) repo: String,
}

impl RepoName {
    /// Reads `owner/repo`, by the hub's rules for names.
    pub fn parse(name: &str) -> Option<Self> {
        let is_valid = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let (owner, repo) = name.split_once('/').filter(|(owner, repo)| is_valid(owner) && is_valid(repo))?;
        Some(Self { owner: owner.to_owned(), repo: repo.to_owned() })
    }
}

impl fmt::Display for RepoName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.repo)
    }
}
