//! One token's activations for one span of a matrix in a block format: rounded to 8 bits, with a step for each block.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice_mut};
use raddle_quant::MAX_BLOCK_LEN;

use super::blocks::{ROUNDER, paired_groups};
use super::shape::{Blocks, Shape};
use crate::simd::Simd;

const SPAN: usize = MAX_BLOCK_LEN;

/// Elements in the smallest group.
const RUN: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    /// The rounded values, four in each.
    pub(super) quads: [[i32; 4]; SPAN / RUN],
    /// For each block, what the rounded values are multiples of.
    pub(super) steps: [f32; SPAN / 32],
    /// For each of the [`paired_groups`], the negated sums of their rounded values, as two `i16`. For each block that
    /// has an offset, the bits of the `f32` sum of its rounded values.
    pub(super) sums: [i32; SPAN / 32],
    /// For each group, its [`Simd::seed`].
    pub(super) seeds: [i32; SPAN / RUN],
}

impl Record {
    /// Makes this the record of `x`, for codes in which `zero` stands for zero. Each stage takes all the blocks in
    /// turn, so that none waits for the one before.
    #[inline(always)]
    pub(super) fn fill<S: Simd, B: Blocks>(&mut self, simd: S, zero: u8, x: &[f32]) {
        self.round::<S, B>(simd, x);
        let (runs, runs_in_group) = (self.sum_runs(simd), B::FORMAT.group_len / RUN);
        let mut sums = [0; SPAN / RUN];
        for (group, runs) in runs.chunks_exact(runs_in_group).enumerate() {
            let halves = runs.iter().fold([0; 2], |[low, high], run| [low + run[0], high + run[1]]);
            sums[group] = halves[0] + halves[1];
            if const { Shape::of::<S>(B::FORMAT).seeded } {
                self.seeds[group] = S::seed(zero, halves);
            }
            if B::OFFSET {
                self.sums[group] = f32::from(sums[group]).to_bits() as i32;
            }
        }
        for pair in 0..B::MIN_PAIRS {
            let [first, second] = paired_groups(pair);
            self.sums[pair] = bytemuck::cast([-sums[first], -sums[second]]);
        }
    }

    /// Rounds each block to multiples of a step, within ±127 of them.
    #[inline(always)]
    fn round<S: Simd, B: Blocks>(&mut self, simd: S, x: &[f32]) {
        let (len, mut factors) = (B::FORMAT.len, [0.0; SPAN / 32]);
        for (largest, x) in factors.iter_mut().zip(x.chunks_exact(len)) {
            // As integers, magnitudes keep their order and NaN is the largest, so that it reaches the result.
            let mut lanes = simd.splat_int(0);
            for x in x.chunks_exact(S::LANES) {
                lanes = simd.max_ints(lanes, simd.and(simd.bits(simd.load(x)), simd.splat_int(i32::MAX)));
            }
            *largest = f32::from_bits(simd.max_int_lanes(lanes) as u32);
        }
        for (step, factor) in self.steps.iter_mut().zip(&mut factors).take(SPAN / len) {
            *step = *factor / 127.0;
            *factor = if *step >= f32::MIN_POSITIVE { step.recip() } else { 0.0 };
        }
        let blocks = cast_slice_mut::<_, u8>(&mut self.quads).chunks_exact_mut(len).zip(x.chunks_exact(len));
        for ((rounded, x), factor) in blocks.zip(factors) {
            for (rounded, x) in rounded.chunks_exact_mut(S::LANES).zip(x.chunks_exact(S::LANES)) {
                let scaled = simd.mul(simd.load(x), simd.splat(factor));
                simd.store_bytes(simd.bits(simd.add(scaled, simd.splat(ROUNDER))), rounded);
            }
        }
    }

    /// For each run of rounded values, the sums of the first two and of the last two in each quad.
    #[inline(always)]
    fn sum_runs<S: Simd>(&self, simd: S) -> [[i16; 2]; SPAN / RUN] {
        // The values are summed in excess of 128, so that one half of a lane never borrows from the other.
        let (mut sums, even) = ([[0; 2]; SPAN / RUN], simd.splat_int(0x00ff_00ff));
        let vectors = cast_slice_mut::<_, u8>(&mut sums).chunks_exact_mut(4 * S::LANES);
        for (sums, runs) in vectors.zip(bytes_of(&self.quads).chunks_exact(RUN * S::LANES)) {
            let mut total = simd.splat_int(0);
            for quads in simd.load_columns(runs, RUN as u32) {
                let quads = simd.xor(quads, simd.splat_int(0x8080_8080_u32 as i32));
                let pairs = simd.add_ints(simd.and(quads, even), simd.and(simd.shift_right(quads, 8), even));
                total = simd.add_ints(total, pairs);
            }
            simd.store_ints(total, sums);
        }
        sums.as_flattened_mut().iter_mut().for_each(|sum| *sum -= 128 * RUN as i16 / 2);
        sums
    }
}
