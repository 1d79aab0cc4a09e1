//! Which files a name stands for.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use raddle_hub::{Error, Location, RepoName};
use serde_json::json;

use crate::SETTINGS;
use crate::mock::{COMMIT, Fault, Mock, content, sha256};

const INDEX: &str = "model.safetensors.index.json";

fn folder_of(files: &[&str]) -> Mock {
    Mock::serving(&[&SETTINGS, files].concat())
}

fn sharded(files: &[&str], shards: [&str; 2]) -> Mock {
    let (mock, index) = (folder_of(files), json!({ "weight_map": { "a": shards[0], "b": shards[1], "c": shards[1] } }));
    mock.server().files.insert(INDEX.to_owned(), index.to_string());
    mock
}

fn assert_holds(folder: &Path, files: &[&[&str]]) {
    let found: BTreeSet<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(found, files.concat().iter().map(Into::into).collect());
}

#[test]
fn only_what_the_model_needs_goes_into_the_standard_layout() {
    let needed = ["model.safetensors", "chat_template.jinja"];
    let mock = folder_of(&[&needed[..], &["pytorch_model.bin", "consolidated.safetensors", "q4_k_m.gguf"]].concat());
    assert_eq!(mock.fetch("acme/tiny").unwrap(), mock.snapshot());
    assert_holds(&mock.snapshot(), &[&SETTINGS, &needed]);
    assert_eq!(fs::read_to_string(mock.repo().join("refs/main")).unwrap(), COMMIT);
    let blob = mock.repo().join("blobs").join(sha256(&content(needed[0])));
    for path in [blob, mock.snapshot().join(needed[0])] {
        assert_eq!(fs::read_to_string(path).unwrap(), content(needed[0]));
    }

    mock.server().requests.clear();
    assert_eq!(mock.fetch("acme/tiny").unwrap(), mock.snapshot());
    assert_eq!(mock.server().requests.len(), 0);
}

#[test]
fn a_folder_is_cached_only_with_all_its_shards() {
    let shards = ["one.safetensors", "two.safetensors"];
    let mock = sharded(&[shards[0], shards[1], "stale.safetensors"], shards);
    mock.server().fault = Some(("GET /large/two", Fault::Status(500)));
    assert!(matches!(mock.fetch("acme/tiny"), Err(Error::Download { cause, .. }) if cause.contains(shards[1])));
    mock.server().fault = None;
    assert_holds(&mock.fetch("acme/tiny").unwrap(), &[&SETTINGS, &[INDEX], &shards]);

    fs::remove_file(mock.snapshot().join(shards[0]).canonicalize().unwrap()).unwrap();
    assert_eq!(fs::read_to_string(mock.fetch("acme/tiny").unwrap().join(shards[0])).unwrap(), content(shards[0]));
}

#[test]
fn no_name_from_the_hub_leads_out_of_the_cache() {
    for shard in ["../outside.safetensors", "pytorch_model.bin"] {
        let result = sharded(&["one.safetensors"], ["one.safetensors", shard]).fetch("acme/tiny");
        assert!(matches!(result, Err(Error::Download { cause, .. }) if cause.contains(shard)));
    }
    let mock = Mock::serving(&["../../../a-Q8_0.gguf", "b-Q4_0.gguf"]);
    assert!(matches!(mock.fetch("acme/tiny:Q8_0"), Err(Error::Unclear { .. })));
    mock.server().commit = "../..".to_owned();
    assert!(matches!(mock.fetch("acme/tiny:Q4_0"), Err(Error::Download { .. })));
    assert_holds(mock.cache.path(), &[]);
}

#[test]
fn a_tag_picks_one_gguf_file() {
    let files = [
        "tiny-Q4_K_M.gguf",
        "tiny-Q4_K_M-imat.gguf",
        "tiny-Q4_K_M-00001-of-00002.gguf",
        "tiny-Q4_K_M-00002-of-00002.gguf",
        "tiny.q4_k.gguf",
        "tiny-BF16.gguf",
        "tiny-f16.gguf",
        "mmproj-tiny-f16.gguf",
        "tiny-Q5_0-imat.gguf",
        "petit modèle #1 50%-Q6_K.gguf",
        "a-Q8_0.gguf",
        "b-Q8_0.gguf",
    ];
    let mock = Mock::serving(&files);
    let tags = [("", 0), (":q4_k_m", 0), (":Q4_K", 4), (":F16", 6), (":bf16", 5), (":Q5_0", 8), (":Q6_K", 9)];
    for (tag, file) in tags.into_iter().chain([(":b-Q8_0", 11), (":tiny-Q4_K_M-imat.gguf", 1)]) {
        let path = mock.fetch(&format!("acme/tiny{tag}")).unwrap();
        assert_eq!(path, mock.snapshot().join(files[file]), "{tag}");
        assert_eq!(fs::read_to_string(path).unwrap(), content(files[file]));
    }
    let choices = |tag: &str| match Mock::serving(&files).fetch(&format!("acme/tiny:{tag}")) {
        Err(Error::Unclear { choices, .. }) => choices,
        other => panic!("{other:?}"),
    };
    assert_eq!(choices("Q8_0"), ["a-Q8_0", "b-Q8_0"]);
    assert!(choices("Q2_K").contains(&"tiny-BF16".to_owned()));
}

#[test]
fn a_split_gguf_file_comes_with_all_its_parts() {
    let parts = ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"];
    let mock = Mock::serving(&parts);
    mock.server().fault = Some(("00002-of", Fault::HangUp));
    assert!(mock.fetch("acme/tiny:Q8_0").is_err());
    mock.server().fault = None;
    assert_eq!(mock.fetch("acme/tiny:Q8_0").unwrap(), mock.snapshot().join(parts[0]));
    assert_eq!(fs::read_to_string(mock.snapshot().join(parts[1])).unwrap(), content(parts[1]));

    let incomplete = Mock::serving(&parts[..1]).fetch("acme/tiny:Q8_0");
    assert!(matches!(incomplete, Err(Error::MissingFile { file, .. }) if file == parts[1]));
}

#[test]
fn a_quantization_stays_cached_when_another_comes_from_a_later_commit() {
    let mock = Mock::serving(&["tiny-Q4_0.gguf", "tiny-Q8_0.gguf"]);
    let first = mock.fetch("acme/tiny:Q4_0").unwrap();
    mock.server().commit = "f".repeat(40);
    assert_ne!(mock.fetch("acme/tiny:Q8_0").unwrap().parent(), first.parent());
    mock.server().fault = Some(("/", Fault::HangUp));
    assert_eq!(mock.fetch("acme/tiny:Q4_0").unwrap(), first);
}

#[test]
fn failures_name_their_cause() {
    let mock = folder_of(&["model.safetensors"]);
    assert!(matches!(mock.fetch("acme/other"), Err(Error::NotFound(_))));
    assert!(matches!(mock.fetch("acme/tiny:Q4_0"), Err(Error::MissingFile { file, .. }) if file.contains("GGUF")));
    for (text, fault, cause) in [
        ("/resolve/", Fault::Status(401), "is gated"),
        ("/", Fault::HangUp, "cannot be reached"),
        ("/api/", Fault::Status(429), "fewer requests"),
        ("/api/", Fault::Garble, "check HF_ENDPOINT"),
    ] {
        mock.server().fault = Some((text, fault));
        let message = mock.fetch("acme/tiny").unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let pickled = folder_of(&["pytorch_model.bin"]).fetch("acme/tiny");
    assert!(matches!(pickled, Err(Error::MissingFile { file, .. }) if file == "model.safetensors"));
}

#[test]
fn only_owner_and_repo_is_a_name_on_the_hub() {
    for argument in ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B", "a/b.GGUF:Q4_K_M", "a/b:c d.gguf"] {
        assert_eq!(Location::of(argument), Location::Hub(RepoName::parse(argument).unwrap()));
        assert_eq!(RepoName::parse(argument).unwrap().to_string(), argument);
    }
    // Tests run in the crate's folder, where the first of these exists.
    let files = ["src/lib.rs", "foo/model.gguf", "foo/x.SafeTensors", "my models/a", "modèles/a", "C:/a", "a/b:"];
    for argument in files.into_iter().chain(["model", "./a", "../a", "/a/b", "a/b/c", "a/"]) {
        assert_eq!(Location::of(argument), Location::Path(argument.into()));
    }
}

#[test]
fn the_hubs_links_stand_for_names() {
    for (link, name) in [
        ("https://huggingface.co/acme/tiny/", "acme/tiny"),
        ("https://huggingface.co/acme/tiny/tree/main", "acme/tiny"),
        ("hf.co/acme/tiny:Q8_0", "acme/tiny:Q8_0"),
        ("https://huggingface.co/acme/tiny/blob/main/a%20b.gguf", "acme/tiny:a b.gguf"),
        ("https://hf.co/acme/tiny/resolve/main/Q8_0/a.gguf?download=true", "acme/tiny:Q8_0/a.gguf"),
    ] {
        assert_eq!(Location::of(link), Location::Hub(RepoName::parse(name).unwrap()));
    }
    // Neither another branch nor another host may quietly become the hub's main branch.
    for link in ["https://huggingface.co/acme/tiny/blob/old/a.gguf", "https://example.com/acme/tiny"] {
        assert_eq!(Location::of(link), Location::Path(link.into()));
    }
}
