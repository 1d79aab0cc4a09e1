//! The ways to multiply a packed span by a block of tokens, and the choice among them.

use raddle_ir::DType;

use super::activations::Records;
use super::format::{DIRECT_TILE, Direct, Kernels, SUMS_PITCH, Span};
use super::prefetch::Ahead;
#[cfg(target_arch = "x86_64")]
use super::tiled;
use crate::simd::Simd;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx::Tiles;

/// Up to this many tokens, taking the weights apart for each tile costs less than storing them once.
const DIRECT_TOKENS: usize = 2 * DIRECT_TILE;

/// Up to this many tokens are quicker one by one than in a tile.
const LONE_TOKENS: usize = 2;

fn direct_passes(tokens: usize) -> usize {
    let rest = tokens % DIRECT_TILE;
    tokens / DIRECT_TILE + if rest <= LONE_TOKENS { rest } else { 1 }
}

/// How one thread multiplies the spans of one type by some number of tokens.
pub(super) struct Method<S> {
    simd: S,
    kernels: Kernels<S>,
    tokens: usize,
    way: Way<S>,
}

enum Way<S> {
    Direct(Direct<S>),
    Expanded,
    #[cfg(target_arch = "x86_64")]
    Tiled(tiled::Kernel, Tiles, DType),
}

impl<S: Simd> Method<S> {
    /// # Safety
    /// The thread has no other method while this one lives.
    pub(super) unsafe fn choose(simd: S, dtype: DType, tokens: usize) -> Self {
        let kernels = Kernels::<S>::of(dtype);
        let way = kernels.direct.filter(|_| tokens <= DIRECT_TOKENS).map(Way::Direct);
        #[cfg(target_arch = "x86_64")]
        let way = way.or_else(|| {
            let kernel = kernels.on_tiles.filter(|_| tokens >= tiled::FEWEST_TOKENS)?;
            // SAFETY: the caller's promise.
            Some(Way::Tiled(kernel, unsafe { simd.tiles() }?, dtype))
        });
        Self { simd, kernels, tokens, way: way.unwrap_or(Way::Expanded) }
    }

    /// Whether it makes a single pass, which can then go through any number of spans.
    pub(super) fn streams(&self) -> bool {
        matches!(self.way, Way::Direct(_)) && direct_passes(self.tokens) == 1
    }

    /// The bytes that all its passes over a span of `span_bytes` have the prefetches for.
    pub(super) fn reach(&self, span_bytes: usize) -> usize {
        match self.way {
            Way::Direct(_) => direct_passes(self.tokens) * span_bytes,
            Way::Expanded => (1 + self.tokens.div_ceil(self.kernels.tile_tokens)) * self.kernels.panel_reach,
            #[cfg(target_arch = "x86_64")]
            Way::Tiled(..) => (1 + self.tokens.div_ceil(tiled::TOKENS)) * self.kernels.panel_reach,
        }
    }

    /// Adds the products of the tokens with `packed` to `sums`. The records and the sums go on past the last token to
    /// fill any tile. `room` holds two spans.
    #[inline]
    pub(super) fn multiply(
        &self,
        packed: Span<'_>,
        x: Records<'_>,
        sums: &mut [f32],
        room: &mut [u8],
        ahead: &mut Ahead,
    ) {
        let (&Self { simd, tokens, .. }, (panel, _rest)) = (self, room.split_at_mut(room.len() / 2));
        if let Way::Direct(Direct { one, tile }) = self.way {
            let mut first = 0;
            while first < tokens {
                let (pass, count) = if tokens - first <= LONE_TOKENS { (one, 1) } else { (tile, DIRECT_TILE) };
                pass(simd, packed, x.skip(0, first), &mut sums[first * SUMS_PITCH..], ahead);
                first += count;
            }
            return;
        }
        let records = x.span(0);
        (self.kernels.expand)(simd, packed, panel, ahead);
        let panel = Span { bytes: panel, ..packed };
        #[cfg(target_arch = "x86_64")]
        if let Way::Tiled(kernel, tiles, dtype) = &self.way {
            return kernel(tiles, panel, tiled::Pass { dtype: *dtype, records, tokens, sums, room: _rest }, ahead);
        }
        (self.kernels.multiply)(simd, panel, &records[..tokens * x.size], sums, ahead);
    }
}
