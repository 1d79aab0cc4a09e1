//! What people give in place of a model.

use std::fs;

use raddle_model::{ErrorKind, Impostor, Model};

use crate::fixture;
use crate::folder::Folder;
use crate::gguf::{File, Setting};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n";
const WEB_PAGE: &[u8] = b"\n<!DOCTYPE html>\n<html><title>404</title></html>";

#[track_caller]
fn impostor(fault: ErrorKind) -> Impostor {
    if let ErrorKind::NotAModel(impostor) = fault { impostor } else { panic!("not recognised: {fault}") }
}

#[test]
fn an_absent_or_unknown_file_is_described() {
    let error = Model::open("absent/model.gguf").unwrap_err();
    assert!(matches!(error.kind, ErrorKind::NotFound));
    assert_eq!(error.to_string(), "absent/model.gguf: no such file or folder");
    assert!(File(b"Entry not found".to_vec()).fault().to_string().ends_with("starts with \"Entry not found\""));
}

#[test]
fn a_file_is_recognised_by_its_start_wherever_it_lies() {
    for (bytes, expected) in [
        (&b""[..], Impostor::Empty),
        (&[0; 4096], Impostor::Empty),
        (WEB_PAGE, Impostor::WebPage),
        (LFS_POINTER, Impostor::LfsPointer),
        (b"tjgg\x03\0\0\0\0\x7d\0\0", Impostor::Ggml),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\x12\0archive/data.pkl", Impostor::Pickle),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", Impostor::Pickle),
    ] {
        assert_eq!(impostor(File(bytes.to_vec()).fault()), expected);
        for name in ["model-00002-of-00002.safetensors", "config.json"] {
            let error = Folder::of("llama3").edit(name, |_| bytes.to_vec()).open().unwrap_err();
            assert!(error.path.ends_with(name));
            assert_eq!(impostor(error.kind), expected);
        }
    }
}

#[test]
fn a_gguf_file_says_that_it_is_no_model() {
    let of_type = |kind: &str| impostor(File::of("llama").with("general.type", Setting::Text(kind)).fault());
    assert_eq!(of_type("adapter"), Impostor::Adapter);
    assert_eq!(of_type("mmproj"), Impostor::Projector);
    assert_eq!(of_type("imatrix"), Impostor::ImportanceMatrix);
    assert_eq!(impostor(File::of("gpt2").rename("gpt2", "clip").fault()), Impostor::Projector);
    assert_eq!(impostor(Model::open(fixture("../text/gpt-2.gguf")).unwrap_err().kind), Impostor::Vocabulary);
}

#[test]
fn a_folder_says_what_it_has_in_place_of_weights() {
    let with = |name: &str| {
        let folder = Folder::of("mistral");
        fs::rename(folder.0.path().join("model.safetensors"), folder.0.path().join(name)).unwrap();
        folder
    };
    assert_eq!(impostor(with("pytorch_model.bin").fault()), Impostor::Pickle);
    assert_eq!(impostor(with("adapter_config.json").fault()), Impostor::Adapter);
    let adapter = with("adapter_model.safetensors");
    let error = Model::open(adapter.0.path().join("adapter_model.safetensors")).unwrap_err();
    assert_eq!(impostor(error.kind), Impostor::Adapter);
}

#[test]
fn oversized_settings_are_refused_unread() {
    let folder = Folder::of("mistral");
    fs::File::options().write(true).open(folder.0.path().join("config.json")).unwrap().set_len(1 << 30).unwrap();
    assert!(matches!(folder.fault(), ErrorKind::Malformed(fault) if fault.contains("limit")));
}
