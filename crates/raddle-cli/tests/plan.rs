//! `raddle plan`, machine files and memory limits, as users meet them.
#![cfg(feature = "vulkan")]

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

const MODEL: &str = "../../tests/data/families/llama.gguf";
const CARD: &str = "../../docs/machines/card-8gb.toml";

/// The exit status, and what went to standard output or else to standard error.
fn raddle(cache: &Path, args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raddle"));
    // With no driver, there is only the CPU to measure.
    command.args(args).env("XDG_CACHE_HOME", cache).env("VK_DRIVER_FILES", cache.join("none.json"));
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = if output.status.success() { output.stdout } else { output.stderr };
    (output.status.code().unwrap(), String::from_utf8(text).unwrap())
}

fn plan(cache: &Path, args: &[&str]) -> (i32, String) {
    raddle(cache, &[&["plan", "-m", MODEL], args].concat())
}

#[test]
fn a_described_machine_is_planned_for_in_every_format_however_its_file_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (_, summary) = plan(folder.path(), &["--machine", CARD, "-o", "summary"]);
    assert!(summary.contains("vulkan:0: attention of") && summary.contains("Predicted generation"), "{summary}");
    assert!(plan(folder.path(), &["--machine", CARD]).1.ends_with(&summary));
    let picture = plan(folder.path(), &["--machine", CARD, "-o", "svg"]).1;
    assert!(picture.starts_with("<svg") && picture.contains("Generation, predicted"), "{picture}");
    let json: Value = plan(folder.path(), &["--machine", CARD, "-o", "json"]).1.parse().unwrap();
    assert_eq!((&json["report"]["context"], &json["devices"][0]), (&512.into(), &"vulkan:0".into()));

    // As PowerShell's redirection saves it.
    let text = format!("\u{feff}{}", std::fs::read_to_string(CARD).unwrap().replace('\n', "\r\n"));
    let file = folder.path().join("wide.toml");
    std::fs::write(&file, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    assert_eq!(plan(folder.path(), &["--machine", file.to_str().unwrap(), "-o", "summary"]), (0, summary));
}

#[test]
#[cfg(target_os = "linux")]
fn this_machine_describes_itself_and_a_damaged_measurement_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let (file, (status, description)) =
        (folder.path().join("here.toml"), raddle(folder.path(), &["devices", "-o", "toml"]));
    assert!(status == 0 && description.contains("[host.rates]"), "{description}");
    std::fs::write(&file, description).unwrap();
    let speed = |args: &[&str]| {
        let json: Value = plan(folder.path(), &[args, &["-o", "json"]].concat()).1.parse().unwrap();
        json["report"]["generation"]["tokens_per_second"].as_f64().unwrap()
    };
    assert_eq!(speed(&["--machine", file.to_str().unwrap()]), speed(&[]));

    let rates = std::fs::read_dir(folder.path().join("raddle/rates")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&rates, "bandwidth = ").unwrap();
    assert!(speed(&[]) > 0.0 && std::fs::read_to_string(rates).unwrap().contains("hand_over"));
}

#[test]
fn what_cannot_be_honoured_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (args, status, cause) in [
        (&["--device", "cpu", "-c", "16000000", "--memory-limit", "host=1GiB"][..], 1, "What would fit: -c "),
        (&["--machine", CARD, "-ngl", "99", "--memory-limit", "vulkan=10KiB"], 1, "of vulkan:0"),
        (&["--device", "cpu", "--memory-limit", "vulkan=1GiB"], 1, "not among the devices"),
        (&["--memory-limit", "host=8"], 2, "not a memory limit"),
        (&["--machine", "Cargo.toml"], 1, "Cargo.toml does not describe a machine"),
        (&["--machine", CARD, "--device", "wgpu"], 1, "the description has no such device"),
    ] {
        let (found, message) = plan(folder.path(), args);
        assert!(found == status && message.contains(cause), "{args:?}: {message}");
    }
    assert!(!folder.path().join("raddle/rates").exists(), "a refusal waits for no measurement");
}
