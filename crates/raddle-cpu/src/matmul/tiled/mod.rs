//! Passes over a span on AMX's tiles.
//!
//! Most passes are a [`sweep`] through *units*: what the four tiles of sums hold at a time. While the tiles work on one
//! unit, the vectors add the one before to the sums.

mod float;
mod quantized;

use raddle_ir::DType;

pub(super) use self::float::BF16;
use super::format::Span;
use super::prefetch::Ahead;
use crate::memory::LINE;
use crate::simd::Avx512;
use crate::simd::amx::{TileSums, Tiles};

/// A span, some tokens, and where their products go.
pub(super) struct Pass<'a> {
    /// The type of the matrix.
    pub(super) dtype: DType,
    pub(super) packed: Span<'a>,
    /// Expands it into a panel.
    pub(super) expand: &'a dyn Fn(&mut [u8], &mut Ahead),
    /// The tokens' records, followed by at least enough others to fill the last tile.
    pub(super) records: &'a [u8],
    pub(super) tokens: usize,
    pub(super) sums: &'a mut [f32],
    /// Room for two spans.
    pub(super) room: &'a mut [u8],
}

/// Makes the record of one span of one token.
type Prepare = fn(Avx512, &[f32], &mut [u8]);

/// How one type, or one set of twins, runs on tiles.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// Bytes of each token that a tile holds.
    pub(super) depth: usize,
    /// From this many tokens on it is used.
    pub(super) fewest_tokens: usize,
    /// Tokens that are multiplied at a time.
    tokens: usize,
    /// The bytes that getting the weights ready has the prefetches for.
    first_reach: usize,
    /// The prefetches of weights for each [`tokens`](Self::tokens) tokens.
    fetches: usize,
    /// If its records are not those of the vectors.
    pub(super) prepare: Option<Prepare>,
    pub(super) multiply: fn(&Tiles, Pass<'_>, &mut Ahead),
}

impl Kernel {
    /// The bytes that a pass of this many tokens has the prefetches for.
    pub(super) fn reach(&self, tokens: usize) -> usize {
        self.first_reach + tokens.div_ceil(self.tokens) * self.fetches * LINE
    }
}

/// A [`Format`](super::format::Format) whose expanded spans may run on tiles.
pub(super) trait Tiled {
    const KERNEL: Option<Kernel> = None;
}

/// The units of a pass. Each is cut into steps, so that tiles and vectors take turns often enough to overlap.
trait Units {
    const STEPS: usize;

    /// Sets the tiles to work.
    fn issue(&mut self, tiles: &Tiles, unit: usize, step: usize);
    /// How many rows of sums the unit has.
    fn rows(&self, unit: usize) -> usize;
    /// Adds a part of the unit's `products` to the sums.
    fn settle(&mut self, simd: Avx512, unit: usize, step: usize, products: &TileSums);
}

#[inline(always)]
fn sweep<U: Units>(tiles: &Tiles, count: usize, mut units: U) {
    let mut products = TileSums::default();
    for unit in 0..count + 1 {
        for step in 0..U::STEPS {
            if unit < count {
                units.issue(tiles, unit, step);
            }
            if let Some(before) = unit.checked_sub(1) {
                units.settle(tiles.simd(), before, step, &products);
            }
        }
        if unit < count {
            tiles.take(units.rows(unit), &mut products);
        }
    }
}
