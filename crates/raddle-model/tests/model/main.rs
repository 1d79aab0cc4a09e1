//! Reading the small models of `tests/data/families`, whole and spoiled.

mod bad_files;
mod folder;
mod gguf;
mod graph;
mod properties;
mod split;

use std::path::{Path, PathBuf};

use raddle_ir::Origin;
use raddle_model::{CacheSize, ErrorKind, Model};

#[rustfmt::skip]
const FAMILIES: [&str; 15] = [
    "llama", "llama3", "qwen2", "qwen3", "mistral", "mixtral", "qwen3moe", "qwen35", "qwen35moe", "gpt2", "phi2", "phi3",
    "gemma3", "gemma4", "gemma4moe",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/families").join(name)
}

/// The bytes of each weight of a model's graph, in order.
fn weights(model: &Model) -> Vec<Vec<u8>> {
    let graph = model.graph(CacheSize::new(64, 1, 1)).unwrap().graph;
    let bytes = |origin: &Origin| if let Origin::Weight(blob) = origin { Some(blob.bytes().to_vec()) } else { None };
    graph.tensors().filter_map(|(_, tensor)| bytes(&tensor.origin)).collect()
}

#[track_caller]
fn assert_refuses(opened: Result<Model, raddle_model::Error>, setting: &str) {
    match opened.unwrap_err().kind {
        ErrorKind::UnsupportedSetting { key, .. } => assert_eq!(key, setting),
        other => panic!("expected {setting} to be refused, but {other}"),
    }
}
