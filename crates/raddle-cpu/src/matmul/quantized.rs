//! Matrices in any block format, multiplied by activations that are rounded to 8 bits with one scale for each block.
//!
//! A block's products are summed exactly, in integers. Only then are they scaled and added to the row's sum.

use bytemuck::{Pod, Zeroable};
use raddle_ir::DType;
use raddle_quant::{BlockFormat, Fields, MAX_BLOCK_LEN};

use super::blocks::{Block, Blocks, Expanded, Packed, paired_groups};
use super::format::{FileSpan, Format, VECTORS, Weights, strip_rows};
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
    quads: [i32; SPAN / 4],
    /// For each block, what the rounded values are multiples of.
    steps: [f32; SPAN / 32],
    /// For each of the [`paired_groups`], the negated sums of their rounded values, as two `i16`.
    sum_pairs: [i32; SPAN / 32],
    /// For each group, its [`Simd::seed`].
    seeds: [i32; SPAN / 16],
}

impl<const D: usize> Format for Quantized<D> {
    const DTYPE: DType = {
        let mut index = 0;
        while DType::WEIGHTS[index] as usize != D {
            index += 1;
        }
        DType::WEIGHTS[index]
    };
    const SPAN: usize = SPAN;
    type Record = Record;

    #[inline(always)]
    fn tile_tokens<S: Simd>() -> usize {
        if S::REGISTERS >= 32 { 6 } else { 4 }
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, source: &FileSpan<'_>, packed: &mut [u8]) {
        Packed::<S, Self>::write(simd, source, packed);
    }

    fn decode<S: Simd>(packed: &[u8], row: usize, values: &mut [f32]) {
        let mut fields = Fields::default();
        for (block, values) in
            packed.chunks_exact(Packed::<S, Self>::BYTES).zip(values.chunks_exact_mut(Self::FORMAT.len))
        {
            Packed::<S, Self>::read_row(block, row, &mut fields);
            Self::FORMAT.evaluate(&fields, values);
        }
    }

    #[inline(always)]
    fn prepare<S: Simd>(_simd: S, x: &[f32], record: &mut Record) {
        let format = Self::FORMAT;
        let rounded: &mut [i8] = bytemuck::cast_slice_mut(&mut record.quads);
        for (block, (x, rounded)) in x.chunks_exact(format.len).zip(rounded.chunks_exact_mut(format.len)).enumerate() {
            record.steps[block] = round(x, rounded);
            if format.codes.zero() != 0 {
                for (group, rounded) in rounded.chunks_exact(format.group_len).enumerate() {
                    record.seeds[block * Self::GROUPS + group] = S::seed(format, rounded);
                }
            }
            for pair in 0..Self::MIN_PAIRS {
                let mut sums = [0i16; 2];
                for (sum, group) in sums.iter_mut().zip(paired_groups(pair)) {
                    let group = &rounded[group * format.group_len..][..format.group_len];
                    *sum = -group.iter().map(|&value| i16::from(value)).sum::<i16>();
                }
                record.sum_pairs[block * Self::MIN_PAIRS + pair] = bytemuck::cast(sums);
            }
        }
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, packed: &[u8], cols: usize, panel: &mut [u8]) {
        for index in 0..cols / Self::FORMAT.len {
            let block = &mut panel[index * Expanded::<S, Self>::BYTES..];
            Expanded::<S, Self>::write(simd, &Packed::at(simd, packed, index), block);
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const T: usize>(simd: S, weights: Weights<'_>, cols: usize, x: &[Record], sums: &mut [f32]) {
        let (x, sums) = (&x[..T], &mut sums[..T * strip_rows::<S>()]);
        for index in 0..cols.min(SPAN) / Self::FORMAT.len {
            match weights {
                Weights::Packed(span) => {
                    multiply_block::<S, Self, T>(simd, &Packed::<S, Self>::at(simd, span, index), index, x, sums);
                }
                Weights::Expanded(span) => {
                    multiply_block::<S, Self, T>(simd, &Expanded::<S, Self>::at(simd, span, index), index, x, sums);
                }
            }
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

/// Repeats `$body` for each `$step` below `$steps`, a constant of at most 8. Shifts and offsets must be constants in
/// each copy, and the compiler will not unroll a loop this large.
macro_rules! unroll {
    ($step:ident < $steps:expr, $body:block) => {
        unroll!($step < $steps, $body, 0 1 2 3 4 5 6 7)
    };
    ($step:ident < $steps:expr, $body:block, $($value:literal)*) => {
        const { assert!($steps <= 8) };
        $(if const { $value < $steps } {
            let $step: usize = $value;
            $body
        })*
    };
}

/// Adds the products of block `index` of a span to the sums of `T` tokens.
#[inline(always)]
fn multiply_block<'a, S: Simd, B: Blocks, const T: usize>(
    simd: S,
    block: &impl Block<'a, S>,
    index: usize,
    x: &[Record],
    sums: &mut [f32],
) {
    let (format, zero) = (B::FORMAT, simd.splat_int(0));
    let mut products = [[zero; VECTORS]; T];
    for group in 0..B::GROUPS {
        block.prefetch(simd, group);
        let mut tallies = [[zero; VECTORS]; T];
        if format.codes.zero() != 0 {
            for t in 0..T {
                tallies[t] = [simd.splat_int(x[t].seeds[index * B::GROUPS + group]); VECTORS];
            }
        }
        unroll!(step < B::FORMAT.group_len / 4, {
            let quad = group * (format.group_len / 4) + step;
            let codes = [block.codes(simd, quad, 0), block.codes(simd, quad, 1)];
            for t in 0..T {
                let activations = simd.splat_int(x[t].quads[index * B::CODES.quads + quad]);
                for v in 0..VECTORS {
                    tallies[t][v] = simd.dot_quads(format, tallies[t][v], codes[v], activations);
                }
            }
        });
        for v in 0..VECTORS {
            let multiplier = if B::SCALED { block.multiplier(simd, group, v) } else { zero };
            for t in 0..T {
                products[t][v] = if B::SCALED {
                    simd.add_scaled(format, products[t][v], tallies[t][v], multiplier)
                } else {
                    simd.total(format, tallies[t][v])
                };
            }
        }
    }
    for t in 0..T {
        for v in 0..VECTORS {
            let mut value = simd.mul(simd.convert(products[t][v]), block.half(simd, 0, v));
            if B::MIN_PAIRS > 0 {
                let mut offset = zero;
                for pair in 0..B::MIN_PAIRS {
                    let activations = simd.splat_int(x[t].sum_pairs[index * B::MIN_PAIRS + pair]);
                    offset = simd.dot_pairs(offset, block.min_pair(simd, pair, v), activations);
                }
                value = simd.mul_add(simd.convert(offset), block.half(simd, 1, v), value);
            }
            let sum = &mut sums[(t * VECTORS + v) * S::LANES..];
            simd.store(simd.mul_add(value, simd.splat(x[t].steps[index]), simd.load(sum)), sum);
        }
    }
}
