//! The ways to multiply a packed span by a block of tokens, and the choice among them.

use raddle_ir::DType;

use super::format::{DIRECT_TILE, Direct, Kernels, SUMS_PITCH, Span};
use super::prefetch::Ahead;
#[cfg(target_arch = "x86_64")]
use super::tiled;
use crate::simd::Simd;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx::Tiles;

/// Up to this many tokens, taking the weights apart for each tile costs less than storing them once.
const DIRECT_TOKENS: usize = 2 * DIRECT_TILE;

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

    /// How many times it passes over a span.
    pub(super) fn passes(&self) -> usize {
        match self.way {
            Way::Direct(_) => self.tokens.div_ceil(DIRECT_TILE),
            Way::Expanded => 1 + self.tokens.div_ceil(self.kernels.tile_tokens),
            #[cfg(target_arch = "x86_64")]
            Way::Tiled(..) => 1 + self.tokens.div_ceil(tiled::TOKENS),
        }
    }

    /// Adds the products of the tokens with `packed` to `sums`. The `records`, of `size` bytes each, and the sums go on
    /// past the last token to fill any tile. `room` holds two spans.
    #[inline]
    pub(super) fn multiply(
        &self,
        packed: Span<'_>,
        (records, size): (&[u8], usize),
        sums: &mut [f32],
        room: &mut [u8],
        ahead: &mut Ahead,
    ) {
        let (&Self { simd, tokens, .. }, (panel, _rest)) = (self, room.split_at_mut(room.len() / 2));
        if let Way::Direct(Direct { one, tile }) = self.way {
            for first in (0..tokens).step_by(DIRECT_TILE) {
                let (pass, count) = if first + 1 == tokens { (one, 1) } else { (tile, DIRECT_TILE) };
                pass(simd, packed, &records[first * size..][..count * size], &mut sums[first * SUMS_PITCH..], ahead);
            }
            return;
        }
        (self.kernels.expand)(simd, packed, panel, ahead);
        let panel = Span { bytes: panel, ..packed };
        #[cfg(target_arch = "x86_64")]
        if let Way::Tiled(kernel, tiles, dtype) = &self.way {
            return kernel(tiles, panel, tiled::Pass { dtype: *dtype, records, tokens, sums, room: _rest }, ahead);
        }
        (self.kernels.multiply)(simd, panel, &records[..tokens * size], sums, ahead);
    }
}
