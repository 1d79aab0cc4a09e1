//! A model in several GGUF files, as the `gguf` package writes them.

use std::fs;
use std::path::PathBuf;

use raddle_model::{ErrorKind, Model, TextData};
use tempfile::TempDir;

use crate::{fixture, weights};

/// A copy of the shards, under a name with a space and an accent.
fn shards() -> (TempDir, [PathBuf; 3]) {
    let folder = TempDir::new().unwrap();
    let paths = [1, 2, 3].map(|number| {
        let copy = folder.path().join(format!("mon modèle-0000{number}-of-00003.gguf"));
        fs::copy(fixture(&format!("split-0000{number}-of-00003.gguf")), &copy).unwrap();
        copy
    });
    (folder, paths)
}

#[test]
fn any_shard_opens_the_whole_model() {
    let ((_folder, paths), whole) = (shards(), Model::open(fixture("mistral.gguf")).unwrap());
    for path in paths {
        assert!(weights(&Model::open(&path).unwrap()) == weights(&whole));
        TextData::read(path).unwrap();
    }
}

#[test]
fn the_shard_at_fault_is_named() {
    let (_folder, [first, second, third]) = shards();
    let fault = || {
        let error = Model::open(&first).unwrap_err();
        assert_eq!(error.path, second);
        error.kind
    };
    fs::File::options().write(true).open(&second).unwrap().set_len(2000).unwrap();
    assert!(matches!(fault(), ErrorKind::Truncated { size: 2000, .. }));
    fs::copy(third, &second).unwrap();
    assert!(fault().to_string().ends_with("it is shard 3 of 3, but is named as 2 of 3"));
    fs::remove_file(&second).unwrap();
    assert!(matches!(fault(), ErrorKind::MissingShard));
}

#[test]
fn a_renamed_shard_says_what_it_should_be_called() {
    let (folder, [_, second, _]) = shards();
    let renamed = folder.path().join("model.gguf");
    fs::rename(second, &renamed).unwrap();
    assert!(Model::open(renamed).unwrap_err().to_string().ends_with("NAME-00002-of-00003.gguf"));
}
