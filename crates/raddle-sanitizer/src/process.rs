//! The sanitizer that `SANITIZE=1` installs for the whole process.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use raddle_backend::{Event, Observer};

use crate::Sanitizer;

/// The exit status after a report, the same as ThreadSanitizer's.
pub const EXIT_CODE: i32 = 66;

/// Ends the process at the first report, before the hazard can do harm.
struct Halting(Sanitizer);

static INSTALLED: LazyLock<Option<Arc<Halting>>> = LazyLock::new(|| {
    std::env::var_os("SANITIZE").filter(|value| !value.is_empty() && value != "0")?;
    // SAFETY: the function takes nothing, does not unwind, and uses only statics that are never dropped.
    unsafe { libc::atexit(summarize) };
    Some(Arc::new(Halting(Sanitizer::default())))
});

/// The process's sanitizer, if the variable `SANITIZE` is set to anything but 0.
pub fn from_environment() -> Option<Arc<dyn Observer>> {
    Some(INSTALLED.clone()?)
}

extern "C" fn summarize() {
    if let Some(Halting(sanitizer)) = INSTALLED.as_deref() {
        writeln!(std::io::stderr(), "RaddleSanitizer: {}", sanitizer.summary()).ok();
    }
}

impl Observer for Halting {
    fn observe(&self, event: &Event<'_>) {
        let mut checker = self.0.0.lock();
        checker.observe(event);
        if let Some(report) = checker.reports.first() {
            writeln!(std::io::stderr(), "{report}").ok();
            // SAFETY: it has no preconditions. `exit` would run drivers' destructors under their working threads.
            unsafe { libc::_exit(EXIT_CODE) };
        }
    }
}
