//! The input is a `config.json`, beside the weights of the small model whose own is most like it.

#![no_main]

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Each model's weights file, and the lines of its settings.
static MODELS: LazyLock<Vec<(PathBuf, HashSet<Vec<u8>>)>> = LazyLock::new(|| {
    let families = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/data/families");
    let folders = fs::read_dir(families).unwrap().map(|entry| entry.unwrap().path());
    let model = |folder: PathBuf| {
        let lines = lines(&fs::read(folder.join("config.json")).ok()?).map(Vec::from).collect();
        Some((folder.join("model.safetensors"), lines)).filter(|(weights, _)| weights.exists())
    };
    folders.filter_map(model).collect()
});

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

libfuzzer_sys::fuzz_target!(|config: &[u8]| {
    let likeness = |own: &HashSet<Vec<u8>>| lines(config).filter(|line| own.contains(*line)).count();
    let (weights, _) = MODELS.iter().max_by_key(|(_, own)| likeness(own)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(weights, folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    raddle_model_fuzz::exercise(folder.path());
});
