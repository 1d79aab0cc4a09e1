//! Matrices in any block format, multiplied by activations that are rounded to 8 bits with one scale for each block.
//!
//! A block's products are summed exactly, in integers. Only then are they scaled and added to the row's sum.

use bytemuck::{Pod, Zeroable};
use raddle_ir::DType;
use raddle_quant::{BlockFormat, MAX_BLOCK_LEN};

use super::blocks::{Block, Expanded, Packed, paired_groups, unroll};
use super::format::{DIRECT_TILE, Format, SUMS_PITCH, Span};
use super::layout::VECTORS;
use super::prefetch::Ahead;
use super::shape::{Blocks, Shape, zero};
use crate::simd::Simd;

const SPAN: usize = MAX_BLOCK_LEN;

/// The block format whose [`DType`] has the discriminant `D`.
pub(super) struct Quantized<const D: usize>;

impl<const D: usize> Blocks for Quantized<D> {
    const FORMAT: &'static BlockFormat = Self::DTYPE.block_format().unwrap();
}

/// A span of one token's activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    /// The rounded values, four in each.
    quads: [[i32; 4]; SPAN / 16],
    /// For each block, what the rounded values are multiples of.
    steps: [f32; SPAN / 32],
    /// For each of the [`paired_groups`], the negated sums of their rounded values, as two `i16`. For each block that
    /// has an offset, the bits of the `f32` sum of its rounded values.
    sums: [i32; SPAN / 32],
    /// For each group, its [`Simd::seed`].
    seeds: [i32; SPAN / 16],
}

impl<const D: usize> Format for Quantized<D> {
    const DTYPE: DType = {
        let mut index = 0;
        while DType::BLOCKS[index] as usize != D {
            index += 1;
        }
        DType::BLOCKS[index]
    };
    const SMALL_TILE: usize = 4;
    type Record = Record;

    #[inline(always)]
    fn prepare<S: Simd>(twin: DType, x: &[f32], record: &mut Record) {
        let (format, zero) = (Self::FORMAT, twin.block_format().map_or(0, zero));
        let rounded: &mut [i8] = bytemuck::cast_slice_mut(&mut record.quads);
        for (block, (x, rounded)) in x.chunks_exact(format.len).zip(rounded.chunks_exact_mut(format.len)).enumerate() {
            record.steps[block] = round(x, rounded);
            if const { Shape::of::<S>(Self::FORMAT).seeded } {
                for (group, rounded) in rounded.chunks_exact(format.group_len).enumerate() {
                    record.seeds[block * Self::GROUPS + group] = S::seed(zero, rounded);
                }
            }
            if Self::OFFSET {
                record.sums[block] = f32::from(sum(rounded)).to_bits() as i32;
            }
            for pair in 0..Self::MIN_PAIRS {
                let mut sums = [0i16; 2];
                for (negated, group) in sums.iter_mut().zip(paired_groups(pair)) {
                    *negated = -sum(&rounded[group * format.group_len..][..format.group_len]);
                }
                record.sums[block * Self::MIN_PAIRS + pair] = bytemuck::cast(sums);
            }
        }
    }

    #[inline(always)]
    fn stream<S: Simd, const T: usize>(simd: S, span: Span<'_>, x: &[Record; T], sums: &mut [f32], ahead: &mut Ahead) {
        for index in 0..span.cols.min(SPAN) / Self::FORMAT.len {
            let block = Packed::<S, Self>::at(simd, span.bytes, index);
            multiply_block::<S, Self, T>(simd, &block, index, x, sums, ahead);
        }
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead) {
        let blocks = panel.chunks_exact_mut(Expanded::<S, Self>::BYTES).take(span.cols / Self::FORMAT.len);
        for (index, block) in blocks.enumerate() {
            let packed = Packed::<S, Self>::at(simd, span.bytes, index);
            Expanded::write_head(simd, &packed, block);
            for group in 0..Self::GROUPS {
                ahead.fetch(simd, ahead.pace(SPAN / Self::FORMAT.group_len));
                Expanded::write_group(simd, &packed, group, block);
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const T: usize>(
        simd: S,
        panel: Span<'_>,
        x: &[Record; T],
        sums: &mut [f32],
        ahead: &mut Ahead,
    ) {
        for index in 0..panel.cols.min(SPAN) / Self::FORMAT.len {
            multiply_block::<S, Self, T>(simd, &Expanded::<S, Self>::at(panel.bytes, index), index, x, sums, ahead);
        }
    }
}

/// Rounds `x` to multiples of a step, within ±127 of them, and gives the step.
#[inline(always)]
fn round(x: &[f32], rounded: &mut [i8]) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // As integers, magnitudes keep their order and NaN is the largest, so that it reaches the result.
    let mut largest = 0;
    for x in x {
        largest = largest.max(x.abs().to_bits());
    }
    let step = f32::from_bits(largest) / 127.0;
    let factor = if step >= f32::MIN_POSITIVE { step.recip() } else { 0.0 };
    for (rounded, x) in rounded.iter_mut().zip(x) {
        *rounded = (x * factor + ROUNDER).to_bits() as i8;
    }
    step
}

#[inline(always)]
fn sum(rounded: &[i8]) -> i16 {
    rounded.iter().fold(0, |sum, &value| sum.wrapping_add(value.into()))
}

/// Adds the products of block `index` of a span to the sums of `T` tokens.
#[inline(always)]
fn multiply_block<S: Simd, B: Blocks, const T: usize>(
    simd: S,
    block: &impl Block<S>,
    index: usize,
    x: &[Record; T],
    sums: &mut [f32],
    ahead: &mut Ahead,
) {
    let (Shape { range, seeded, group_len, tally_len, .. }, zero) =
        (const { Shape::of::<S>(B::FORMAT) }, simd.splat_int(0));
    let mut products = [[zero; VECTORS]; T];
    if B::SCALED && T > DIRECT_TILE {
        // The sums of many tokens do not stay in the first-level cache.
        for t in 0..T {
            for v in 0..VECTORS {
                simd.prefetch(sums[t * SUMS_PITCH + v * S::LANES..].as_ptr().cast());
            }
        }
    }
    for group in 0..B::GROUPS {
        ahead.fetch(simd, ahead.pace(SPAN / group_len));
        let (position, mut tallies) = (index * B::GROUPS + group, [[zero; VECTORS]; T]);
        if seeded {
            for t in 0..T {
                tallies[t] = [simd.splat_int(x[t].seeds[position]); VECTORS];
            }
        }
        unroll!(step < B::FORMAT.group_len / 4, {
            let codes = [block.codes(simd, group, step, 0), block.codes(simd, group, step, 1)];
            for t in 0..T {
                let activations = &x[t].quads[position * (group_len / 16) + step / 4];
                for v in 0..VECTORS {
                    tallies[t][v] = simd.dot_quad(range, tallies[t][v], codes[v], activations, step % 4);
                }
            }
            if (4 * (step + 1)).is_multiple_of(tally_len) {
                collect::<S, B, T>(simd, block, group, &mut tallies, &mut products);
            }
        });
    }
    unroll!(t < T, {
        for (v, products) in products[t].into_iter().enumerate() {
            settle::<S, B>(simd, block, index, &x[t], v, products, &mut sums[t * SUMS_PITCH..]);
        }
    });
}

/// Moves complete tallies of a group into the block's products.
#[inline(always)]
fn collect<S: Simd, B: Blocks, const T: usize>(
    simd: S,
    block: &impl Block<S>,
    group: usize,
    tallies: &mut [[S::Ints; VECTORS]; T],
    products: &mut [[S::Ints; VECTORS]; T],
) {
    let (range, zero) = (const { Shape::of::<S>(B::FORMAT).range }, simd.splat_int(0));
    for v in 0..VECTORS {
        let multiplier = if B::SCALED { block.multiplier(simd, group, v) } else { zero };
        for t in 0..T {
            let tally = std::mem::replace(&mut tallies[t][v], zero);
            products[t][v] = if B::SCALED {
                simd.add_scaled(range, products[t][v], tally, multiplier)
            } else {
                simd.add_ints(products[t][v], simd.total(range, tally))
            };
        }
    }
}

/// Scales the exact `products` of block `index` with one token, and adds them to one vector of its sums. This is all
/// the rounding that there is, so every way of finding the products gives the same bits.
#[inline(always)]
pub(super) fn settle<S: Simd, B: Blocks>(
    simd: S,
    block: &impl Block<S>,
    index: usize,
    x: &Record,
    vector: usize,
    products: S::Ints,
    sums: &mut [f32],
) {
    let mut value = simd.mul(simd.convert(products), block.factor(simd, 0, vector));
    if B::OFFSET {
        value = simd.mul_add(simd.with_bits(simd.splat_int(x.sums[index])), block.factor(simd, 1, vector), value);
    }
    if B::MIN_PAIRS > 0 {
        let mut offset = simd.splat_int(0);
        for pair in 0..B::MIN_PAIRS {
            let activations = simd.splat_int(x.sums[index * B::MIN_PAIRS + pair]);
            offset = simd.dot_pairs(offset, block.min_pair(simd, pair, vector), activations);
        }
        value = simd.mul_add(simd.convert(offset), block.factor(simd, 1, vector), value);
    }
    let sum = &mut sums[vector * S::LANES..];
    simd.store(simd.mul_add(value, simd.splat(x.steps[index]), simd.load(sum)), sum);
}
