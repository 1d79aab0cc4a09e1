//! Tokenizers and templates against the ids of llama.cpp and `transformers` in `tests/data/text`.

mod chat;
mod decoder;
mod settings;
mod tokenizer;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use raddle_text::{TextData, Tokenizer};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
struct Cases {
    texts: Vec<String>,
    chats: Vec<Map<String, Value>>,
    dialect: String,
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/text").join(name)
}

fn cases() -> Cases {
    serde_json::from_slice(&fs::read(fixture("cases.json")).unwrap()).unwrap()
}

fn expected(name: &str, case: usize) -> Vec<u32> {
    let file = fs::read(fixture("expected.safetensors")).unwrap();
    let ids = SafeTensors::deserialize(&file).unwrap().tensor(&format!("{name}.{case}")).unwrap();
    ids.data().as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

/// The small vocabulary, from `tokenizer.json` and from GGUF.
fn both_forms() -> [Tokenizer; 2] {
    ["", "gpt-2.gguf"].map(|name| Tokenizer::open(fixture(name)).unwrap())
}

fn data(name: &str) -> TextData {
    TextData::read(fixture(name)).unwrap()
}

/// A path to data that is not in the repository.
fn outside(variable: &str, what: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).map(PathBuf::from);
    if path.is_none() {
        #[expect(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]
        writeln!(io::stderr(), "skipped: set {variable} to {what}").unwrap();
    }
    path
}

fn public_data() -> Option<PathBuf> {
    outside("RADDLE_TEST_DATA", "a folder with llama.cpp's vocab/ and templates/, as tests/data/README.md describes")
}

fn smollm2() -> Option<PathBuf> {
    outside("RADDLE_TEST_SMOLLM2", "a folder with the files of HuggingFaceTB/SmolLM2-135M-Instruct")
}
