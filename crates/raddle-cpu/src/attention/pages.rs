//! Finding a token's page, and what a page looks like inside.
//!
//! A page has a part for each KV head. A part is the keys, transposed so that a row has one dimension of every slot,
//! and then the values, a row for each slot. Both are then the right-hand side of a matmul whose lanes are outputs.
//!
//! In `Q8_0`, each [`BLOCK`] of dimensions is such a matrix of codes on its own, followed by a scale for each slot.

use std::ops::Range;

use half::f16;
use raddle_backend::HostOperand;
use raddle_ir::{DType, Extents, PAGE_TOKENS, Paged, Paging};

use crate::memory::Shared;

/// Slots in a page.
pub(super) const SLOTS: usize = PAGE_TOKENS as usize;

/// The dimensions that share a scale in `Q8_0`.
pub(super) const BLOCK: usize = DType::Q8_0.block_len();

/// The size of the codes of a block's slots.
pub(super) const CODE_BYTES: usize = SLOTS * BLOCK;

/// The same with their scales.
pub(super) const BLOCK_BYTES: usize = CODE_BYTES + SLOTS * size_of::<f16>();

/// The pool, and where the tokens of a run are in it.
#[derive(Clone, Copy)]
pub(super) struct Places<'a> {
    pub(super) pool: Shared,
    pub(super) sequences: &'a [u32],
    pub(super) positions: &'a [u32],
    pub(super) paging: Paging,
    table: &'a [u32],
    /// Entries in a row of the page table.
    width: usize,
    pool_pages: usize,
}

impl<'a> Places<'a> {
    /// # Safety
    /// The indices are alive, and nothing writes them.
    pub(super) unsafe fn new(roles: &Paged, operands: &'a [HostOperand], live: &Extents) -> Self {
        // SAFETY: the caller's promise. Indices have no narrower views, so their rows are contiguous.
        let all =
            |operand: &HostOperand| unsafe { Shared::tensor(operand).get(0..operand.layout.bytes(live) as usize) };
        let (pool, indices) = (&operands[roles.pool], &operands[roles.pages..]);
        Self {
            pool: Shared::tensor(pool),
            table: all(&indices[0]),
            sequences: all(&indices[1]),
            positions: all(&indices[2]),
            width: indices[0].layout.ty.cols as usize,
            pool_pages: pool.rows(live),
            paging: roles.paging,
        }
    }

    /// The bytes of the pool that hold one head of a sequence's page number `column`, if it is in the pool.
    pub(super) fn part(&self, sequence: u32, column: usize, head: usize) -> Option<Range<usize>> {
        let entry = self.table.chunks_exact(self.width).nth(sequence as usize)?.get(column)?;
        let page = entry.checked_sub(self.paging.first_page)? as usize;
        let bytes = 2 * SLOTS * self.paging.dtype.bytes(self.paging.head_dim.into()) as usize;
        (page < self.pool_pages).then(|| {
            let start = (page * self.paging.kv_heads as usize + head) * bytes;
            start..start + bytes
        })
    }

    /// The page numbers from the window of the earliest of `tokens` to the furthest, of those in the table.
    pub(super) fn columns(&self, tokens: Range<usize>) -> Range<usize> {
        let positions = self.positions[tokens].iter().copied();
        let (earliest, furthest) = (positions.clone().min().unwrap_or(0), positions.max().unwrap_or(0));
        let end = self.width.min(furthest as usize / SLOTS + 1);
        end.min(self.paging.window_start(earliest) as usize / SLOTS)..end
    }
}
