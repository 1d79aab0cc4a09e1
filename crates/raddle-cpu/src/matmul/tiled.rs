//! Passes over an expanded span on AMX's tiles, with the same bits as on vectors.
//!
//! A tile sums a whole block at once, so it cannot scale groups on the way. Each code is multiplied by its group's
//! scale beforehand instead, and the 16-bit result is split into two bytes that are multiplied side by side. The sums
//! stay exact. Blocks of 32 are left to the vectors: their sums must leave the tiles so often that nothing is gained.

use raddle_ir::DType;
use raddle_quant::MAX_BLOCK_LEN;

use super::blocks::{Block, Expanded};
use super::float::Float;
use super::format::{SUMS_PITCH, Span};
use super::layout::{VECTORS, offset};
use super::prefetch::{Ahead, fetching};
use super::quantized::{Quantized, settle};
use super::record::Record;
use super::shape::{Blocks, zero};
use crate::simd::amx::{DEPTH, TILE_TOKENS, TileSums, Tiles};
use crate::simd::{Avx512, Simd, vectorized};

/// From this many tokens, splitting the weights pays. On a Xeon, 64 tokens were faster on vectors and 512 on tiles.
pub(super) const FEWEST_TOKENS: usize = 128;

/// Tokens that are multiplied at a time.
pub(super) const TOKENS: usize = 2 * TILE_TOKENS;

/// The split weights of one of the strip's vectors: a line for each quad.
const SPLIT_BYTES: usize = offset::<Avx512>(MAX_BLOCK_LEN / 4, 0);

/// Some tokens, and where their products go.
pub(super) struct Pass<'a> {
    /// The type of the matrix.
    pub(super) dtype: DType,
    /// Their records, followed by at least enough others to fill the last tile.
    pub(super) records: &'a [u8],
    pub(super) tokens: usize,
    pub(super) sums: &'a mut [f32],
    /// Room for the split weights.
    pub(super) room: &'a mut [u8],
}

/// The pass for one set of twins.
pub(super) type Kernel = fn(&Tiles, Span<'_>, Pass<'_>, &mut Ahead);

/// A [`Format`](super::format::Format) that may run on tiles.
pub(super) trait Tiled {
    const KERNEL: Option<Kernel> = None;
}

impl<E> Tiled for Float<E> {}

impl<const D: usize> Tiled for Quantized<D> {
    const KERNEL: Option<Kernel> =
        if Self::SCALED && Self::FORMAT.len == MAX_BLOCK_LEN { Some(multiply::<Self>) } else { None };
}

fn multiply<B: Blocks>(tiles: &Tiles, panel: Span<'_>, pass: Pass<'_>, ahead: &mut Ahead) {
    let Pass { dtype, records, tokens, sums, room } = pass;
    let (block, room) = (&Expanded::<Avx512, B>::at(tiles.simd, panel.bytes, 0), &mut room[..VECTORS * SPLIT_BYTES]);
    vectorized!(tiles.simd, split(tiles.simd, block, dtype.block_format().map_or(0, zero), room));
    fetching!(tiles.simd, ahead, sweep(tiles, block, room, records, tokens, sums, ahead));
}

/// Writes the low and the high bytes of the scaled codes, side by side.
#[inline(always)]
fn split<B: Blocks>(simd: Avx512, block: &Expanded<'_, Avx512, B>, zero: u8, room: &mut [u8]) {
    let steps = B::FORMAT.group_len / 4;
    for (vector, room) in room.chunks_exact_mut(SPLIT_BYTES).enumerate().take(VECTORS) {
        for group in 0..B::GROUPS {
            let scale = block.multiplier(simd, group, vector);
            for step in 0..steps {
                let halves = simd.scale_codes(block.codes(simd, group, step, vector), zero, scale);
                for (side, bytes) in halves.into_iter().enumerate() {
                    simd.store_ints(bytes, &mut room[offset::<Avx512>(group * steps + step, side)..]);
                }
            }
        }
    }
}

/// Multiplies each of the strip's vectors by each [`TOKENS`] tokens. While the tiles work on one such unit, the
/// vectors settle the one before.
#[inline(always)]
fn sweep<B: Blocks>(
    tiles: &Tiles,
    block: &Expanded<'_, Avx512, B>,
    weights: &[u8],
    records: &[u8],
    tokens: usize,
    sums: &mut [f32],
    ahead: &mut Ahead,
) {
    let (simd, pitch, units) = (tiles.simd, size_of::<Record>(), tokens.div_ceil(TOKENS) * VECTORS);
    let x: &[Record] = bytemuck::cast_slice(&records[..tokens * pitch]);
    let tokens_of = |unit: usize| unit / VECTORS * TOKENS..tokens.min((unit / VECTORS + 1) * TOKENS);
    let mut products = TileSums([[[0; 64]; 2]; TOKENS]);
    for unit in 0..units + 1 {
        let own = tokens_of(unit);
        if unit < units {
            for col in (0..MAX_BLOCK_LEN).step_by(DEPTH) {
                ahead.fetch(simd, 6);
                let weights = &weights[unit % VECTORS * SPLIT_BYTES + offset::<Avx512>(col / 4, 0)..];
                tiles.multiply(&records[own.start * pitch + col..], pitch as u32, own.len(), weights);
            }
        }
        if let Some(before) = unit.checked_sub(1) {
            for (token, [low, high]) in tokens_of(before).zip(&products.0) {
                let product = simd.add_ints(simd.load_ints(low), simd.shift_left(simd.load_ints(high), 8));
                let sums = &mut sums[token * SUMS_PITCH + before % VECTORS * Avx512::LANES..];
                simd.store(settle::<_, B>(simd, block, 0, &x[token], before % VECTORS, product, simd.load(sums)), sums);
            }
        }
        if unit < units {
            tiles.take(own.len(), &mut products);
        }
    }
}
