//! Tells the file formats apart.

use std::path::Path;

use crate::error::Result;
use crate::folder::{self, Folder};
use crate::gguf::{self, Gguf};
use crate::mapping::Mapping;

/// Where a model is kept.
pub(crate) enum Source {
    Gguf(Gguf),
    Folder(Folder),
}

impl Source {
    /// Goes by content: caches and download tools often drop a file's extension.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(Folder::new(path)));
        }
        let file = Mapping::open(path)?;
        if file.bytes().starts_with(gguf::MAGIC) {
            Gguf::open(path, file).map(Self::Gguf)
        } else if folder::is_safetensors(file.bytes()) {
            Ok(Self::Folder(Folder::around(path)))
        } else {
            Err(file.unknown_format().at(path))
        }
    }
}
