//! Raddle's intermediate representation: tensors, ops and graphs.
//!
//! - **Every tensor is a matrix.** A row is usually a token. Heads and groups are attributes of the ops that need
//!   them, and a [`View`] is a range of columns.
//! - **Row counts may be run-time values** ([`Rows::Extent`]), so one graph serves every batch size.
//! - **[`Op`] is closed.** Its shape rule, [`Cost`] and [`Access`]es are one exhaustive `match` each.
//! - **State is explicit.** An op that writes in place yields a new version of its tensor, and the old one is spent.
//! - **No index is out of bounds.** An op that follows indices defines what happens to those that miss.
//!
//! ```
//! use raddle_ir::{Blob, Builder, DType};
//!
//! let g = Builder::new();
//! let batch = g.extent("batch");
//! let (_input, x) = g.input("x", DType::F32, batch, 4);
//! let w = g.weight("w", DType::F32, 4, 4, Blob::from_values(&[0.5f32; 16]));
//! let _output = g.output(x + x.matmul(w).silu());
//! let graph = g.finish()?;
//! assert_eq!(graph.nodes().len(), 3);
//! # Ok::<(), raddle_ir::GraphError>(())
//! ```

mod access;
mod blob;
mod builder;
mod cost;
mod display;
mod draw;
mod graph;
mod kernel;
mod mixture;
mod op;
mod paging;
mod penalty;
mod projection;
mod recurrence;
mod rewrite;
mod shape;
mod state;
mod tensor;

pub use access::{Access, Mode, Reach};
pub use blob::{Blob, BlobSource};
pub use builder::{Builder, Experts, Tensor};
pub use cost::Cost;
pub use display::dot_escape;
pub use draw::{Draw, NO_TOKEN, RECALLED};
pub use graph::{Graph, GraphError, InputId, Node, NodeId, Origin, OutputId, StageId, StateId, TensorInfo};
pub use kernel::{HomeLayout, Kernel, MatrixUse, Operand};
pub use mixture::{Mixture, MixtureInputs, Weighting};
pub use op::{Activation, BinaryOp, Op, Pairing, UnaryOp};
pub use paging::{Attending, AttentionFusion, AttentionOutput, Heads, NO_KEYS, PAGE_TOKENS, Paged, Paging};
pub use penalty::{Mark, Penalty};
pub use projection::{Epilogue, Fusion, Projection, Segment, SegmentKind};
pub use raddle_quant::DType;
pub use recurrence::{DeltaRule, Sharing};
pub use rewrite::Rewriter;
pub use state::{KvPool, State, TokenPlaces, TokenSlots};
pub use tensor::{ExtentId, Extents, MAX_EXTENTS, Rows, TensorId, TensorType, View};
