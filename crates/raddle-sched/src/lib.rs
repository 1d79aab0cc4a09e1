//! Scheduling as compilation: a graph and a machine go in, and a verified plan comes out, to be replayed.
//!
//! ```text
//! Graph -> shard -> place -> fuse -> split -> insert copies -> assign memory -> insert syncs -> verify -> Plan
//!          '- once -----'    '- once for each size class ------------------------------------------'
//! ```
//!
//! Each of the [`passes`] is a function from one printable value to the next, and a [`Planner`] runs them. A
//! [`Session`] loads the weights, has the backends compile the plans, and replays them without allocating.
//!
//! The scheduler knows no model and no concrete backend.

#[cfg(doctest)]
mod cannot_race;
mod error;
mod executor;
mod machine;
pub mod passes;
mod plan;
mod planner;
mod render;
mod verify;

pub use error::Error;
pub use executor::{ClassId, Element, Output, Run, Session, SessionOptions, Ticket, Trace, TraceEvent};
pub use machine::{DeviceId, Machine};
pub use plan::{Holds, Plan, PlannedBuffer, Step, StepId};
pub use planner::{Planner, Preferences};
pub use verify::{Rule, Violation, verify};
