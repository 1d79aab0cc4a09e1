//! What can go wrong while planning and running.

use raddle_ir::GraphError;

use crate::fit::Shortfall;
use crate::verify::Violation;

/// An error of the scheduler.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A device failed.
    #[error(transparent)]
    Device(#[from] raddle_backend::Error),
    /// A rewrite of the graph was rejected.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// No device can run a node, or all the nodes that share a state.
    #[error(
        "{node} cannot run on {devices}: the op is missing, or an operand passes a limit; add the CPU to the devices"
    )]
    Unsupported {
        /// The node's name and operand types.
        node: String,
        /// The devices that were tried.
        devices: String,
    },
    /// No placement is within the budgets. Nothing has been allocated.
    #[error("the graph does not fit: {0}")]
    DoesNotFit(Box<Shortfall>),
    /// The verifier rejected a plan. Nothing has run.
    #[error("the plan is unsound, which is a bug in Raddle: {0}")]
    Unsound(#[from] Violation),
    /// The caller broke a rule of the interface.
    #[error("{0}")]
    Usage(String),
}
