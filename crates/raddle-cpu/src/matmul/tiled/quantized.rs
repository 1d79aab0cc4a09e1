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
use super::{Kernel, Pass, Tiled, Units, sweep};
use crate::memory::LINE;
use crate::simd::amx::{DEPTH, Elements, TILE_ROWS, TileSums, Tiles};
use crate::simd::{Avx512, Simd, vectorized};

const TOKENS: usize = 2 * TILE_ROWS;

/// A line of two vectors for each quad of a span.
const WEIGHT_BYTES: usize = offset::<Avx512>(MAX_BLOCK_LEN / 4, 0);

const FETCHES: usize = 96;

/// Blocks of 32 whose products are added to the sums together. Four are 7% slower on a Xeon.
const RUN: usize = 2;

const PITCH: usize = size_of::<Record>();

impl<const D: usize> Tiled for Quantized<D> {
    const KERNEL: Option<Kernel> = Some(Kernel {
        depth: if Self::SCALED { DEPTH } else { Self::FORMAT.len },
        // On a Xeon, vectors are as fast at 32 tokens, and a fifth faster if sums leave the tiles every 32 columns.
        fewest_tokens: if Self::SCALED { 64 } else { 128 },
        tokens: TOKENS,
        first_reach: panel_reach::<Avx512, Self>(),
        fetches: FETCHES,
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
        let mut work = Work::<B> { panel, weights: room, records, x, sums, ahead, format: PhantomData };
        if B::SCALED {
            sweep(tiles, tokens.div_ceil(TOKENS) * VECTORS, work);
        } else {
            let (mut products, blocks) = (Default::default(), packed.cols / B::FORMAT.len);
            for tile in 0..tokens.div_ceil(TOKENS) {
                for run in 0..blocks / RUN {
                    work.add_blocks::<RUN>(tiles, tile, run * RUN, &mut products);
                }
                for block in blocks / RUN * RUN..blocks {
                    work.add_blocks::<1>(tiles, tile, block, &mut products);
                }
            }
        }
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

/// A pass whose weights are ready. It takes a *tile* of [`TOKENS`] tokens at a time.
struct Work<'a, B> {
    panel: &'a [u8],
    weights: &'a [u8],
    records: &'a [u8],
    x: &'a [Record],
    sums: &'a mut [f32],
    ahead: &'a mut Ahead,
    format: PhantomData<B>,
}

impl<B: Blocks> Work<'_, B> {
    #[inline(always)]
    fn tokens(&self, tile: usize) -> Range<usize> {
        tile * TOKENS..self.x.len().min((tile + 1) * TOKENS)
    }

    /// Multiplies the columns from `col` on by the weights that begin at `start`. A tile takes eight such steps.
    #[inline(always)]
    fn step(&mut self, tiles: &Tiles, tile: usize, start: usize, col: usize) {
        let (x, weights) = (&self.records[tile * TOKENS * PITCH + col..], &self.weights[start..]);
        tiles.multiply(Elements::Bytes, (x, PITCH), self.tokens(tile).len(), &weights[offset::<Avx512>(col / 4, 0)..]);
        self.ahead.fetch(tiles.simd(), FETCHES / 8);
    }

    /// Adds the products of a tile with `N` blocks that are not scaled, from `first` on. On a Xeon this is slower as a
    /// [`sweep`].
    #[inline(always)]
    fn add_blocks<const N: usize>(&mut self, tiles: &Tiles, tile: usize, first: usize, products: &mut [TileSums; RUN]) {
        let (simd, tokens, first) = (tiles.simd(), self.tokens(tile), first.min(MAX_BLOCK_LEN / 32 - N));
        for (index, products) in (first..).zip(&mut products[..N]) {
            self.step(tiles, tile, 0, index * B::FORMAT.len);
            tiles.take(tokens.len(), products);
        }
        let mut held = [[Held::none(simd); VECTORS]; N];
        for (index, held) in (first..).zip(&mut held) {
            let block = Expanded::<Avx512, B>::at(simd, self.panel, index);
            *held = [Held::of::<B>(simd, &block, 0), Held::of::<B>(simd, &block, 1)];
        }
        let sums = &mut self.sums[tokens.start * SUMS_PITCH..];
        for (token, x) in self.x[tokens].iter().take(TOKENS).enumerate() {
            fetch_later(simd, x, first * 32..(first + N) * 32);
            let sums = &mut sums[token * SUMS_PITCH..][..VECTORS * Avx512::LANES];
            let mut vectors = [simd.load(sums), simd.load(&sums[Avx512::LANES..])];
            for block in 0..N {
                for (vector, sum) in vectors.iter_mut().enumerate() {
                    let product = simd.load_ints(&products[block].0[token][vector]);
                    *sum = settle::<_, B>(simd, &held[block][vector], first + block, x, vector, product, *sum);
                }
            }
            simd.store(vectors[0], sums);
            simd.store(vectors[1], &mut sums[Avx512::LANES..]);
        }
    }
}

/// For a scaled block, a unit is a tile times one vector.
impl<B: Blocks> Units for Work<'_, B> {
    const STEPS: usize = MAX_BLOCK_LEN / DEPTH;

    #[inline(always)]
    fn issue(&mut self, tiles: &Tiles, unit: usize, step: usize) {
        self.step(tiles, unit / VECTORS, unit % VECTORS * WEIGHT_BYTES, step * DEPTH);
    }

    #[inline(always)]
    fn rows(&self, unit: usize) -> usize {
        self.tokens(unit / VECTORS).len()
    }

    #[inline(always)]
    fn settle(&mut self, simd: Avx512, unit: usize, step: usize, products: &TileSums) {
        let (tokens, vector, share) = (self.tokens(unit / VECTORS), unit % VECTORS, TOKENS / Self::STEPS);
        let first = tokens.start + step * share;
        let Some(x) = self.x.get(first..tokens.end.min(first + share)) else { return };
        let held = Held::of::<B>(simd, &Expanded::<Avx512, B>::at(simd, self.panel, 0), vector);
        for (token, (x, [low, high])) in (first..).zip(x.iter().zip(&products.0[step * share..])) {
            let product = simd.add_ints(simd.load_ints(low), simd.shift_left(simd.load_ints(high), 8));
            let sum = &mut self.sums[token * SUMS_PITCH + vector * Avx512::LANES..];
            simd.store(settle::<_, B>(simd, &held, 0, x, vector, product, simd.load(sum)), sum);
        }
    }
}

/// Prefetches some columns of the record that has the place of `x` in the next tile.
#[inline(always)]
fn fetch_later(simd: Avx512, x: &Record, cols: Range<usize>) {
    let later = std::ptr::from_ref(x).wrapping_add(TOKENS).cast::<u8>();
    for line in 0..cols.len().div_ceil(LINE) {
        simd.prefetch(later.wrapping_add(cols.start + line * LINE));
    }
    simd.prefetch(later.wrapping_add(MAX_BLOCK_LEN));
}

/// The [`Factors`] of one vector, in registers.
#[derive(Clone, Copy)]
struct Held {
    factors: [<Avx512 as Simd>::Floats; 2],
    min_pairs: [<Avx512 as Simd>::Ints; 8],
}

impl Held {
    #[inline(always)]
    fn none(simd: Avx512) -> Self {
        Self { factors: [simd.splat(0.0); 2], min_pairs: [simd.splat_int(0); 8] }
    }

    #[inline(always)]
    fn of<B: Blocks>(simd: Avx512, block: &impl Factors<Avx512>, vector: usize) -> Self {
        let mut held = Self::none(simd);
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
