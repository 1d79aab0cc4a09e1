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
        #[cfg(target_arch = "x86_64")]
        if let Some((unit, kernel)) = simd.matrix_unit().zip(kernels.on_tiles)
            && tokens >= kernel.fewest_tokens
        {
            // SAFETY: the caller's promise.
            let way = Way::Tiled(kernel, unsafe { Tiles::new(unit, kernel.depth) }, dtype);
            return Self { simd, kernels, tokens, way };
        }
        let way = kernels.direct.filter(|_| tokens <= DIRECT_TOKENS).map_or(Way::Expanded, Way::Direct);
        Self { simd, kernels, tokens, way }
    }

    /// Whether it makes a single pass, which can then go through any number of spans.
    pub(super) fn streams(&self) -> bool {
        matches!(self.way, Way::Direct(_)) && direct_passes(self.tokens) == 1
    }

    /// The bytes that all its passes over a span have the prefetches for.
    pub(super) fn reach(&self) -> usize {
        match self.way {
            Way::Direct(direct) => direct_passes(self.tokens) * direct.reach,
            Way::Expanded => (1 + self.tokens.div_ceil(self.kernels.tile_tokens)) * self.kernels.panel_reach,
            #[cfg(target_arch = "x86_64")]
            Way::Tiled(kernel, ..) => kernel.reach(self.tokens),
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
        let &Self { simd, tokens, kernels: Kernels { expand, multiply, .. }, .. } = self;
        match &self.way {
            Way::Direct(direct) => {
                let mut first = 0;
                while first < tokens {
                    let (pass, count) =
                        if tokens - first <= LONE_TOKENS { (direct.one, 1) } else { (direct.tile, DIRECT_TILE) };
                    pass(simd, packed, x.skip(0, first), &mut sums[first * SUMS_PITCH..], ahead);
                    first += count;
                }
            }
            Way::Expanded => {
                expand(simd, packed, room, ahead);
                multiply(simd, Span { bytes: room, ..packed }, &x.span(0)[..tokens * x.size], sums, ahead);
            }
            #[cfg(target_arch = "x86_64")]
            Way::Tiled(kernel, tiles, dtype) => {
                let expand = &|panel: &mut [u8], ahead: &mut Ahead| expand(simd, packed, panel, ahead);
                let pass = tiled::Pass { dtype: *dtype, packed, expand, records: x.span(0), tokens, sums, room };
                (kernel.multiply)(tiles, pass, ahead);
            }
        }
    }
}

/// What makes the record of one span of one token, for any method on a matrix of type `dtype`.
pub(super) fn preparer<S: Simd>(simd: S, dtype: DType) -> impl Fn(&[f32], &mut [u8]) {
    let kernels = Kernels::<S>::of(dtype);
    move |x, record| {
        #[cfg(target_arch = "x86_64")]
        if let Some((unit, prepare)) = simd.matrix_unit().zip(kernels.on_tiles.and_then(|kernel| kernel.prepare)) {
            return prepare(unit.simd, x, record);
        }
        (kernels.prepare)(simd, dtype, x, record);
    }
}
