//! Runs the loom tests, and shows that they can fail.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{Result, check, root, target};

const SCHEDULER: &str = "test --package raddle-sched --test loom";
const POOL: &str = "test --package raddle-cpu --lib pool::";

/// A file under `crates`, a piece of it, and what a mutant has in its place.
type Mutant = (&'static str, &'static str, &'static str);

const TIMELINE: &str = "raddle-backend/src/timeline.rs";
const QUEUE: &str = "raddle-backend/src/queue.rs";
const THREADS: &str = "raddle-cpu/src/pool.rs";

/// Each weakens one ordering, or drops one wait or notification.
const MUTANTS: [(&str, Mutant); 24] = [
    (SCHEDULER, (TIMELINE, "self.advanced.notify_all();", "")),
    (SCHEDULER, (TIMELINE, " || self.failure.is_some()", "")),
    (SCHEDULER, (TIMELINE, "queue.resume()", "drop(queue.clone())")),
    (SCHEDULER, (TIMELINE, " && !progress.has_settled(value)", "")),
    (SCHEDULER, (TIMELINE, "other.min(value)", "other.max(value)")),
    (SCHEDULER, (QUEUE, "self.called.notify_all();", "")),
    (SCHEDULER, (QUEUE, "self.shared.called.notify_all();", "")),
    (SCHEDULER, (QUEUE, " || backlog.closed;", ";")),
    (SCHEDULER, (QUEUE, "if backlog.duty == Duty::Nobody {\n            self", "if true {\n            self")),
    (SCHEDULER, (QUEUE, "job.waits.iter().try_for_each", "job.waits.iter().skip(1).try_for_each")),
    (SCHEDULER, ("raddle-backend/src/guard.rs", "conflicts.iter()", "conflicts.iter().skip(1)")),
    (SCHEDULER, ("raddle-backend/src/tracker.rs", "users.reservations > 0 || ", "")),
    (SCHEDULER, ("raddle-backend/src/tracker.rs", "users.last_uses.clone()", "users.last_writes.clone()")),
    (SCHEDULER, ("raddle-backend/src/program.rs", "self.last_run.as_ref().map(Timepoint::wait);", "")),
    (SCHEDULER, ("raddle-sched/src/executor/run.rs", "slot.wait()?;", "")),
    (POOL, (THREADS, ".len(), Release)", ".len(), Relaxed)")),
    (POOL, (THREADS, "fetch_update(Acquire,", "fetch_update(Relaxed,")),
    (POOL, (THREADS, "fetch_sub(done, Release)", "fetch_sub(done, Relaxed)")),
    (POOL, (THREADS, "self.unfinished.load(Acquire)", "self.unfinished.load(Relaxed)")),
    (POOL, (THREADS, "self.opened.ring();", "")),
    (POOL, (THREADS, "self.finished.ring();", "")),
    (POOL, (THREADS, "self.board.opened.ring();", "")),
    (POOL, (THREADS, "drop(self.lock.lock());", "")),
    (POOL, (THREADS, "self.sleepers.notify_all();", "")),
];

/// Cargo, building for loom in a folder of its own.
pub fn cargo(args: &str) -> Command {
    let mut command = crate::cargo(args);
    command.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", target().join("loom"));
    command
}

pub fn explore() -> Result {
    [SCHEDULER, POOL].into_iter().try_for_each(|tests| check(&mut cargo(tests)))
}

/// Applies each mutant to a copy of the workspace. It must still compile, and its tests must fail.
pub fn check_mutants() -> Result {
    let copy = target().join("loom").join("mutant");
    fs::remove_dir_all(&copy).ok();
    fs::create_dir_all(&copy)?;
    for part in ["Cargo.toml", "Cargo.lock", "crates", "benches", "tests", "xtask"] {
        copy_tree(&root().join(part), &copy.join(part))?;
    }
    let in_copy = |tests: &str| {
        let mut command = cargo(tests);
        command.current_dir(&copy).arg("--quiet");
        command
    };
    for tests in [SCHEDULER, POOL] {
        check(&mut in_copy(tests))?;
    }
    let mut survivors = 0;
    for (tests, (file, old, new)) in MUTANTS {
        let path = copy.join("crates").join(file);
        let original = fs::read_to_string(&path)?;
        if original.matches(old).count() != 1 {
            return Err(format!("{file} does not hold {old:?} exactly once").into());
        }
        fs::write(&path, original.replace(old, new))?;
        let build = in_copy(tests).arg("--no-run").output()?;
        if !build.status.success() {
            return Err(String::from_utf8_lossy(&build.stderr).into());
        }
        let has_survived = in_copy(tests).output()?.status.success();
        fs::write(&path, original)?;
        survivors += usize::from(has_survived);
        println!("{}: {file}: {old:?} -> {new:?}", if has_survived { "SURVIVED" } else { "caught" });
    }
    if survivors == 0 { Ok(()) } else { Err(format!("{survivors} mutants survived").into()) }
}

fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    if from.is_file() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?
        .try_for_each(|entry| entry.and_then(|entry| copy_tree(&entry.path(), &to.join(entry.file_name()))))
}
