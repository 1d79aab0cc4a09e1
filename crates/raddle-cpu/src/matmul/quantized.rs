//! Matrices in any block format, multiplied by activations that are rounded to 8 bits with one scale for each block.
//!
//! A block's products are summed exactly, in integers. Only then are they scaled and added to the row's sum.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use raddle_ir::DType;
use raddle_quant::{BlockFormat, MAX_BLOCK_LEN};

use super::blocks::{Block, Expanded, Factors, MOST_BITS, Packed, unroll};
use super::format::{DIRECT_TILE, Format, SUMS_PITCH, Span};
use super::layout::VECTORS;
use super::prefetch::{Ahead, fetch_records};
use super::record::Record;
use super::shape::{Blocks, Shape, zero};
use crate::simd::{MAX_LANES, Simd};

const SPAN: usize = MAX_BLOCK_LEN;

/// The block format whose [`DType`] has the discriminant `D`.
pub(super) struct Quantized<const D: usize>;

impl<const D: usize> Blocks for Quantized<D> {
    const FORMAT: &'static BlockFormat = Self::DTYPE.block_format().unwrap();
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
    const MOST_BITS: usize = MOST_BITS;
    type Record = Record;

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, twin: DType, x: &[f32], record: &mut Record) {
        record.fill::<S, Self>(simd, twin.block_format().map_or(0, zero), x);
    }

    #[inline(always)]
    fn stream<S: Simd, const T: usize>(simd: S, span: Span<'_>, x: &[Record; T], sums: &mut [f32], ahead: &mut Ahead) {
        multiply_span::<S, Self, Packed<'_, S, Self>, T>(simd, span, x, sums, ahead);
    }

    fn stream_fetches<S: Simd>() -> usize {
        SPAN / Self::FORMAT.group_len * Packed::<S, Self>::FETCHES
    }

    #[inline(always)]
    fn expand<S: Simd>(simd: S, span: Span<'_>, panel: &mut [u8], ahead: &mut Ahead) {
        let blocks = panel.chunks_exact_mut(Expanded::<S, Self>::BYTES).take(span.cols / Self::FORMAT.len);
        for (index, block) in blocks.enumerate() {
            let packed = Packed::<S, Self>::at(simd, span.bytes, index);
            Expanded::write_head(simd, &packed, block);
            for group in 0..Self::GROUPS {
                ahead.fetch(simd, Expanded::<S, Self>::FETCHES);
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
        multiply_span::<S, Self, Expanded<'_, S, Self>, T>(simd, panel, x, sums, ahead);
    }
}

/// Adds the products of a span, whose blocks have the form `K`, to the sums of `T` tokens.
#[inline(always)]
fn multiply_span<'a, S: Simd, B: Blocks, K: Block<'a, S>, const T: usize>(
    simd: S,
    span: Span<'a>,
    x: &[Record; T],
    sums: &mut [f32],
    ahead: &mut Ahead,
) {
    // From block to block the sums stay in registers, if the tallies and the codes leave room.
    let are_held = const { B::FORMAT.len < SPAN && 2 * VECTORS * (T + 2) <= S::REGISTERS };
    let (mut held, cell) = ([[simd.splat(0.0); VECTORS]; T], |t: usize, v: usize| t * SUMS_PITCH + v * S::LANES);
    for (t, held) in held.iter_mut().enumerate() {
        for (v, held) in held.iter_mut().enumerate() {
            if are_held {
                *held = simd.load(&sums[cell(t, v)..]);
            } else if T >= DIRECT_TILE {
                // The sums of many tokens do not stay in the first-level cache.
                simd.prefetch(sums[cell(t, v)..].as_ptr().cast());
            }
        }
    }
    for index in 0..span.cols.min(SPAN) / B::FORMAT.len {
        let block = K::at(simd, span.bytes, index);
        let products = multiply_block::<S, B, K, T>(simd, &block, index, x, ahead);
        unroll!(t < T, {
            for (v, products) in products[t].into_iter().enumerate() {
                let sum = if are_held { held[t][v] } else { simd.load(&sums[cell(t, v)..]) };
                held[t][v] = settle::<S, B>(simd, &block, index, &x[t], v, products, sum);
                if !are_held {
                    simd.store(held[t][v], &mut sums[cell(t, v)..]);
                }
            }
        });
    }
    if are_held {
        for (t, held) in held.iter().enumerate() {
            for (v, held) in held.iter().enumerate() {
                simd.store(*held, &mut sums[cell(t, v)..]);
            }
        }
    }
}

/// The exact products of block `index` of a span with `T` tokens.
#[inline(always)]
fn multiply_block<'a, S: Simd, B: Blocks, K: Block<'a, S>, const T: usize>(
    simd: S,
    block: &K,
    index: usize,
    x: &[Record; T],
    ahead: &mut Ahead,
) -> [[S::Ints; VECTORS]; T] {
    let mut products = [[simd.splat_int(0); VECTORS]; T];
    // Unrolled, the groups' shifts are constants. That gains a tenth where instructions set the pace, as with AVX2, but
    // AVX-512 then takes up to a seventh longer from memory on Zen 5.
    if const { T == 1 && K::IS_PACKED && B::GROUPS.is_multiple_of(8) && S::LANES < MAX_LANES } {
        for first in (0..B::GROUPS / 8).map(|run| 8 * run) {
            unroll!(group < 8, {
                // Otherwise the words that groups share are loaded once, and spilled.
                compiler_fence(SeqCst);
                multiply_group::<S, B, K, T>(simd, block, [index, first + group], x, &mut products, ahead);
            });
        }
    } else {
        for group in 0..B::GROUPS {
            multiply_group::<S, B, K, T>(simd, block, [index, group], x, &mut products, ahead);
        }
    }
    products
}

/// Adds one group of block `index` to the block's products.
#[inline(always)]
fn multiply_group<'a, S: Simd, B: Blocks, K: Block<'a, S>, const T: usize>(
    simd: S,
    block: &K,
    [index, group]: [usize; 2],
    x: &[Record; T],
    products: &mut [[S::Ints; VECTORS]; T],
    ahead: &mut Ahead,
) {
    let Shape { range, seeded, group_len, tally_len, .. } = const { Shape::of::<S>(B::FORMAT) };
    let (position, mut tallies) = (index * B::GROUPS + group, [[simd.splat_int(0); VECTORS]; T]);
    if !K::IS_PACKED {
        fetch_records(simd, x, position, SPAN / group_len);
    }
    if seeded {
        for t in 0..T {
            tallies[t] = [simd.splat_int(x[t].seeds[position]); VECTORS];
        }
    }
    unroll!(step < B::FORMAT.group_len / 4, {
        ahead.fetch_part(simd, K::FETCHES, step, group_len / 4);
        let codes = [block.codes(simd, group, step, 0), block.codes(simd, group, step, 1)];
        let magnitudes =
            [block.magnitudes(simd, codes[0], group, step, 0), block.magnitudes(simd, codes[1], group, step, 1)];
        for t in 0..T {
            let activations = &x[t].quads[position * (group_len / 16) + step / 4];
            for v in 0..VECTORS {
                tallies[t][v] = simd.dot_quad(range, tallies[t][v], codes[v], magnitudes[v], activations, step % 4);
            }
        }
        if (4 * (step + 1)).is_multiple_of(tally_len) {
            collect::<S, B, T>(simd, block, group, &mut tallies, products);
        }
    });
}

/// Moves complete tallies of a group into the block's products.
#[inline(always)]
fn collect<'a, S: Simd, B: Blocks, const T: usize>(
    simd: S,
    block: &impl Block<'a, S>,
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
    block: &impl Factors<S>,
    index: usize,
    x: &Record,
    vector: usize,
    products: S::Ints,
    sum: S::Floats,
) -> S::Floats {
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
    simd.mul_add(value, simd.splat(x.steps[index]), sum)
}
