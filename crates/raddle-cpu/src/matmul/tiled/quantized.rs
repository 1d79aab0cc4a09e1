//! Block formats on tiles, with the same bits as on vectors.
//!
//! A tile sums a whole block at once, so it cannot scale groups on the way. Where a block has several, each code is
//! multiplied by its group's scale beforehand, and the 16-bit result is split into two bytes that are multiplied side
//! by side. The sums stay exact.

use std::marker::PhantomData;
use std::ops::Range;

use raddle_quant::MAX_BLOCK_LEN;

use super::super::blocks::{Block, Expanded, Factors};
use super::super::format::{SUMS_PITCH, panel_reach};
use super::super::layout::{VECTORS, offset};
use super::super::prefetch::{Ahead, fetching};
use super::super::quantized::{Quantized, settle};
use super::super::record::Record;
use super::super::shape::{Blocks, zero};
use super::{FETCHES, Kernel, Pass, Tiled, Units, sweep};
use crate::simd::amx::{DEPTH, Elements, TILE_ROWS, TileSums, Tiles};
use crate::simd::{Avx512, Simd, vectorized};

const TOKENS: usize = 2 * TILE_ROWS;

/// A line of two vectors for each quad of a span.
const WEIGHT_BYTES: usize = offset::<Avx512>(MAX_BLOCK_LEN / 4, 0);

const PITCH: usize = size_of::<Record>();

impl<const D: usize> Tiled for Quantized<D> {
    const KERNEL: Option<Kernel> = Some(Kernel {
        depth: if Self::SCALED { DEPTH } else { Self::FORMAT.len },
        // On a Xeon, vectors are as fast at 32 tokens, and a fifth faster if sums leave the tiles every 32 columns.
        fewest_tokens: if Self::SCALED { 64 } else { 128 },
        tokens: TOKENS,
        first_reach: panel_reach::<Avx512, Self>(),
        prepare: None,
        multiply: multiply::<Self>,
    });
}

fn multiply<B: Blocks>(tiles: &Tiles, pass: Pass<'_>, ahead: &mut Ahead) {
    let (simd, Pass { dtype, packed, expand, records, tokens, sums, room }) = (tiles.simd(), pass);
    let (panel, room) = room.split_at_mut(room.len() / 2);
    expand(panel, ahead);
    let panel = &panel[..packed.cols / B::FORMAT.len * Expanded::<Avx512, B>::BYTES];
    vectorized!(simd, rewrite::<B>(simd, panel, dtype.block_format().map_or(0, zero), room));
    fetching!(simd, ahead, {
        let x = bytemuck::cast_slice(&records[..tokens * PITCH]);
        let units = BlockUnits::<B> { panel, weights: room, records, x, sums, ahead, format: PhantomData };
        sweep(tiles, tokens.div_ceil(TOKENS) * BlockUnits::<B>::PARTS, units);
    });
}

/// Writes the codes as signed bytes. Scaled ones become a low and a high byte side by side, a vector at a time.
#[inline(always)]
fn rewrite<B: Blocks>(simd: Avx512, panel: &[u8], zero: u8, room: &mut [u8]) {
    let (steps, room) = (B::FORMAT.group_len / 4, &mut room[..VECTORS * WEIGHT_BYTES]);
    for index in 0..(panel.len() / Expanded::<Avx512, B>::BYTES).min(MAX_BLOCK_LEN / B::FORMAT.len) {
        let block = Expanded::<Avx512, B>::at(simd, panel, index);
        for group in 0..B::GROUPS {
            for vector in 0..VECTORS {
                for step in 0..steps {
                    let (line, codes) = ((index + group) * steps + step, block.codes(simd, group, step, vector));
                    if B::SCALED {
                        let halves = simd.scale_codes(codes, zero, block.multiplier(simd, group, vector));
                        for (side, bytes) in halves.into_iter().enumerate() {
                            simd.store_ints(bytes, &mut room[vector * WEIGHT_BYTES + offset::<Avx512>(line, side)..]);
                        }
                    } else {
                        simd.store_ints(simd.centre_codes(codes, zero), &mut room[offset::<Avx512>(line, vector)..]);
                    }
                }
            }
        }
    }
}

/// A unit is some tokens times one *part* of the span: one vector of a scaled block, or else one block.
struct BlockUnits<'a, B> {
    panel: &'a [u8],
    weights: &'a [u8],
    records: &'a [u8],
    x: &'a [Record],
    sums: &'a mut [f32],
    ahead: &'a mut Ahead,
    format: PhantomData<B>,
}

impl<B: Blocks> BlockUnits<'_, B> {
    const PARTS: usize = if B::SCALED { VECTORS } else { MAX_BLOCK_LEN / B::FORMAT.len };

    #[inline(always)]
    fn tokens(&self, unit: usize) -> Range<usize> {
        unit / Self::PARTS * TOKENS..self.x.len().min((unit / Self::PARTS + 1) * TOKENS)
    }

    /// Whether the unit's block lies within the matrix.
    #[inline(always)]
    fn exists(&self, unit: usize) -> bool {
        B::SCALED || unit % Self::PARTS * Expanded::<Avx512, B>::BYTES < self.panel.len()
    }
}

impl<B: Blocks> Units for BlockUnits<'_, B> {
    const STEPS: usize = B::FORMAT.len.div_ceil(DEPTH);

    #[inline(always)]
    fn issue(&mut self, tiles: &Tiles, unit: usize, step: usize) {
        let (tokens, part) = (self.tokens(unit), unit % Self::PARTS);
        if self.exists(unit) {
            let (start, col) = if B::SCALED { (part * WEIGHT_BYTES, step * DEPTH) } else { (0, part * B::FORMAT.len) };
            let (x, weights) =
                (&self.records[tokens.start * PITCH + col..], &self.weights[start + offset::<Avx512>(col / 4, 0)..]);
            tiles.multiply(Elements::Bytes, (x, PITCH), tokens.len(), weights);
        }
        // Either way there are eight steps for each tile of tokens.
        self.ahead.fetch(tiles.simd(), FETCHES / 8);
    }

    #[inline(always)]
    fn rows(&self, unit: usize) -> usize {
        if self.exists(unit) { self.tokens(unit).len() } else { 0 }
    }

    #[inline(always)]
    fn settle(&mut self, simd: Avx512, unit: usize, step: usize, products: &TileSums) {
        let (tokens, part, share) = (self.tokens(unit), unit % Self::PARTS, TOKENS / Self::STEPS);
        let first = tokens.start + step * share;
        if first >= tokens.end || !self.exists(unit) {
            return;
        }
        let index = if B::SCALED { 0 } else { part };
        let block = Expanded::<Avx512, B>::at(simd, self.panel, index);
        let held = [Held::of::<B>(simd, &block, if B::SCALED { part } else { 0 }), Held::of::<B>(simd, &block, 1)];
        let x = &self.x[first..tokens.end.min(first + share)];
        let (products, sums) = (&products.0[step * share..][..x.len()], &mut self.sums[first * SUMS_PITCH..]);
        for (token, (x, sides)) in x.iter().zip(products).enumerate() {
            let sums = &mut sums[token * SUMS_PITCH..][..VECTORS * Avx512::LANES];
            let sides = [simd.load_ints(&sides[0]), simd.load_ints(&sides[1])];
            for vector in 0..if B::SCALED { 1 } else { VECTORS } {
                let (product, sum) = if B::SCALED {
                    (simd.add_ints(sides[0], simd.shift_left(sides[1], 8)), &mut sums[part * Avx512::LANES..])
                } else {
                    (sides[vector], &mut sums[vector * Avx512::LANES..])
                };
                simd.store(settle::<_, B>(simd, &held[vector], index, x, vector, product, simd.load(sum)), sum);
            }
        }
    }
}

/// The [`Factors`] of one vector, in registers.
struct Held {
    factors: [<Avx512 as Simd>::Floats; 2],
    min_pairs: [<Avx512 as Simd>::Ints; 8],
}

impl Held {
    #[inline(always)]
    fn of<B: Blocks>(simd: Avx512, block: &impl Factors<Avx512>, vector: usize) -> Self {
        let mut held = Self { factors: [simd.splat(0.0); 2], min_pairs: [simd.splat_int(0); 8] };
        for which in 0..B::FACTORS {
            held.factors[which] = block.factor(simd, which, vector);
        }
        for pair in 0..B::MIN_PAIRS {
            held.min_pairs[pair] = block.min_pair(simd, pair, vector);
        }
        held
    }
}

impl Factors<Avx512> for Held {
    #[inline(always)]
    fn factor(&self, _simd: Avx512, which: usize, _vector: usize) -> <Avx512 as Simd>::Floats {
        self.factors[which]
    }

    #[inline(always)]
    fn min_pair(&self, _simd: Avx512, pair: usize, _vector: usize) -> <Avx512 as Simd>::Ints {
        self.min_pairs[pair]
    }
}
