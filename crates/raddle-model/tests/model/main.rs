//! Reading the small models of `tests/data/families`, whole and spoiled.

mod folder;
mod gguf;
mod graph;

use std::path::{Path, PathBuf};

use raddle_model::{ErrorKind, Model};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/families").join(name)
}

#[track_caller]
fn assert_refuses(opened: Result<Model, raddle_model::Error>, setting: &str) {
    match opened.unwrap_err().kind {
        ErrorKind::UnsupportedSetting { key, .. } => assert_eq!(key, setting),
        other => panic!("expected {setting} to be refused, but {other}"),
    }
}
