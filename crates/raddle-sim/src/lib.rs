//! The plain truth that everything else is tested against.
//!
//! - [`Interpreter`] runs a graph node by node in `f64`, with no scheduler and no backend.
//! - [`Sim`] is a backend on the same arithmetic. It takes on any memory model, any legal timing, missing ops, small
//!   limits, and a fault at a chosen call.
//! - [`conformance!`] checks every op of a backend against the interpreter.

mod backend;
pub mod conformance;
mod faults;
mod interpreter;
mod memory;
mod ops;
mod queue;
mod value;

pub use backend::{Sim, SimOptions};
pub use faults::{Failure, Faults};
pub use interpreter::Interpreter;
pub use queue::Pace;
pub use value::Value;
