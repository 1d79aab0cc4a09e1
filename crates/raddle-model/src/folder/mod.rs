//! A folder in the layout of `transformers`: JSON settings beside safetensors files.

mod config;
mod defaults;
mod model;
mod rope;
mod settings;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{At, ErrorKind, Result};
use crate::impostor::Impostor;
use crate::mapping::Mapping;
use crate::tensors::{Stored, Tensors};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// Where AutoGPTQ puts what `transformers` keeps under `quantization_config`.
const QUANTIZE_CONFIG: &str = "quantize_config.json";
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Parsed JSON takes many times the room of its text. The largest real `config.json` has a few hundred kilobytes.
const MAX_CONFIG_BYTES: usize = 4 << 20;
/// For any other text file. The largest real ones are tokenizers of about 30 MB.
const MAX_TEXT_BYTES: usize = 128 << 20;

/// Files that show what a folder without safetensors weights holds.
const IMPOSTORS: [(&str, Impostor); 4] = [
    ("adapter_config.json", Impostor::Adapter),
    ("pytorch_model.bin", Impostor::Pickle),
    ("pytorch_model.bin.index.json", Impostor::Pickle),
    ("consolidated.00.pth", Impostor::Pickle),
];

/// Whether a file starts as safetensors does: with the length of a JSON object, and that object.
pub(crate) fn is_safetensors(bytes: &[u8]) -> bool {
    header_len(bytes).is_some()
}

fn header_len(bytes: &[u8]) -> Option<u64> {
    let (len, rest) = bytes.split_first_chunk()?;
    Some(u64::from_le_bytes(*len)).filter(|&len| len <= MAX_HEADER_BYTES && rest.starts_with(b"{"))
}

pub(crate) struct Folder {
    path: PathBuf,
    /// The weights file by which the folder was named, if any.
    named_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, PathBuf>,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), named_file: None }
    }

    /// The folder that holds `file`. A link is not followed, since a hub cache keeps its target elsewhere.
    pub fn around(file: &Path) -> Self {
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
        let path = parent.unwrap_or(Path::new(".")).to_owned();
        Self { named_file: file.file_name().map(|name| path.join(name)), path }
    }

    fn read(&self, name: &str) -> Result<String> {
        let path = self.path.join(name);
        let file = Mapping::open(&path)?;
        let limit = if [CONFIG, GENERATION_CONFIG, QUANTIZE_CONFIG].contains(&name) {
            MAX_CONFIG_BYTES
        } else {
            MAX_TEXT_BYTES
        };
        if file.bytes().len() > limit {
            let fault = format!("it has {} bytes, and the limit is {limit}", file.bytes().len());
            return Err(ErrorKind::Malformed(fault).at(&path));
        }
        match Impostor::of(file.bytes()) {
            // A template may start with a tag, or be empty.
            Some(impostor) if impostor == Impostor::LfsPointer || name.ends_with(".json") => {
                Err(ErrorKind::NotAModel(impostor))
            }
            // Editors on Windows put a byte-order mark first.
            _ => match str::from_utf8(file.bytes()) {
                Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
                Err(_) => Err(ErrorKind::NotUtf8),
            },
        }
        .at(&path)
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(&self.read(name)?).at(&self.path.join(name))
    }

    fn weight_files(&self) -> Result<BTreeSet<PathBuf>> {
        let shards = self.shards()?;
        let single = self.path.join(SINGLE_FILE);
        match &self.named_file {
            Some(file) if file.ends_with("adapter_model.safetensors") => {
                Err(ErrorKind::NotAModel(Impostor::Adapter).at(file))
            }
            Some(file) if !shards.contains(file) => Ok([file.clone()].into()),
            None if single.exists() => Ok([single].into()),
            _ if shards.is_empty() => {
                let found = IMPOSTORS.into_iter().find(|(name, _)| self.path.join(name).exists());
                Err(found.map_or(ErrorKind::NoWeights, |(_, impostor)| ErrorKind::NotAModel(impostor)).at(&self.path))
            }
            _ => Ok(shards),
        }
    }

    fn shards(&self) -> Result<BTreeSet<PathBuf>> {
        let index = optional(self.json::<ShardIndex>(SHARD_INDEX))?;
        let locate = |name: PathBuf| {
            if name.file_name() == Some(name.as_os_str()) {
                return Ok(self.path.join(name));
            }
            let fault = format!("the shard {} is not in the folder", name.display());
            Err(ErrorKind::Malformed(fault).at(&self.path.join(SHARD_INDEX)))
        };
        index.into_iter().flat_map(|index| index.weight_map.into_values()).map(locate).collect()
    }

    /// The content of `config.json`, if there is one.
    pub fn all_settings(&self) -> Result<serde_json::Map<String, serde_json::Value>> {
        Ok(optional(self.json(CONFIG))?.unwrap_or_default())
    }

    pub fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        for path in self.weight_files()? {
            add_tensors(&Mapping::open_shard(&path)?, &mut tensors).at(&path)?;
        }
        Ok(tensors)
    }
}

/// Reads the header apart from the data, so that a truncated file can be told from a damaged one.
fn add_tensors(file: &Mapping, tensors: &mut Tensors) -> Result<(), ErrorKind> {
    let header_len = header_len(file.bytes()).ok_or_else(|| file.unknown_format())?;
    let header = file.range("the header", size_of::<u64>() as u64, header_len)?;
    let metadata: Metadata = serde_json::from_slice(&file.bytes()[header.clone()])?;
    let mut infos = Vec::from_iter(metadata.tensors());
    infos.sort_by_key(|(_, info)| info.data_offsets);
    for (name, info) in infos {
        let (start, end) = info.data_offsets;
        let bytes = file.blob(&name, header.end.saturating_add(start) as u64, (end - start) as u64)?;
        let shape = info.shape.iter().map(|&extent| extent as u64).collect();
        tensors.insert(Stored { name, type_name: info.dtype.to_string(), shape, bytes })?;
    }
    Ok(())
}

/// Lets a file be absent.
fn optional<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind, ErrorKind::NotFound) => Ok(None),
        read => read.map(Some),
    }
}
