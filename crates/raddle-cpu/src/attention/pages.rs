//! Finding a token's page, what a page looks like inside, and writing to it.
//!
//! A page has a part for each KV head. A part is the keys, transposed so that a row has one dimension of every slot,
//! and then the values, a row for each slot. Both are then the right-hand side of a matmul whose lanes are outputs.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use raddle_backend::{Fault, HostOperand};
use raddle_ir::{Extents, PAGE_TOKENS, Paging};

use crate::memory::Shared;
use crate::pool::Pool;
use crate::rows::grain;

/// Slots in a page.
pub(super) const SLOTS: usize = PAGE_TOKENS as usize;

/// The pool, and where the tokens of a run are in it.
#[derive(Clone, Copy)]
pub(super) struct Places<'a> {
    pub(super) pool: Shared,
    pub(super) sequences: &'a [u32],
    pub(super) positions: &'a [u32],
    /// Entries in a row of the page table.
    pub(super) width: usize,
    table: &'a [u32],
    pool_pages: usize,
    paging: Paging,
}

impl<'a> Places<'a> {
    /// From the pool, and the page table, sequences and positions.
    ///
    /// # Safety
    /// The indices are alive, and nothing writes them.
    pub(super) unsafe fn new(paging: Paging, pool: &HostOperand, indices: &'a [HostOperand], live: &Extents) -> Self {
        // SAFETY: the caller's promise. Indices have no narrower views, so their rows are contiguous.
        let all =
            |operand: &HostOperand| unsafe { Shared::tensor(operand).get(0..operand.layout.bytes(live) as usize) };
        Self {
            pool: Shared::tensor(pool),
            table: all(&indices[0]),
            sequences: all(&indices[1]),
            positions: all(&indices[2]),
            width: indices[0].layout.ty.cols as usize,
            pool_pages: pool.rows(live),
            paging,
        }
    }

    /// The bytes of the pool that hold one head of a sequence's page number `column`, if it is in the pool.
    pub(super) fn part(&self, sequence: u32, column: usize, head: usize) -> Option<Range<usize>> {
        let entry = self.table.chunks_exact(self.width).nth(sequence as usize)?.get(column)?;
        let page = entry.checked_sub(self.paging.first_page)? as usize;
        let bytes = 2 * SLOTS * self.paging.head_dim as usize * size_of::<f16>();
        (page < self.pool_pages).then(|| {
            let start = (page * self.paging.kv_heads as usize + head) * bytes;
            start..start + bytes
        })
    }
}

/// Runs an [`Op::KvWrite`](raddle_ir::Op::KvWrite). A task is a head, because two tokens may name the same slot.
///
/// # Safety
/// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
pub(crate) unsafe fn write_kv(
    pool: &mut Pool,
    paging: Paging,
    inputs: &[HostOperand],
    live: &Extents,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    let places = unsafe { Places::new(paging, &inputs[0], &inputs[3..], live) };
    let dim = paging.head_dim as usize;
    pool.run(paging.kv_heads as usize, grain(8 * dim * places.positions.len()), |_, heads| {
        for head in heads {
            for (token, (&sequence, &position)) in places.sequences.iter().zip(places.positions).enumerate() {
                let (column, slot) = (position as usize / SLOTS, position as usize % SLOTS);
                let Some(part) = places.part(sequence, column, head) else { continue };
                // SAFETY: the head is this task's, and nothing writes the keys and values.
                let (part, key, value) =
                    unsafe { (places.pool.get_mut::<f16>(part), inputs[1].row(token), inputs[2].row(token)) };
                let (keys, values) = part.split_at_mut(SLOTS * dim);
                let cols = head * dim..(head + 1) * dim;
                narrow(&key[cols.clone()], keys[slot..].iter_mut().step_by(SLOTS));
                narrow(&value[cols], values[slot * dim..].iter_mut());
            }
        }
    })
}

/// Rounds `values` to finite halves.
fn narrow<'a>(values: &[f32], mut targets: impl Iterator<Item = &'a mut f16>) {
    const RUN: usize = 64;
    let (mut clamped, mut halves) = ([0.0; RUN], [f16::ZERO; RUN]);
    for values in values.chunks(RUN) {
        for (clamped, value) in clamped.iter_mut().zip(values) {
            *clamped = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
        }
        halves.convert_from_f32_slice(&clamped);
        halves[..values.len()].iter().zip(&mut targets).for_each(|(half, target)| *target = *half);
    }
}
