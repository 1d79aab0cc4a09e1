//! Chooses a model's files among those of a repository.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::location::RepoName;

const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

const DEFAULT_TAG: &str = "Q4_K_M";
/// In the name of a vision projector, which lies beside its model and has a quantization too.
const PROJECTOR: &str = "mmproj";

/// The files of one model, in the order of their download.
pub(crate) enum Choice {
    /// The optional files come first, so they are in the cache if the others are. A shard index names further files.
    Folder(Vec<String>),
    /// One file, or the parts of a split one.
    Gguf(Vec<String>),
}

impl Choice {
    pub fn among(files: &BTreeSet<String>, name: &RepoName) -> Result<Self> {
        let weights = [SINGLE_FILE, SHARD_INDEX].into_iter().find(|file| files.contains(*file));
        let ggufs: Vec<_> = files.iter().filter_map(|file| Gguf::parse(file)).collect();
        let choice = if name.tag.is_some() || (weights.is_none() && !ggufs.is_empty()) {
            Self::Gguf(tagged(&ggufs, name)?.files())
        } else {
            let optional = OPTIONAL.into_iter().filter(|file| files.contains(*file));
            Self::Folder(optional.chain(REQUIRED).chain([weights.unwrap_or(SINGLE_FILE)]).map(str::to_owned).collect())
        };
        // From the end, since missing weights say most about a repository.
        match choice.files().iter().rfind(|file| !files.contains(*file)) {
            Some(file) => Err(Error::MissingFile { name: name.clone(), file: file.clone() }),
            None => Ok(choice),
        }
    }

    pub fn files(&self) -> &[String] {
        let (Self::Folder(files) | Self::Gguf(files)) = self;
        files
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self, Self::Gguf(_))
    }

    /// The path by which the model is opened.
    pub fn path(&self, snapshot: &Path) -> PathBuf {
        if self.is_gguf() { snapshot.join(&self.files()[0]) } else { snapshot.to_owned() }
    }

    /// The further files that a shard index names, once [`files`](Self::files) are in `snapshot`.
    pub fn shards(&self, snapshot: &Path) -> io::Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if !self.files().iter().any(|file| file == SHARD_INDEX) {
            return Ok(BTreeSet::new());
        }
        let index: Index = serde_json::from_slice(&fs::read(snapshot.join(SHARD_INDEX))?)?;
        let check = |file: String| {
            if file.ends_with(".safetensors") && Path::new(&file).file_name() == Some(file.as_ref()) {
                Ok(file)
            } else {
                Err(io::Error::other(format!("{file} is not a safetensors file beside the index")))
            }
        };
        index.weight_map.into_values().map(check).collect()
    }
}

/// A GGUF model, as the name of its only or first file describes it.
struct Gguf<'a> {
    file: &'a str,
    /// The name without the extension and the numbers of a split.
    stem: &'a str,
    parts: Option<usize>,
}

impl<'a> Gguf<'a> {
    fn parse(file: &'a str) -> Option<Self> {
        let stem = file.strip_suffix(".gguf").filter(|stem| !stem.to_lowercase().contains(PROJECTOR))?;
        let number = |digits: &str| digits.parse::<usize>().ok().filter(|_| digits.len() == 5);
        let split = stem.rsplit_once("-of-").and_then(|(rest, count)| {
            let (stem, part) = rest.rsplit_once('-')?;
            Some((stem, number(part)?, number(count)?))
        });
        match split {
            None => Some(Self { file, stem, parts: None }),
            Some((stem, 1, parts @ 1..)) => Some(Self { file, stem, parts: Some(parts) }),
            Some(_) => None,
        }
    }

    fn files(&self) -> Vec<String> {
        match self.parts {
            None => vec![self.file.to_owned()],
            Some(parts) => (1..=parts).map(|part| format!("{}-{part:05}-of-{parts:05}.gguf", self.stem)).collect(),
        }
    }

    /// How well a tag in lower case fits, if at all. It must be whole words: `F16` is not `BF16`, nor `Q4_K` `Q4_K_M`.
    fn fit(&self, tag: &str) -> Option<Fit> {
        let stem = self.stem.to_lowercase();
        if self.file.to_lowercase() == tag {
            return Some(Fit::FileName);
        }
        let fits = stem.match_indices(tag.strip_suffix(".gguf").unwrap_or(tag)).filter_map(|(at, found)| {
            let (before, after) = (&stem[..at], &stem[at + found.len()..]);
            let starts_a_word = !before.ends_with(char::is_alphanumeric);
            match after.chars().next() {
                None if starts_a_word => Some(Fit::AtTheEnd),
                Some('-' | '.' | '/') if starts_a_word => Some(Fit::Within),
                _ => None,
            }
        });
        fits.max()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Within,
    AtTheEnd,
    FileName,
}

fn tagged<'a>(ggufs: &'a [Gguf<'a>], name: &RepoName) -> Result<&'a Gguf<'a>> {
    if ggufs.is_empty() {
        return Err(Error::MissingFile { name: name.clone(), file: "GGUF file".to_owned() });
    }
    let tag = name.tag.as_deref().unwrap_or(DEFAULT_TAG).to_lowercase();
    let best = ggufs.iter().map(|gguf| gguf.fit(&tag)).max().flatten();
    let fitting: Vec<_> = ggufs.iter().filter(|gguf| gguf.fit(&tag) == best).collect();
    // Some repositories hold one model both whole and split.
    let whole = fitting.iter().min_by_key(|gguf| gguf.parts);
    match whole.filter(|whole| best.is_some() && fitting.iter().all(|other| other.stem == whole.stem)) {
        Some(gguf) => Ok(gguf),
        None => Err(Error::Unclear {
            name: name.clone(),
            choices: fitting.iter().map(|gguf| gguf.stem.to_owned()).collect(),
        }),
    }
}
