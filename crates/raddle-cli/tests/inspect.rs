//! `raddle inspect`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const FAMILIES: &str = "../../tests/data/families";

fn inspect(path: &Path, args: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_raddle")).args(["inspect", "-m"]).arg(path).args(args).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn facts(path: &Path) -> Value {
    serde_json::from_str(&inspect(path, &["-o", "json"])).unwrap()
}

#[test]
fn both_formats_of_a_model_agree() {
    let [gguf, folder] = ["qwen3.gguf", "qwen3"].map(|name| facts(&Path::new(FAMILIES).join(name)));
    assert_eq!([&gguf["format"], &folder["format"], &gguf["architecture"]], ["GGUF", "safetensors", "qwen3"]);
    for fact in ["/architecture", "/layers", "/width", "/context", "/total/tensors", "/total/elements"] {
        assert!(!gguf.pointer(fact).unwrap().is_null() && gguf.pointer(fact) == folder.pointer(fact), "{fact}");
    }
    let file = fs::read(Path::new(FAMILIES).join("qwen3/model.safetensors")).unwrap();
    assert_eq!(folder["total"]["bytes"], file.len() as u64 - 8 - u64::from_le_bytes(*file.first_chunk().unwrap()));
    for model in [gguf, folder] {
        assert_eq!(model["obstacles"], json!({ "weights": null, "tokenizer": null, "chat": null }));
    }
}

#[test]
fn a_model_that_cannot_be_run_is_described_all_the_same() {
    let mut model = fs::read(Path::new(FAMILIES).join("llama.gguf")).unwrap();
    let mut edit = |after: &[u8], skip: usize, new: &[u8]| {
        let at = model.windows(after.len()).position(|window| window == after).unwrap() + after.len() + skip;
        model[at..at + new.len()].copy_from_slice(new);
    };
    // A string's type and length take 12 bytes, and a matrix's rank and dimensions 20.
    edit(b"general.architecture", 12, b"mamb\x1b");
    edit(b"blk.0.ffn_up.weight", 20, &25_u32.to_le_bytes());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mon modèle");
    fs::write(&path, model).unwrap();

    let facts = facts(&path);
    assert_eq!(facts["types"]["I16"]["tensors"], 1);
    assert!(facts["obstacles"]["weights"].as_str().unwrap().contains("unknown architecture"));
    let text = inspect(&path, &["--all"]);
    assert!(text.contains("architecture  mamb") && text.contains("blk.0.ffn_up.weight") && !text.contains('\x1b'));
}
