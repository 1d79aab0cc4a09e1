//! What a test does on a machine that has no GPU driver.

use std::io::Write;
use std::sync::Once;

use crate::diagnosis::Unavailable;

/// What was `found`, or else `None` after saying, once in a process, that the tests of `api` are skipped.
///
/// # Panics
/// If nothing was found and the variable `CI` is set, or if there is a driver and it failed.
pub fn found_or_skip<T>(api: &str, found: Result<T, Unavailable>) -> Option<T> {
    static NOTICE: Once = Once::new();
    let why = match found {
        Ok(found) => return Some(found),
        Err(Unavailable::Failed(fault)) => panic!("{api} failed: {fault}"),
        Err(why) => why,
    };
    let advice = "They need no GPU: Debian's mesa-vulkan-drivers has a driver that runs on the processor.";
    assert!(std::env::var_os("CI").is_none(), "the tests on {api} may not be skipped in CI, but {why}. {advice}");
    // The test harness captures `eprintln!`, but not the stream itself.
    NOTICE.call_once(|| drop(writeln!(std::io::stderr(), "SKIPPED: the tests on {api}, because {why}. {advice}")));
    None
}
