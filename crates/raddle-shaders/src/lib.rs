//! Raddle's GPU kernels and the choice among them, free of any GPU API.
//!
//! A backend describes its device as [`Features`], and [`lower`] turns a kernel into [`Launch`]es of [`Shader`]s.
//!
//! - **Shaders are WGSL with every shape baked in.** Only live row counts and the contents of index tensors vary
//!   between runs. The files in `wgsl/` are joined and specialised by a few directives.
//! - **Kernels keep themselves in bounds**, whatever the indices, and read no workgroup memory that decides a result
//!   before writing it. A backend may turn off bounds checks, loop bounding and the zeroing of workgroup memory.
//! - **Results are the same in every run**: sums have a fixed order, and no float is added atomically.
//! - **Every kernel reads a weight in its home layout or in the file's**, both derived from its format's description.

mod attention;
mod draft;
mod elements;
mod elementwise;
mod features;
mod launch;
mod layout;
mod matmul;
mod recurrent;
mod sample;
mod shader;
mod template;
mod weights;

pub use elements::check_elements;
pub use features::{Features, MatrixShape, Subgroups};
pub use launch::{Binding, Launch, Lowered};
pub use layout::{home_layout, pack};
use raddle_ir::{BinaryOp, Kernel, Op};
pub use shader::Shader;

use crate::draft::Target;

/// The launches that compute `kernel`, or `None` if the device cannot. It assembles no text.
///
/// Declined are a kernel that needs more bindings, workgroup memory or workgroups than the device has, an operand
/// past the reach of 32-bit indices, a weight in another backend's layout, KV heads of odd width, and a fused attention
/// that rotates other than a multiple of 8 columns.
pub fn lower(features: &Features, kernel: &Kernel) -> Option<Lowered> {
    let target = Target::new(features, kernel)?;
    match &kernel.op {
        Op::GetRows { first } => elementwise::get_rows(target, *first),
        Op::SetRows => elementwise::set_rows(target),
        Op::GetColumns => elementwise::get_columns(target),
        Op::Concat => elementwise::concat(target),
        Op::Unary(op) => elementwise::unary(target, (*op).into()),
        Op::Activate(op) => elementwise::unary(target, *op),
        Op::Binary(op) => elementwise::binary(target, *op),
        Op::ScaleRows => elementwise::binary(target, BinaryOp::Mul),
        Op::RmsNorm { eps } | Op::FusedNorm { eps, .. } | Op::LayerNorm { eps } => elementwise::norm(target, *eps),
        Op::MatMul | Op::FusedMatMul(_) => matmul::lower(target),
        Op::Route { count } => elementwise::route(target, *count),
        Op::Experts(mixture) => matmul::experts::lower(target, mixture),
        Op::RopeTable => elementwise::rope_table(target),
        Op::Rope { pairing, head_dim } => elementwise::rope(target, *pairing, *head_dim),
        Op::KvWrite(_) | Op::Attention { .. } | Op::FusedAttention(_) => attention::lower(target, &kernel.op.paged()?),
        Op::CausalConv { activation } => recurrent::convolve(target, *activation),
        Op::DeltaRule(rule) => recurrent::delta_rule(target, rule),
        Op::Sample => sample::sample(target),
        Op::Recall => sample::recall(target),
        Op::KeepRows => sample::keep_rows(target),
        Op::AttentionMerge { head_dim } => attention::merge_operands(target, *head_dim),
    }
}
