//! Passes over an expanded span on AMX's tiles, with the same bits as on vectors.
//!
//! A tile sums a whole block at once, so it cannot scale groups on the way. Each code is multiplied by its group's
//! scale beforehand instead, and the 16-bit result is split into two bytes that are multiplied side by side. Where a
//! block has no groups, the strip's two vectors go side by side. The sums are exact either way.

use raddle_ir::DType;

use super::blocks::{Block, Expanded};
use super::float::Float;
use super::format::{SUMS_PITCH, Span};
use super::layout::{VECTORS, offset};
use super::prefetch::Ahead;
use super::quantized::{Quantized, Record, settle};
use super::shape::{Blocks, zero};
use crate::simd::amx::{TILE_TOKENS, TileSums, Tiles};
use crate::simd::{Avx512, Simd, vectorized};

/// Tokens that are multiplied at a time.
pub(super) const TOKENS: usize = 2 * TILE_TOKENS;

/// Some tokens, and where their products go.
pub(super) struct Pass<'a> {
    /// The type of the matrix.
    pub(super) dtype: DType,
    /// Their records, followed by at least enough others to fill the last tile.
    pub(super) records: &'a [u8],
    pub(super) tokens: usize,
    pub(super) sums: &'a mut [f32],
    /// Room for the weights as tiles take them.
    pub(super) room: &'a mut [u8],
}

/// The pass for one set of twins.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// What the [`Tiles`] must be set up for.
    pub(super) depth: usize,
    pub(super) multiply: fn(&Tiles, Span<'_>, Pass<'_>, &mut Ahead),
}

/// A [`Format`](super::format::Format) that may run on tiles.
pub(super) trait Tiled {
    const KERNEL: Option<Kernel> = None;
}

impl<E> Tiled for Float<E> {}

impl<const D: usize> Tiled for Quantized<D> {
    const KERNEL: Option<Kernel> = Some(Kernel { depth: depth::<Self>(), multiply: multiply::<Self> });
}

const fn depth<B: Blocks>() -> usize {
    if B::FORMAT.len < 64 { B::FORMAT.len } else { 64 }
}

/// How many pairs of tile columns a span makes: one for each vector of a scaled block, or else one for each block.
#[inline(always)]
fn parts<B: Blocks>(panel: Span<'_>) -> usize {
    const { assert!(B::SCALED == (B::FORMAT.len == raddle_quant::MAX_BLOCK_LEN)) };
    if B::SCALED { VECTORS } else { panel.cols.min(raddle_quant::MAX_BLOCK_LEN) / B::FORMAT.len }
}

fn multiply<B: Blocks>(tiles: &Tiles, panel: Span<'_>, pass: Pass<'_>, ahead: &mut Ahead) {
    let Pass { dtype, records, tokens, sums, room } = pass;
    vectorized!(tiles.simd, arrange::<B>(tiles.simd, panel, dtype.block_format().map_or(0, zero), room));
    vectorized!(tiles.simd, sweep::<B>(tiles, panel, room, records, tokens, sums, ahead));
}

/// Writes a line of two vectors of signed bytes for each quad of each part.
#[inline(always)]
fn arrange<B: Blocks>(simd: Avx512, panel: Span<'_>, zero: u8, room: &mut [u8]) {
    let steps = B::FORMAT.group_len / 4;
    for (part, room) in room.chunks_exact_mut(offset::<Avx512>(B::QUADS, 0)).take(parts::<B>(panel)).enumerate() {
        let block = Expanded::<Avx512, B>::at(panel.bytes, if B::SCALED { 0 } else { part });
        for group in 0..B::GROUPS {
            for step in 0..steps {
                let pair = if B::SCALED {
                    simd.scale_codes(block.codes(simd, group, step, part), zero, block.multiplier(simd, group, part))
                } else {
                    let zeros = simd.splat_int(i32::from_le_bytes([zero; 4]));
                    let codes = [block.codes(simd, group, step, 0), block.codes(simd, group, step, 1)];
                    [simd.sub_bytes(codes[0], zeros), simd.sub_bytes(codes[1], zeros)]
                };
                for (side, bytes) in pair.into_iter().enumerate() {
                    simd.store_ints(bytes, &mut room[offset::<Avx512>(group * steps + step, side)..]);
                }
            }
        }
    }
}

/// Multiplies each part by each [`TOKENS`] tokens. While the tiles work on one such unit, the vectors settle the one
/// before, a few tokens after each step.
#[inline(always)]
fn sweep<B: Blocks>(
    tiles: &Tiles,
    panel: Span<'_>,
    weights: &[u8],
    records: &[u8],
    tokens: usize,
    sums: &mut [f32],
    ahead: &mut Ahead,
) {
    let (simd, steps, pitch) = (tiles.simd, B::FORMAT.len / depth::<B>(), size_of::<Record>());
    let x: &[Record] = bytemuck::cast_slice(&records[..tokens * pitch]);
    let pace = ahead.pace(parts::<B>(panel) * steps);
    let mut products = TileSums([[[0; 64]; 2]; TOKENS]);
    // The part and the tokens whose products are waiting there.
    let (mut waiting, mut first, mut part) = ((0, 0..0), 0, 0);
    loop {
        let count = TOKENS.min(tokens.saturating_sub(first));
        for step in 0..steps {
            if count > 0 {
                ahead.fetch(simd, pace);
                let col = if B::SCALED { step * depth::<B>() } else { part * depth::<B>() };
                let line = part * B::QUADS + step * depth::<B>() / 4;
                tiles.multiply(
                    &records[first * pitch + col..],
                    pitch as u32,
                    count,
                    &weights[offset::<Avx512>(line, 0)..],
                );
            }
            let (part, tokens) = (waiting.0, waiting.1.clone());
            let share = (tokens.len() * step / steps)..(tokens.len() * (step + 1) / steps);
            let tokens = tokens.start + share.start..tokens.start + share.end;
            if !tokens.is_empty() {
                settle_part::<B>(
                    simd,
                    panel,
                    part,
                    &x[tokens.clone()],
                    &products.0[share],
                    &mut sums[tokens.start * SUMS_PITCH..],
                );
            }
        }
        if count == 0 {
            return;
        }
        tiles.take(count, &mut products);
        waiting = (part, first..first + count);
        (first, part) = if part + 1 < parts::<B>(panel) { (first, part + 1) } else { (first + TOKENS, 0) };
    }
}

#[inline(always)]
fn settle_part<B: Blocks>(
    simd: Avx512,
    panel: Span<'_>,
    part: usize,
    x: &[Record],
    products: &[[[u8; 64]; 2]],
    sums: &mut [f32],
) {
    let (index, vector) = if B::SCALED { (0, part % VECTORS) } else { (part % 8, 0) };
    let block = Expanded::<Avx512, B>::at(panel.bytes, index);
    for (token, (x, [left, right])) in x.iter().zip(products).enumerate() {
        let (left, right) = (simd.load_ints(left), simd.load_ints(right));
        let sums = &mut sums[token * SUMS_PITCH..][..VECTORS * Avx512::LANES];
        if B::SCALED {
            settle::<_, B>(simd, &block, index, x, vector, simd.add_ints(left, simd.shift_left(right, 8)), sums);
        } else {
            settle::<_, B>(simd, &block, index, x, 0, left, sums);
            settle::<_, B>(simd, &block, index, x, 1, right, sums);
        }
    }
}
