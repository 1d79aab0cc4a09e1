//! One thread's product of a *band*, which is a few strips of a matrix in either layout, with a block of tokens.

use std::ops::Range;

use super::activations::Records;
use super::format::{BAND_ROWS, DIRECT_TILE, SUMS_PITCH, Span};
use super::layout::{self, FileSpan, SPAN_BYTES, strip_rows};
use super::method::Method;
use super::order::{Band, Order, Stretch};
use crate::memory::{ScratchPlan, Shared, Slots};
use crate::pool::Claim;
use crate::simd::Simd;

/// The most tokens in a block. On a Xeon, twice as many are within 10%, and a third as many lose a fifth.
const BLOCK_TOKENS: usize = 288;

/// The size of the blocks that `tokens` tokens are cut into: as good as equal, so that the threads' lanes are too,
/// and whole tiles for AMX.
pub(super) fn block_tokens(tokens: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(BLOCK_TOKENS).max(1)).next_multiple_of(16).max(1)
}

/// Cuts `strips`, of a matrix that has `rows` rows, into the rows of bands.
pub(super) fn bands<S: Simd>(strips: Range<usize>, rows: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = rows.min(strips.end * strip_rows::<S>());
    (strips.start * strip_rows::<S>()..end).step_by(BAND_ROWS).map(move |first| first..end.min(first + BAND_ROWS))
}

/// Each of the `pieces` that a claim's tasks make, with the one that is likely to follow it.
pub(super) fn with_next<T, I: Iterator<Item = T> + Clone>(
    claim: Claim,
    pieces: impl Fn(Range<usize>) -> I,
) -> impl Iterator<Item = (T, Option<T>)> {
    let own = pieces(claim.tasks);
    own.clone().zip(own.chain(pieces(claim.next)).skip(1).map(Some).chain(std::iter::once_with(|| None)))
}

/// The products of a band with each token of a block.
pub(super) struct Products<'a> {
    sums: &'a mut [f32],
    wanted: Range<usize>,
}

impl Products<'_> {
    /// Each token's products.
    #[inline(always)]
    pub(super) fn tokens(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.sums.chunks_exact_mut(SUMS_PITCH).map(|sums| &mut sums[self.wanted.clone()])
    }
}

/// Where each thread's working memory is.
pub(super) struct Benches {
    panels: Slots,
    sums: Slots,
}

impl Benches {
    /// Reserves room for each thread to hold `products` sets of products, for blocks out of `tokens` tokens.
    pub(super) fn reserve(plan: &mut ScratchPlan, threads: usize, tokens: usize, products: usize) -> Self {
        Self {
            panels: plan.reserve::<u8>(threads, 3 * SPAN_BYTES),
            sums: plan.reserve::<f32>(
                threads,
                products * tokens.min(BLOCK_TOKENS).next_multiple_of(DIRECT_TILE) * SUMS_PITCH,
            ),
        }
    }

    /// One thread's bench, and its room for products.
    ///
    /// # Safety
    /// `scratch` is alive, and no other thread has this worker while the results are in use.
    pub(super) unsafe fn take<'a, S>(&self, simd: S, scratch: Shared, worker: usize) -> (Bench<'a, S>, &'a mut [f32]) {
        // SAFETY: the caller's promise, and the slots are distinct.
        let (panels, sums) =
            unsafe { (scratch.get_mut(self.panels.one(worker)), scratch.get_mut(self.sums.one(worker))) };
        let (packed, room) = panels.split_at_mut(SPAN_BYTES);
        (Bench { simd, packed, room, fetched: &[] }, sums)
    }
}

/// What one thread multiplies with.
pub(super) struct Bench<'a, S> {
    simd: S,
    packed: &'a mut [u8],
    room: &'a mut [u8],
    /// The start of the band that was announced as the next, as far as it has been prefetched.
    fetched: &'a [u8],
}

impl<'a, S: Simd> Bench<'a, S> {
    /// Multiplies `band` by `x`, into `room`. Meanwhile it begins to fetch `next`.
    pub(super) fn multiply<'r>(
        &mut self,
        band: Band<'a>,
        next: Option<Band<'a>>,
        x: Records<'_>,
        room: &'r mut [f32],
    ) -> Products<'r> {
        let (simd, height) = (self.simd, strip_rows::<S>());
        let strips = band.strips::<S>();
        let sums = &mut room[..x.tokens.next_multiple_of(DIRECT_TILE) * SUMS_PITCH];
        sums.chunks_exact_mut(SUMS_PITCH).for_each(|sums| sums[..strips * height].fill(0.0));

        // SAFETY: it is dropped before this returns, and nothing that is called here chooses another.
        let method = unsafe { Method::choose(simd, band.dtype, x.tokens) };
        let mut order = Order::new(band, next, &method, x.tokens);
        self.fetched = order.begin(simd, self.fetched);
        while let Some(Stretch { strip, span, cols, start, home }) = order.advance::<S>() {
            let mut ahead = order.later(simd, start, home.clone());
            let packed = match band.pitch {
                None => &band.bytes[start..][home],
                Some(pitch) => {
                    let (rows, packed) = (&band.bytes[start + home.start / height..], &mut self.packed[..home.len()]);
                    layout::pack(simd, band.dtype, FileSpan { rows, pitch }, packed, self.room, &mut ahead);
                    packed
                }
            };
            let (packed, sums) = (Span { bytes: packed, cols }, &mut sums[strip * height..]);
            method.multiply(packed, x.skip(span, 0), sums, self.room, &mut ahead);
        }
        Products { sums: &mut sums[..x.tokens * SUMS_PITCH], wanted: band.skipped..band.skipped + band.rows }
    }
}
