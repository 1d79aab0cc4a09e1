//! What a model's files hold, whether or not the model can be run.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Result;
use crate::source::Source;
use crate::tensors::{Stored, Tensors};

/// The settings and the tensors of a model's files, of any architecture and in any known type.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Inventory {
    /// `GGUF` or `safetensors`.
    pub format: &'static str,
    /// The architecture, as the files call it.
    pub architecture: Option<String>,
    /// The number of layers.
    pub layers: Option<u64>,
    /// The width of the residual stream.
    pub width: Option<u64>,
    /// The most tokens that the model was trained on at once.
    pub context: Option<u64>,
    /// The content of `config.json`, or GGUF's metadata with `{"length": N}` for each array.
    pub settings: Map<String, Value>,
    /// The tensors of all the shards, by name.
    pub tensors: Vec<TensorInfo>,
}

/// A tensor as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in the file.
    pub name: String,
    /// Its type, as the file's format calls it.
    pub type_name: String,
    /// Its extents, rows first.
    pub shape: Vec<u64>,
    /// Its size in the file.
    pub bytes: u64,
}

impl Inventory {
    /// Reads the headers at any path that [`Model::open`](crate::Model::open) takes. A damaged file is an error.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        match Source::open(path.as_ref())? {
            Source::Gguf(gguf) => Ok(Self::of_gguf(gguf.all_settings(), &gguf.tensors()?)),
            Source::Folder(folder) => {
                let tensors = folder.tensors()?;
                Ok(Self::of_folder(folder.all_settings()?, &tensors))
            }
        }
    }

    fn of_gguf(settings: Map<String, Value>, tensors: &Tensors) -> Self {
        let architecture = settings.get("general.architecture").and_then(Value::as_str).map(str::to_owned);
        let [layers, width, context] = ["block_count", "embedding_length", "context_length"]
            .map(|name| settings.get(&format!("{}.{name}", architecture.as_ref()?))?.as_u64());
        Self { format: "GGUF", architecture, layers, width, context, settings, tensors: list(tensors) }
    }

    fn of_folder(settings: Map<String, Value>, tensors: &Tensors) -> Self {
        let architecture = settings.get("model_type").and_then(Value::as_str).map(str::to_owned);
        let text = settings.get("text_config").and_then(Value::as_object).unwrap_or(&settings);
        let [layers, width, context] =
            [["num_hidden_layers", "n_layer"], ["hidden_size", "n_embd"], ["max_position_embeddings", "n_positions"]]
                .map(|names| names.into_iter().find_map(|name| text.get(name)?.as_u64()));
        Self { format: "safetensors", architecture, layers, width, context, settings, tensors: list(tensors) }
    }
}

impl TensorInfo {
    /// The number of elements. Those of a GPTQ matrix hold several weights each.
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &extent| product.saturating_mul(extent))
    }
}

fn list(tensors: &Tensors) -> Vec<TensorInfo> {
    let info =
        |Stored { name, type_name, shape, bytes }| TensorInfo { name, type_name, shape, bytes: bytes.len() as u64 };
    tensors.iter().cloned().map(info).collect()
}
