//! Tells a path from a name on the hub.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

/// A name that ends in one of these is a file that has gone missing, not a repository.
const FILE_EXTENSIONS: [&str; 7] = ["gguf", "safetensors", "json", "bin", "pt", "pth", "onnx"];

/// What comes before the name in the hub's own links, and in the commands on its pages.
const LINK_STARTS: [&str; 4] = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/"];

/// Where a user's argument says that a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// On this machine. The path need not exist: opening it reports that.
    Path(PathBuf),
    /// On the hub.
    Hub(RepoName),
}

impl Location {
    /// Only `owner/repo`, `owner/repo:TAG` and the hub's links to a model or to a GGUF file are names on the hub, and
    /// only if they neither exist as a path nor look like a file.
    pub fn of(argument: impl AsRef<Path>) -> Self {
        let path = argument.as_ref();
        match path.to_str().and_then(|text| RepoName::in_link(text).or_else(|| RepoName::parse(text))) {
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

    fn in_link(link: &str) -> Option<Self> {
        let path = LINK_STARTS.iter().find_map(|start| link.strip_prefix(start))?.split(['?', '#']).next()?;
        let path = percent_decode_str(path.trim_end_matches('/')).decode_utf8().ok()?;
        match ["/blob/main/", "/resolve/main/"].iter().find_map(|middle| path.split_once(middle)) {
            Some((id, file)) => Self::parse(&format!("{id}:{file}")).filter(|_| file.ends_with(".gguf")),
            None => Self::parse(path.trim_end_matches("/tree/main")),
        }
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
