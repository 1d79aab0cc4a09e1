//! Watches what the host and the devices really do, and reports every hazard among them.
//!
//! The verifier proves plans; this watches executions, so it also catches a wrong executor, a wrong backend and
//! `unsafe` user code.
//!
//! - **It decides from ordering, not from timing.** Each actor has a vector clock that only waits and barriers
//!   advance. Work is checked when it is queued, so a race is reported before it can happen, however lucky the run.
//! - **It knows memory by its physical address**, so two handles on the same bytes collide.
//! - **It follows indices** where the host wrote them, down to the rows of a state and the pages of a KV pool.
//! - **It forgets what the host has waited for**, so its memory stays flat.
//!
//! `SANITIZE=1` installs one that prints the first report and exits with [`EXIT_CODE`]. To collect reports instead,
//! give your own [`Sanitizer`] to the devices as their observer.

mod access;
mod checker;
mod clocks;
mod imports;
mod pages;
mod process;
mod report;
mod rules;
mod shadow;
mod submission;
mod wording;

use parking_lot::Mutex;
use raddle_backend::{Event, Observer};

use self::checker::Checker;
pub use self::process::{EXIT_CODE, from_environment};
pub use self::report::{Hazard, Report, Summary};

/// An observer that collects reports.
#[derive(Default)]
pub struct Sanitizer(Mutex<Checker>);

impl Sanitizer {
    /// The reports since the last call, oldest first. At most a thousand are kept.
    pub fn take_reports(&self) -> Vec<Report> {
        std::mem::take(&mut self.0.lock().reports)
    }

    /// What has been checked so far.
    pub fn summary(&self) -> Summary {
        self.0.lock().summary()
    }
}

impl Observer for Sanitizer {
    fn observe(&self, event: &Event<'_>) {
        self.0.lock().observe(event);
    }
}
