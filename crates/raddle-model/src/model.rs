//! A model whose files have been checked.

use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::decoder::{self, CacheSize, DecoderGraph};
use crate::error::{At, ErrorKind, Result};
use crate::source::Source;
use crate::weights::Weights;

/// A model's settings, and its weights in their mapped files.
#[derive(Debug)]
pub struct Model {
    path: PathBuf,
    config: Config,
    weights: Weights,
}

impl Model {
    /// Opens a GGUF file, a safetensors folder, or a safetensors file in such a folder.
    ///
    /// Every setting and every tensor's type, shape and extent is checked, but no matrix is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (config, weights) = match Source::open(path)? {
            Source::Gguf(gguf) => gguf.model()?,
            Source::Folder(folder) => folder.model()?,
        };
        Ok(Self { path: path.to_owned(), config, weights })
    }

    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The graph of one step over a KV cache of this size. It shares the mapped files, and may outlive the model.
    pub fn graph(&self, cache: CacheSize) -> Result<DecoderGraph> {
        decoder::build(&self.config, &self.weights, cache).map_err(ErrorKind::Graph).at(&self.path)
    }
}
