//! The arithmetic and memory traffic of every op.

use crate::access::Reach;
use crate::kernel::Kernel;
use crate::mixture::Mixture;
use crate::op::Op;
use crate::paging::PAGE_TOKENS;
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
    /// The cost of a run with `live` rows, in which each token attends to `context` positions or its window. Every
    /// expert is taken to be as likely a choice as any other.
    pub fn cost(&self, live: &Extents, context: u32) -> Cost {
        let rows = |operand: usize| self.rows(operand, live);
        let elements = |operand: usize| rows(operand) * self.cols(operand);
        let products = || self.op.matrices().into_iter().map(|matrix| 2.0 * rows(0) * elements(matrix)).sum::<f64>();
        let operations = match &self.op {
            Op::GetRows { .. } | Op::SetRows | Op::GetColumns | Op::Concat | Op::KvWrite(_) => 0.0,
            Op::Unary(_) | Op::Activate(_) | Op::Binary(_) | Op::ScaleRows | Op::RopeTable => elements(self.inputs),
            Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::Rope { .. } | Op::AttentionMerge { .. } => {
                3.0 * elements(0)
            }
            Op::FusedNorm { then, .. } => (3 + then.len()) as f64 * elements(0),
            Op::MatMul | Op::FusedMatMul(_) => products(),
            Op::Route { count } => f64::from(*count) * elements(0),
            Op::Experts(_) => self.chance(Mixture::CHOICES) * products(),
            Op::Attention { .. } | Op::FusedAttention(_) => 4.0 * elements(0) * self.attended(context),
            Op::Sample => elements(0),
            Op::Recall | Op::KeepRows => 0.0,
            Op::CausalConv { .. } => 2.0 * rows(1) * elements(2),
            Op::DeltaRule(_) => 7.0 * rows(1) * self.cols(0),
        };
        let bytes = (0..self.operands.len()).map(|position| self.touched_bytes(position, live, context));
        Cost { operations, bytes: bytes.sum() }
    }

    /// The share of the operand at `position` in the [`cost`](Self::cost)'s bytes.
    pub fn touched_bytes(&self, position: usize, live: &Extents, context: u32) -> f64 {
        let rows = |operand: usize| self.rows(operand, live);
        let touched = match (self.access(position).reach, &self.op) {
            (Reach::All, _) => rows(position),
            // Each sequence's row is read and written.
            (Reach::Indexed { indices, .. }, Op::CausalConv { .. } | Op::DeltaRule(_)) => {
                2.0 * rows(indices).min(rows(position))
            }
            (Reach::Indexed { indices, .. }, _) => rows(indices),
            (Reach::Chosen { choices, .. }, _) => {
                rows(position) * (1.0 - (1.0 - self.chance(choices)).powf(rows(choices)))
            }
            (Reach::Paged { pages, .. }, Op::KvWrite(_)) => rows(pages + 1) / f64::from(PAGE_TOKENS),
            (Reach::Paged { pages, .. }, _) => {
                rows(pages).min(rows(pages + 1)) * self.attended(context) / f64::from(PAGE_TOKENS)
            }
        };
        touched * self.operands[position].ty.row_bytes() as f64
    }

    fn attended(&self, context: u32) -> f64 {
        self.op.paged().and_then(|roles| roles.paging.window).map_or(context, |window| window.min(context)).into()
    }

    /// How likely a token is to choose a given expert. The logits come just before the choices.
    fn chance(&self, choices: usize) -> f64 {
        (self.cols(choices) / self.cols(choices - 1)).min(1.0)
    }

    fn rows(&self, position: usize, live: &Extents) -> f64 {
        self.operands[position].ty.rows.count(live).into()
    }

    fn cols(&self, position: usize) -> f64 {
        self.operands[position].ty.cols.into()
    }
}
