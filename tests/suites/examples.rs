//! Runs the examples of the `raddle` package, which `cargo xtask test` builds.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output};

fn example(name: &str, args: &[&str], sanitize: &str) -> Option<Output> {
    let Some(folder) = std::env::var_os("RADDLE_TEST_EXAMPLES") else {
        // The test harness captures `eprintln!`, but not the stream itself.
        writeln!(std::io::stderr(), "SKIPPED: the example {name}; `cargo xtask test` builds and runs it").ok();
        return None;
    };
    Some(Command::new(PathBuf::from(folder).join(name)).args(args).env("SANITIZE", sanitize).output().unwrap())
}

fn assert_clean(name: &str, args: &[&str]) {
    let Some(output) = example(name, args, "1") else { return };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stderr.lines().last().unwrap().starts_with("RaddleSanitizer: 0 hazards in "),
        "{stderr}"
    );
}

#[test]
fn custom_graph_runs_on_every_backend() {
    assert_clean("custom_graph", &["cpu"]);
    raddle_vulkan::testing::adapter().inspect(|_| assert_clean("custom_graph", &["vulkan"]));
    raddle_wgpu::testing::adapter().inspect(|_| assert_clean("custom_graph", &["wgpu"]));
}

#[test]
fn chat_answers_and_the_library_prints_nothing() {
    let Some(output) = example("chat", &["data/families/llama", "Hello"], "0") else { return };
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success() && output.stdout.ends_with(b"\n"));
}

#[test]
fn custom_backend_runs() {
    assert_clean("custom_backend", &[]);
}

#[test]
fn uma_race_corrupts_only_in_its_planted_form() {
    let Some(output) = raddle_vulkan::testing::adapter().and_then(|_| example("uma_race", &[], "0")) else { return };
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(
        stdout.starts_with("Safe: of 4096 tokens, 0 are corrupted on Vulkan and 0 under late reads\nPlanted"),
        "{stdout}"
    );
    assert!(stdout.ends_with("and 4032 under late reads\n"), "{stdout}");
}

#[test]
fn uma_race_is_reported_every_time() {
    for _ in raddle_vulkan::testing::adapter().map_or(0..0, |_| 0..100) {
        let Some(output) = example("uma_race", &[], "1") else { return };
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(66), "{stderr}");
        let parts =
            ["RaddleSanitizer: write-after-read", "tensor \"tokens\"", "on vulkan:0", "uma_race.rs", "get_rows"];
        assert!(parts.iter().all(|part| stderr.contains(part)), "{stderr}");
    }
}
