//! The program as users and scripts meet it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

const MODEL: &str = "../../tests/data/families/llama.gguf";

fn raddle(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raddle"));
    // Mesa's drivers complain on standard error where this is unset.
    command.args(args).env("XDG_RUNTIME_DIR", std::env::temp_dir()).stdin(Stdio::null());
    command
}

fn on_cpu(command: &str, args: &[&str]) -> Command {
    raddle(&[&[command, "-m", MODEL, "--device", "cpu"], args].concat())
}

fn succeed(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{command:?}: {stderr}");
    (stdout, stderr)
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command).0).unwrap()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn smollm2_answers_on_the_cpu_on_vulkan_and_split_and_the_sanitizer_changes_nothing() {
    let Ok(model) = std::env::var("RADDLE_TEST_SMOLLM2") else {
        // The test harness captures `eprintln!`, but not the stream itself.
        writeln!(std::io::stderr(), "SKIPPED: a test on real weights; `cargo xtask test` downloads them").ok();
        return;
    };
    let setups = [&["--device", "cpu"][..], &["--device", "vulkan"], &["--device", "vulkan", "-ngl", "15"]];
    let has_vulkan = cfg!(feature = "vulkan") && raddle_vulkan::testing::adapter().is_some();
    for devices in &setups[..if has_vulkan { 3 } else { 1 }] {
        let mut run = raddle(&["run", "-m", &model, "-p", "What is the capital of France?", "--temp", "0", "-n", "7"]);
        let (answer, messages) = succeed(run.args(*devices).env("SANITIZE", "1"));
        assert_eq!(answer, "The capital of France is Paris.\n");
        assert!(messages.starts_with("RaddleSanitizer: 0 hazards in ") && messages.lines().count() == 1, "{messages}");

        let [plain, sanitized] = ["0", "1"].map(|sanitize| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut logits = raddle(&[
                "logits",
                "-m",
                &model,
                "--tokens",
                "1,504,3575,282,4649",
                "-ub",
                "1",
                "-o",
                text(file.path()),
            ]);
            assert_eq!(succeed(logits.args(*devices).env("SANITIZE", sanitize)).1.is_empty(), sanitize == "0");
            std::fs::read(file.path()).unwrap()
        });
        assert!(plain == sanitized && plain.len() == 128 + 5 * 49152 * 4);
    }
}

#[test]
fn each_error_is_one_message_that_names_its_cause() {
    let (folder, model) = (tempfile::tempdir().unwrap(), std::fs::read(MODEL).unwrap());
    let file = |name: &str, bytes: &[u8]| {
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).map(|()| text(&path).to_owned()).unwrap()
    };
    let edited = |after: &[u8], skip: usize, new: &[u8]| {
        let at = model.windows(after.len()).position(|window| window == after).unwrap() + after.len() + skip;
        [&model[..at], new, &model[at + new.len()..]].concat()
    };
    // A string's type and length take 12 bytes, and a matrix's rank and dimensions 20.
    let architecture = file("mamba.gguf", &edited(b"general.architecture", 12, b"mamba"));
    let weight_type = file("iq.gguf", &edited(b"blk.0.ffn_up.weight", 20, &16u32.to_le_bytes()));
    let (truncated, latin1) = (file("short.gguf", &model[..model.len() - 100]), file("latin1.txt", b"caf\xe9"));
    let (long, kept) = ("word ".repeat(200), file("kept.npy", b"kept"));
    let cases = [
        (raddle(&["run", "-m", "no/such.gguf", "-p", "hi"]), "no/such.gguf"),
        (raddle(&["run", "-m", &truncated, "-p", "hi"]), "the file is truncated"),
        (raddle(&["run", "-m", &architecture, "-p", "hi"]), "mamba"),
        (raddle(&["run", "-m", &weight_type, "-p", "hi"]), "IQ2_XXS"),
        (on_cpu("run", &["-p", &long]), "do not fit the context of 512"),
        (on_cpu("run", &["-p", "hello there", "-c", "8"]), "raise the context with -c"),
        (on_cpu("run", &[]), "the prompt is empty"),
        (on_cpu("run", &["-f", "no-such.txt"]), "cannot read no-such.txt"),
        (on_cpu("run", &["-f", &latin1]), "save it as UTF-8"),
        (on_cpu("logits", &["--tokens", "1,9999", "-o", &kept]), "9999 is not in the model's vocabulary"),
        (on_cpu("logits", &["--tokens", "1", "-o", "no/such/folder.npy"]), "cannot write no/such/folder.npy"),
        (raddle(&["run", "-m", MODEL, "-p", "hi", "--device", "vulkan:99"]), "vulkan:99 cannot be used"),
    ];
    for (mut command, cause) in cases {
        let output = command.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{command:?}: {message}");
        assert!(message.starts_with("error: ") && message.contains(cause) && message.lines().count() == 1, "{message}");
    }
    assert_eq!(std::fs::read(kept).unwrap(), b"kept");
}

#[test]
fn wrong_usage_exits_2() {
    let cases =
        [&["-p", "a", "-f", "b"][..], &["-ub", "0"], &["-t", "0"], &["--temp", "-1"], &["--top-p", "2"], &["--frob"]];
    let devices = ["gpu", "cpu,cpu", "vulkan:x", ""].map(|name| raddle(&["run", "-m", MODEL, "--device", name]));
    for mut command in cases.map(|args| on_cpu("run", args)).into_iter().chain(devices).chain([raddle(&["run"])]) {
        assert_eq!(command.output().unwrap().status.code(), Some(2), "{command:?}");
    }
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let closed = || std::io::pipe().unwrap().1;
    let commands = [
        on_cpu("run", &["-p", "hi"]),
        on_cpu("plan", &[]),
        on_cpu("bench", &["-p", "1", "-n", "0", "-r", "1"]),
        raddle(&["tokenize", "-m", MODEL, "-p", "hi"]),
        raddle(&["inspect", "-m", MODEL]),
        raddle(&["inspect", "-m", MODEL, "-o", "json"]),
        raddle(&["devices"]),
        raddle(&["completions", "bash"]),
        raddle(&["--help"]),
    ];
    let logits = cfg!(unix).then(|| on_cpu("logits", &["--tokens", "1", "-o", "/dev/stdout"]));
    for mut command in commands.into_iter().chain(logits) {
        assert_eq!(succeed(command.stdout(closed())).1, "", "{command:?}");
    }
    // Nor does it matter that nobody reads a note or an error.
    assert!(succeed(on_cpu("run", &["--raw", "-p", "hi", "--temp", "0", "-c", "4"]).stderr(closed())).0.len() > 1);
    assert_eq!(raddle(&["inspect", "-m", "absent"]).stderr(closed()).status().unwrap().code(), Some(1));
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let (script, _) = succeed(&mut raddle(&["completions", shell]));
        assert!(script.contains("inspect") && script.contains("memory-limit"), "{shell}");
    }
}

#[test]
fn with_no_vulkan_driver_auto_goes_on_and_naming_it_fails() {
    let run = |device: &str| {
        let mut command = raddle(&["run", "-m", MODEL, "-p", "hi", "-n", "1", "--device", device]);
        command.env("VK_DRIVER_FILES", "none.json").env("VK_ICD_FILENAMES", "none.json").output().unwrap()
    };
    let (auto, named) = (run("auto"), run("vulkan"));
    assert_eq!((auto.status.code(), named.status.code()), (Some(0), Some(1)));
    if cfg!(target_os = "linux") {
        let note = String::from_utf8(auto.stderr).unwrap();
        assert!(note.starts_with("running on the CPU: ") && note.lines().count() == 1, "{note}");
    }
}

#[test]
fn a_prompt_gives_the_same_tokens_however_it_is_saved() {
    let tokens = |flag: &str, value: &str| json(&mut raddle(&["tokenize", "-m", MODEL, flag, value]));
    let (prompt, file) = ("-ub é\\n\nx\n", tempfile::NamedTempFile::new().unwrap());
    let utf16: Vec<u8> = format!("\u{feff}{prompt}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [prompt.into(), format!("\u{feff}{prompt}").into(), prompt.replace('\n', "\r\n").into(), utf16] {
        std::fs::write(file.path(), bytes).unwrap();
        assert_eq!(tokens("-f", text(file.path())), tokens("-p", prompt));
    }
    assert_ne!(tokens("-p", prompt), tokens("-p", prompt.trim_end()));
    assert_eq!(tokens("-p", "-ub").as_array().unwrap().len(), 3);
}

#[test]
fn the_last_of_a_repeated_flag_counts_and_one_that_cannot_says_so() {
    let run = |args: &[&str]| succeed(on_cpu("run", &["-p", "hi", "-n", "9", "--seed", "1"]).args(args));
    assert_eq!(run(&["--top-k", "1", "--top-k", "-1"]), run(&["--top-k", "0"]));
    assert!(run(&["--thinking", "off"]).1.starts_with("warning: --thinking changes nothing"));
}

#[test]
fn a_seed_repeats_a_reply() {
    let reply =
        |seed: &str| succeed(&mut on_cpu("run", &["--raw", "-p", "hi", "-n", "30", "--temp", "2", "--seed", seed]));
    assert_eq!(reply("1"), reply("1"));
    assert_ne!(reply("1"), reply("2"));
}

#[test]
fn each_penalty_changes_a_reply_that_repeats_itself() {
    let reply = |flags: &[&str]| succeed(on_cpu("run", &["--raw", "-p", "hi", "-n", "99", "--temp", "0"]).args(flags));
    for (flag, off) in [("--repeat-penalty", "1"), ("--presence-penalty", "0"), ("--frequency-penalty", "0")] {
        assert!(reply(&[flag, off]) == reply(&[]) && reply(&[flag, "50"]) != reply(&[]), "{flag}");
    }
}

#[test]
fn no_device_draws_a_suppressed_token() {
    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir("../../tests/data/families/gemma4").unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let allowed = json(&mut raddle(&["tokenize", "-m", text(folder.path()), "-p", "xy"]));
    // The last of these are past the vocabulary.
    let others = Vec::from_iter((0..300).filter(|&token| !allowed.as_array().unwrap().contains(&token.into())));
    let settings = serde_json::json!({ "suppress_tokens": others });
    std::fs::write(folder.path().join("generation_config.json"), settings.to_string()).unwrap();
    let has_vulkan = cfg!(feature = "vulkan") && raddle_vulkan::testing::adapter().is_some();
    for device in ["cpu"].into_iter().chain(has_vulkan.then_some("vulkan")) {
        let mut run = raddle(&["run", "-m", text(folder.path()), "--device", device, "--raw", "-p", "x", "-n", "30"]);
        let (reply, _) = succeed(run.args(["--temp", "1000000", "--top-p", "1", "--min-p", "0", "--seed", "1"]));
        assert_eq!(reply.matches(['x', 'y']).count(), 30, "{device}: {reply}");
    }
}

#[test]
fn logits_are_a_numpy_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    succeed(&mut on_cpu("logits", &["--tokens", "1,2", "--tokens", "3", "-o", text(file.path())]));
    let bytes = std::fs::read(file.path()).unwrap();
    assert!(
        bytes.starts_with(b"\x93NUMPY\x01\x00\x76\x00{'descr': '<f4', 'fortran_order': False, 'shape': (3, 272), } ")
    );
    assert_eq!((bytes[127], bytes.len()), (b'\n', 128 + 3 * 272 * 4));
}

#[test]
fn bench_prints_llama_benchs_rows_and_a_trace() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let rows = json(&mut on_cpu(
        "bench",
        &["-p", "20", "-n", "4", "-d", "0,70", "-r", "2", "-o", "json", "--trace", text(trace.path())],
    ));
    let rows = rows.as_array().unwrap();
    let tests: Vec<[u64; 3]> =
        rows.iter().map(|row| ["n_prompt", "n_gen", "n_depth"].map(|key| row[key].as_u64().unwrap())).collect();
    assert_eq!(tests, [[20, 0, 0], [0, 4, 0], [20, 0, 70], [0, 4, 70]]);
    assert!(rows.iter().all(|row| row["avg_ts"].as_f64() > Some(0.0) && row["stddev_ts"].is_f64()));
    let trace: Value = serde_json::from_slice(&std::fs::read(trace.path()).unwrap()).unwrap();
    assert_eq!([0, 1].map(|track| &trace["traceEvents"][track]["args"]["name"]), ["host", "cpu"]);
}

#[test]
fn plan_and_devices_speak_json() {
    let plan = json(&mut on_cpu("plan", &["-o", "json", "--tokens", "3"]));
    assert_eq!((&plan["capacity"]["tokens"], &plan["steps"][0]["commands"][0]["op"]), (&4.into(), &"get_rows".into()));
    assert!(succeed(&mut on_cpu("plan", &["-o", "dot"])).0.starts_with("digraph"));
    let listing = json(&mut raddle(&["devices", "-o", "json"]));
    assert!(
        listing["devices"][0]["access"][0]["name"] == "cpu"
            && listing["devices"][0]["pools"][0]["bytes"].as_u64() > Some(0)
    );
}
