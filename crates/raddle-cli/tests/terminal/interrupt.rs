//! Ctrl-C ends the program in the middle of its work, on every kind of device.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

const MODEL: &str = "../../tests/data/families/llama.gguf";
const SIGINT: i32 = 2;

#[test]
fn ctrl_c_ends_a_run_that_has_far_to_go() {
    let has_driver = raddle_vulkan::testing::adapter().is_some();
    let gpus = [("vulkan", cfg!(feature = "vulkan")), ("wgpu", cfg!(feature = "wgpu"))];
    let gpus = gpus.into_iter().filter(|&(_, is_built)| is_built && has_driver).map(|(name, _)| name);
    for device in gpus.chain(["cpu"]) {
        let mut bench = Command::new("env");
        // Tests that a shell has put in the background inherit an ignored signal.
        bench.args(["--default-signal=INT", env!("CARGO_BIN_EXE_raddle")]);
        // The first row is printed at once, and then the devices stay busy.
        bench.args(["bench", "-m", MODEL, "--device", device, "-p", "0", "-r", "1", "-n"]);
        let mut child = bench.arg(format!("1{}", ",500".repeat(2000))).stdout(Stdio::piped()).spawn().unwrap();
        let (mut out, mut printed) = (child.stdout.take().unwrap(), Vec::new());
        while !printed.ends_with(b"tg1") {
            let mut byte = [0];
            out.read_exact(&mut byte).unwrap();
            printed.extend(byte);
        }
        assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
        // A program that went on would now fail at its next row.
        drop(out);
        assert_eq!(child.wait().unwrap().signal(), Some(SIGINT), "on {device}");
    }
}
