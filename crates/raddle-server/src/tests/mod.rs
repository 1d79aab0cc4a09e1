//! The families' formats against their real templates, and a server on a tiny model against raw requests.

mod client;
mod families;
mod guards;
mod parameters;
mod reading;

use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data").join(name)
}
