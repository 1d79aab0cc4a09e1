//! Whatever is done to a model's header or settings, it gives an error, or a graph all of whose weights can be read.

use std::fs;

use fastrand::Rng;
use raddle_model::{Error, Model, TextData};
use serde_json::{Value, json};

use crate::folder::Folder;
use crate::gguf::File;
use crate::{FAMILIES, weights};

const ROUNDS: usize = 100;

/// Runs `spoil` on each family, and checks that it neither always nor never does harm.
fn check<T>(prepare: impl Fn(&str) -> T, spoil: impl Fn(&T, &mut Rng) -> Result<Model, Error>) {
    for (seed, family) in (0..).zip(FAMILIES) {
        let (original, mut rng) = (prepare(family), Rng::with_seed(seed));
        let opened =
            (0..ROUNDS).filter_map(|_| spoil(&original, &mut rng).ok()).inspect(|model| drop(weights(model))).count();
        assert!((1..ROUNDS).contains(&opened), "{opened} spoiled files of {family} opened");
    }
}

#[test]
fn a_corrupt_gguf_header() {
    check(File::of, |file, rng| {
        let settings = 0..file.after("tokenizer.ggml.tokens") + 64;
        let tensors = file.after("tokenizer.ggml.merges")..file.after("output_norm.weight") + 32;
        let part = if rng.bool() { settings } else { tensors };
        let value = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
        let corrupt = file.clone().patch(rng.usize(part), &[value; 8][..rng.usize(1..=8)]).write();
        let _ = TextData::read(&corrupt);
        Model::open(&corrupt)
    });
}

/// Replaces one value somewhere in `settings`.
fn replace(settings: &mut Value, rng: &mut Rng) {
    let mut children: Vec<&mut Value> = match settings {
        Value::Object(map) => map.values_mut().collect(),
        Value::Array(list) => list.iter_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && rng.u8(..8) > 0 {
        return replace(children.swap_remove(rng.usize(..children.len())), rng);
    }
    let numbers = [0.0, -1.0, 0.5, 1e-40, 1e40].map(Value::from);
    let integers = [0, 1, 2, 3, 16, 33, 1 << 10, 1 << 18, 1 << 31, u32::MAX].map(Value::from);
    let others =
        [json!(null), json!(true), json!(false), json!("yarn"), json!("linear_attention"), json!([]), json!({})];
    *settings = rng.choice([&numbers[..], &integers, &others].concat()).unwrap();
}

#[test]
fn a_corrupt_configuration() {
    let prepare = |family: &str| {
        let folder = Folder::of(family);
        let settings: Value = serde_json::from_slice(&fs::read(folder.0.path().join("config.json")).unwrap()).unwrap();
        (folder, settings)
    };
    check(prepare, |(folder, original), rng| {
        let mut settings = original.clone();
        (0..rng.u8(1..=3)).for_each(|_| replace(&mut settings, rng));
        fs::write(folder.0.path().join("config.json"), settings.to_string()).unwrap();
        folder.open()
    });
}
