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
    /// Only `owner/repo` and `owner/repo:TAG` are names on the hub, and only if they neither exist as a path nor look
    /// like a file.
    pub fn of(argument: impl AsRef<Path>) -> Self {
        let path = argument.as_ref();
        match path.to_str().and_then(RepoName::parse) {
            Some(name) if !name.looks_like_a_file() && path.symlink_metadata().is_err() => Self::Hub(name),
            _ => Self::Path(path.to_owned()),
        }
    }
}

/// The name of a model on the hub.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoName {
    /// `owner/repo`.
    pub(crate) id: String,
    /// What picks one of the repository's GGUF files.
    pub(crate) tag: Option<String>,
}

impl RepoName {
    /// Reads `owner/repo`, by the hub's rules for names. After a colon may follow a quantization such as `Q4_K_M`, or
    /// the name of a GGUF file.
    pub fn parse(name: &str) -> Option<Self> {
        let is_valid = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let (id, tag) = name.split_once(':').map_or((name, None), |(id, tag)| (id, Some(tag)));
        let (owner, repo) = id.split_once('/')?;
        (is_valid(owner) && is_valid(repo) && tag != Some(""))
            .then(|| Self { id: id.to_owned(), tag: tag.map(str::to_owned) })
    }

    fn looks_like_a_file(&self) -> bool {
        let extension = Path::new(&self.id).extension();
        self.tag.is_none() && extension.is_some_and(|ours| FILE_EXTENSIONS.iter().any(|e| ours.eq_ignore_ascii_case(e)))
    }
}

impl fmt::Display for RepoName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}
