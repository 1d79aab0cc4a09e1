//! The scheduler's property test at length, with a different seed on each core.

use crate::{Result, cargo, check};

const TEST: &str = "test --release --package raddle-sched --test scheduler";

pub fn run(cases: &str) -> Result {
    let cases: usize = cases.parse().map_err(|_| format!("{cases:?} is not a number of cases"))?;
    check(cargo(TEST).arg("--no-run"))?;
    let cores = std::thread::available_parallelism()?.get();
    let start = |seed: usize| {
        let mut test = cargo(TEST);
        test.env("RADDLE_CASES", cases.div_ceil(cores).to_string()).env("RADDLE_SEED", seed.to_string());
        test.args(["--quiet", "--", "--nocapture", "random::"]).spawn()
    };
    let mut failures = 0;
    for mut child in (1..=cores).map(start).collect::<std::io::Result<Vec<_>>>()? {
        failures += usize::from(!child.wait()?.success());
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of {cores} seeds failed").into()) }
}
