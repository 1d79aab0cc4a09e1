//! The arithmetic and memory traffic of every op.

use crate::access::Reach;
use crate::kernel::Kernel;
use crate::op::{Op, PAGE_TOKENS};
use crate::tensor::Extents;

/// The least work that a kernel can do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Arithmetic operations; a multiply-add is two.
    pub operations: f64,
    /// Bytes read and written, each counted once.
    pub bytes: f64,
}

impl Kernel {
    /// The cost of a run with `live` rows, in which each token attends to `context` positions.
    pub fn cost(&self, live: &Extents, context: u32) -> Cost {
        let rows = |operand: usize| f64::from(self.operands[operand].ty.rows.count(live));
        let elements = |operand: usize| rows(operand) * f64::from(self.operands[operand].ty.cols);
        let operations = match &self.op {
            Op::GetRows { .. } | Op::SetRows | Op::Concat | Op::KvWrite(_) => 0.0,
            Op::Unary(_) | Op::Binary(_) | Op::RopeTable => elements(self.inputs),
            Op::RmsNorm { .. } | Op::Rope(_) | Op::AttentionMerge { .. } => 3.0 * elements(0),
            Op::MatMul | Op::FusedMatMul(_) => {
                let segments = self.op.projection(0..self.inputs).into_iter().flat_map(|roles| roles.segments);
                segments.map(|segment| 2.0 * rows(0) * elements(segment.matrix)).sum()
            }
            Op::Attention { .. } => 4.0 * elements(0) * f64::from(context),
        };
        let bytes = self.operands.iter().enumerate().map(|(position, operand)| {
            let touched = match (self.access(position).reach, &self.op) {
                (Reach::All, _) => rows(position),
                (Reach::Indexed { indices, .. }, _) => rows(indices),
                (Reach::Paged { pages, .. }, Op::KvWrite(_)) => rows(pages + 1) / f64::from(PAGE_TOKENS),
                (Reach::Paged { pages, .. }, _) => rows(pages) * f64::from(context) / f64::from(PAGE_TOKENS),
            };
            touched * operand.ty.row_bytes() as f64
        });
        Cost { operations, bytes: bytes.sum() }
    }
}
