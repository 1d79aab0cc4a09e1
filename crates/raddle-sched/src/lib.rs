//! Scheduling as compilation: a graph and a machine go in, and a verified plan comes out, to be replayed.
//!
//! ```text
//! once:                 Graph -> shard -> place
//! for each size class:  fuse -> split -> insert copies -> prefetch -> assign memory -> cut -> insert syncs -> verify
//! ```
//!
//! Each of the [`passes`] is a function from one printable value to the next, and a [`Planner`] runs them. A
//! [`Session`] loads the weights, has the backends compile the plans, and replays them without allocating.
//!
//! [`fit`] chooses where each stage sits: the quickest placement by the machine's [`Rates`] whose memory is within
//! its [`Budgets`].
//!
//! The scheduler knows no model and no concrete backend.

mod budget;
#[cfg(doctest)]
mod cannot_race;
mod cost;
mod error;
mod executor;
mod fit;
mod footprint;
mod machine;
pub mod passes;
mod plan;
mod planner;
mod render;
mod seat;
mod verify;

pub use budget::{Budgets, Claim, Pool, PoolId, Purpose, Size};
pub use cost::{Forecast, Rates, calibrate};
pub use error::Error;
pub use executor::{
    ClassId, Element, Output, Packing, Progress, Run, Session, SessionOptions, Ticket, Trace, TraceEvent,
};
pub use fit::{Fit, Part, PartKind, Phase, Reason, Request, Shortfall, divide, fit};
pub use machine::{DeviceId, Machine};
pub use plan::{Holds, Plan, PlannedBuffer, Step, StepId};
pub use planner::{Planner, Preferences};
pub use seat::Seat;
pub use verify::{Rule, Violation, verify};
