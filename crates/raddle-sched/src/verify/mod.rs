//! Proves a plan sound before it runs. It shares no logic with the passes: it knows only the graph, what ops declare,
//! what devices promise, and the meaning of a plan.
//!
//! [`structure`] checks each command by itself. [`flow`] then runs the plan on names instead of numbers, keeping
//! track of what every byte holds and of who is ordered after whom.

mod flow;
mod shadow;
mod structure;

use std::fmt;

use crate::machine::Machine;
use crate::plan::Plan;

/// What a sound plan guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Every node runs once, as the kernel that the graph describes, on a device that supports it.
    Faithful,
    /// Every region is aligned, within its buffer and large enough.
    InBounds,
    /// Only those who can reach a buffer touch it.
    Reachable,
    /// What overlapping runs share is constant, or private to one queue.
    RunsApart,
    /// A step waits only for earlier ones.
    NoDeadlock,
    /// Conflicting accesses are ordered.
    Ordered,
    /// Every read sees the write that the graph means.
    RightValue,
    /// Writes to non-coherent memory are flushed or invalidated before the other side reads them.
    Visible,
}

/// A way in which a plan is unsound.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// What is broken.
    pub rule: Rule,
    /// Where, and by what.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rule {:?})", self.detail, self.rule)
    }
}

impl std::error::Error for Violation {}

/// Checks every [`Rule`], for all live row counts and all values of the indices, in time linear in the plan's size.
pub fn verify(plan: &Plan, machine: &Machine) -> Result<(), Violation> {
    structure::check(plan, machine)?;
    flow::check(plan, machine)
}

fn require(holds: bool, rule: Rule, detail: impl FnOnce() -> String) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation { rule, detail: detail() }) }
}
