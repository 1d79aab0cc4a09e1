//! The workspace's commands. It has no dependencies, so that `cargo xtask run` starts building at once.

mod loom;
mod soak;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

const USAGE: &str = "\
cargo xtask COMMAND

  run ARGS...        build in release, then `raddle run ARGS...`, or `raddle ARGS...` if they start with a command
  test [ARGS...]     run every test and example; ARGS go to `cargo test`
  lint               rustfmt, clippy and rustdoc, with warnings as errors
  loom [--mutants]   explore the synchronisation under loom; --mutants checks that broken versions fail
  neon [ARGS...]     test the CPU backend for 64-bit Arm under qemu-user; ARGS go to `cargo test`
  soak [CASES]       the scheduler's property test, on a million cases by default
  bench [ARGS...]    time Raddle beside its peers; see `cargo xtask bench --help`";

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let mut args = std::env::args_os().skip(1);
    let (command, args) = (args.next().unwrap_or_default(), Vec::from_iter(args));
    let outcome = match (command.to_str(), args.first().and_then(|first| first.to_str())) {
        (Some("run"), first) => {
            let implied = first.is_none_or(|first| first.starts_with('-')).then_some("run");
            return pass_on(cargo_here("run --release --package raddle-cli --").args(implied).args(args));
        }
        (Some("bench"), _) => match check(&mut cargo("build --release --package raddle-cli")) {
            Ok(()) => return pass_on(&mut bench(&args)),
            failure => failure,
        },
        (Some("test"), _) => test(&args),
        (Some("lint"), None) => lint(),
        (Some("loom"), None) => loom::explore(),
        (Some("loom"), Some("--mutants")) => loom::check_mutants(),
        (Some("neon"), _) => neon(&args),
        (Some("soak"), cases) => soak::run(cases.unwrap_or("1000000")),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), |target| root().join(target))
}

/// Cargo in the caller's folder, so that the paths among a program's arguments keep their meaning.
fn cargo_here(args: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(args.split_whitespace());
    command
}

fn cargo(args: &str) -> Command {
    let mut command = cargo_here(args);
    command.current_dir(root());
    command
}

fn check(command: &mut Command) -> Result {
    let status = command.status()?;
    if status.success() { Ok(()) } else { Err(format!("{command:?} ended with {status}").into()) }
}

/// Runs `command` and ends as it does.
fn pass_on(command: &mut Command) -> ExitCode {
    let status = command.status().inspect_err(|error| eprintln!("error: cannot run {command:?}: {error}"));
    status.ok().and_then(|status| u8::try_from(status.code()?).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

fn bench(args: &[OsString]) -> Command {
    let mut command = cargo_here("run --release --package raddle-bench --bin versus --");
    let raddle = target().join("release").join(format!("raddle{}", std::env::consts::EXE_SUFFIX));
    command.arg("--raddle").arg(raddle).arg("--models").arg(target().join("models")).args(args);
    command
}

fn test(args: &[OsString]) -> Result {
    // One build for everything that follows, so that features are resolved once.
    check(&mut cargo("build --workspace --bins --examples --tests"))?;
    let built = target().join("debug");
    let fetched = Command::new(built.join("fetch-smollm2")).stderr(Stdio::inherit()).output()?;
    let mut tests = cargo("test --workspace --no-fail-fast");
    if fetched.status.success() {
        tests.env("RADDLE_TEST_SMOLLM2", String::from_utf8(fetched.stdout)?.trim_end());
    } else if std::env::var_os("CI").is_some() {
        return Err("the tests on real weights may not be skipped in CI".into());
    }
    // Tests neither see the user's measured rates and pipelines, nor those of an earlier run. A driver's cache stays.
    let cache = target().join("test-cache");
    std::fs::remove_dir_all(cache.join("raddle")).ok();
    std::fs::create_dir_all(&cache)?;
    check(tests.env("XDG_CACHE_HOME", cache).env("RADDLE_TEST_EXAMPLES", built.join("examples")).args(args))
}

fn neon(args: &[OsString]) -> Result {
    const TARGET: &str = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU";
    let mut tests = cargo("test --target aarch64-unknown-linux-gnu --package raddle-cpu --test cpu");
    tests.env(format!("{TARGET}_LINKER"), "aarch64-linux-gnu-gcc");
    // This processor has every extension, so no test is skipped for want of dot products.
    tests.env(format!("{TARGET}_RUNNER"), "qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu");
    // The other tests take many minutes in an emulator.
    check(tests.args(args).args(["--", "neon::", "interface::", "identity::experts", "identity::a_chosen"]))
}

fn lint() -> Result {
    check(&mut cargo("fmt --all --check"))?;
    check(&mut cargo("clippy --workspace --all-targets -- -D warnings"))?;
    check(&mut cargo("clippy --package raddle --no-default-features -- -D warnings"))?;
    check(
        loom::cargo("clippy --package raddle-cpu --package raddle-sched --tests -- -D warnings").current_dir(root()),
    )?;
    check(cargo("doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}
