//! A folder in the layout of `transformers`: JSON settings beside safetensors files.

mod model;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use raddle_ir::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{At, ErrorKind, Result};
use crate::mapping::Mapping;
use crate::tensors::{Stored, Tensors};

const CONFIG: &str = "config.json";
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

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
        fs::read_to_string(&path).at(&path)
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(&self.read(name)?).at(&self.path.join(name))
    }

    fn weight_files(&self) -> Result<BTreeSet<PathBuf>> {
        let shards = self.shards()?;
        let single = self.path.join(SINGLE_FILE);
        match &self.named_file {
            Some(file) if !shards.contains(file) => Ok([file.clone()].into()),
            None if single.exists() => Ok([single].into()),
            _ if shards.is_empty() => Err(ErrorKind::NoWeights.at(&self.path)),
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

    fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        for path in self.weight_files()? {
            add_tensors(&Mapping::open(&path)?, &mut tensors).at(&path)?;
        }
        Ok(tensors)
    }
}

/// Reads the header apart from the data, so that a truncated file can be told from a damaged one.
fn add_tensors(file: &Mapping, tensors: &mut Tensors) -> Result<(), ErrorKind> {
    let header_len = header_len(file.bytes()).ok_or_else(|| file.unknown_format())?;
    let header = file.range("the header", size_of::<u64>() as u64, header_len)?;
    let metadata: Metadata = serde_json::from_slice(&file.bytes()[header.clone()])?;
    for name in metadata.offset_keys() {
        // Older checkpoints hold RoPE's frequencies, which `transformers` also computes afresh.
        let Some(info) = metadata.info(&name).filter(|_| !name.ends_with(".rotary_emb.inv_freq")) else { continue };
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(ErrorKind::UnsupportedWeightType { tensor: name, found: other.to_string() }),
        };
        let (start, end) = info.data_offsets;
        let bytes = file.blob(&name, header.end.saturating_add(start) as u64, (end - start) as u64)?;
        let shape = info.shape.iter().map(|&extent| extent as u64).collect();
        tensors.insert(Stored { name, dtype, shape, bytes })?;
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
