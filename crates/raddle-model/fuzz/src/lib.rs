//! What both fuzz targets do with a model's files.

use std::hint::black_box;
use std::path::Path;

use raddle_ir::Origin;
use raddle_model::{CacheSize, Model, TextData};

/// Opens the model, builds its graph and reads every weight. Any of that may fail, but none may panic.
pub fn exercise(path: &Path) {
    let _ = TextData::read(path);
    match Model::open(path).and_then(|model| model.graph(CacheSize::new(256, 1, 16))) {
        Ok(decoder) => decoder.graph.tensors().for_each(|(_, tensor)| {
            if let Origin::Weight(blob) = &tensor.origin {
                black_box(blob.bytes());
            }
        }),
        Err(error) => drop(black_box(error.to_string())),
    }
}
