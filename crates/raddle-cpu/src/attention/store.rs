//! Rounding keys and values into their pages.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use raddle_backend::Fault;
use raddle_ir::DType;

use super::PagedOp;
use super::pages::{BLOCK, BLOCK_BYTES, CODE_BYTES, Places, SLOTS};
use crate::pool::Pool;
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// How a matrix of a page is laid out.
#[derive(Clone, Copy)]
enum Order {
    RowForEachDimension,
    RowForEachSlot,
}

impl Order {
    /// Puts the `elements` of a slot into a matrix, from dimension `first` on.
    #[inline(always)]
    fn put<T: Copy>(self, elements: &[T], matrix: &mut [T], slot: usize, first: usize) {
        match self {
            Self::RowForEachDimension => {
                let rows = matrix.as_chunks_mut::<SLOTS>().0[first..].iter_mut();
                rows.zip(elements).for_each(|(row, element)| row[slot] = *element);
            }
            Self::RowForEachSlot => {
                let start = slot * (matrix.len() / SLOTS) + first;
                matrix[start..][..elements.len()].copy_from_slice(elements);
            }
        }
    }
}

impl PagedOp {
    /// Stores the keys and values, if the op has any. A task is one head of either, because two tokens may name the
    /// same slot.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub(super) unsafe fn store<S: Simd>(&self, simd: S, pool: &mut Pool, places: &Places<'_>) -> Result<(), Fault> {
        let halves = if self.roles.stored.is_some() { 2 * places.paging.kv_heads as usize } else { 0 };
        // Each element of a key lies in a cache line of its own.
        let work = 32 * places.paging.head_dim as usize * places.positions.len();
        // SAFETY: the caller's promise, and the pool gives out each half and each worker once.
        pool.run(halves, grain(work), |worker, halves| unsafe { self.store_halves(simd, places, worker, halves) })
    }

    /// Stores some halves of heads, if the op has any. They count each head's keys and then its values.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other thread has this worker or touches these halves.
    pub(super) unsafe fn store_halves<S: Simd>(
        &self,
        simd: S,
        places: &Places<'_>,
        worker: usize,
        halves: Range<usize>,
    ) {
        let Some(stored) = self.roles.stored else { return };
        let (paging, orders) = (places.paging, [Order::RowForEachDimension, Order::RowForEachSlot]);
        // SAFETY: the slot is this worker's.
        let numbers: &mut [f32] = unsafe { self.scratch.get_mut(self.heads.one(worker)) };
        vectorized!(simd, {
            for (head, kind) in halves.map(|half| (half / 2, half % 2)) {
                for (token, (&sequence, &position)) in places.sequences.iter().zip(places.positions).enumerate() {
                    let Some(part) = places.part(sequence, position as usize / SLOTS, head) else { continue };
                    let (start, slot) = (part.start + kind * part.len() / 2, position as usize % SLOTS);
                    // SAFETY: this half of the head's part is this thread's.
                    let matrix = unsafe { places.pool.get_mut(start..start + part.len() / 2) };
                    // SAFETY: nothing writes an input.
                    unsafe { self.prepare(simd, stored[kind], token, head, numbers) };
                    let limit = paging.limit();
                    numbers.iter_mut().for_each(|number| *number = number.clamp(-limit, limit));
                    match paging.dtype {
                        DType::Q8_0 => quantize(numbers, orders[kind], matrix, slot),
                        _ => narrow(numbers, orders[kind], bytemuck::cast_slice_mut(matrix), slot),
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn narrow(numbers: &[f32], order: Order, matrix: &mut [f16], slot: usize) {
    const RUN: usize = 64;
    let mut halves = [f16::ZERO; RUN];
    for (index, numbers) in numbers.chunks(RUN).enumerate() {
        let halves = &mut halves[..numbers.len()];
        halves.convert_from_f32_slice(numbers);
        order.put(halves, matrix, slot, index * RUN);
    }
}

#[inline(always)]
fn quantize(numbers: &[f32], order: Order, blocks: &mut [u8], slot: usize) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    for (numbers, block) in numbers.as_chunks::<BLOCK>().0.iter().zip(blocks.chunks_exact_mut(BLOCK_BYTES)) {
        // Sizes compare as their bits do, and there a NaN wins, and so is not lost.
        let step = f32::from_bits(numbers.iter().map(|number| number.abs().to_bits()).fold(0, u32::max)) / 127.0;
        let (mut codes, divisor) = ([0; BLOCK], step.max(f32::MIN_POSITIVE));
        codes.iter_mut().zip(numbers).for_each(|(code, number)| *code = (number / divisor + ROUNDER).to_bits() as u8);
        let (matrix, scales) = block.split_at_mut(CODE_BYTES);
        order.put(&codes, matrix, slot, 0);
        scales.as_chunks_mut().0[slot] = f16::from_f32(step).to_le_bytes();
    }
}
