//! Matrices of `bf16` on tiles, which sum in `f32`.
//!
//! One `bf16` has too few bits for an activation, so each is the sum of two, in two rows of a tile. The tiles round in
//! their own way, so they take any number of tokens, even one. That rules out `f16` weights: as two `bf16` each, they
//! make a Xeon's prompts a third faster, but its generation a third slower.

use half::bf16;
use raddle_ir::DType;

use super::super::float::Float;
use super::super::format::{SUMS_PITCH, Span};
use super::super::layout::{offset, span_cols, strip_rows};
use super::super::prefetch::{Ahead, fetching};
use super::{Kernel, Pass, Tiled, Units, sweep};
use crate::math::{Element, load_some};
use crate::memory::LINE;
use crate::simd::amx::{DEPTH, Elements, TILE_ROWS, TileSums, Tiles};
use crate::simd::{Avx512, Simd, vectorized};

const SPAN: usize = span_cols(DType::BF16);

/// Columns that are multiplied at a time.
const STEP_COLS: usize = DEPTH / size_of::<bf16>();

/// Two tiles of tokens, which have two rows each.
const TOKENS: usize = TILE_ROWS;

/// Bytes in each of the two rows that make a record.
const ROW_BYTES: usize = SPAN * size_of::<bf16>();

/// The weights of a span: a line of two vectors for each two columns.
const WEIGHT_BYTES: usize = offset::<Avx512>(SPAN / 2, 0);

/// Even one tile of tokens has the prefetches for a whole span.
const FETCHES: usize = WEIGHT_BYTES / LINE;

impl<E> Tiled for Float<E> {}

/// The kernel for `bf16`, which its twins do not share.
pub(in super::super) const BF16: Kernel = Kernel {
    depth: DEPTH,
    fewest_tokens: 0,
    tokens: TOKENS,
    first_reach: 0,
    fetches: FETCHES,
    prepare: Some(prepare),
    multiply,
};

/// Writes the leading part of each activation, and then what is left of it, rounded. Zeros fill the span.
fn prepare(simd: Avx512, x: &[f32], record: &mut [u8]) {
    vectorized!(simd, {
        for first in (0..SPAN).step_by(Avx512::LANES) {
            let x = load_some(simd, x.get(first..).unwrap_or_default());
            let leading = simd.with_bits(simd.and(simd.bits(x), simd.splat_int(-1 << 16)));
            // Half of the last place is added, since the shift truncates.
            let rest = simd.add_ints(simd.bits(simd.sub(x, leading)), simd.splat_int(1 << 15));
            simd.store_halves(simd.shift_right(simd.bits(x), 16), &mut record[2 * first..]);
            simd.store_halves(simd.shift_right(rest, 16), &mut record[ROW_BYTES + 2 * first..]);
        }
    });
}

fn multiply(tiles: &Tiles, pass: Pass<'_>, ahead: &mut Ahead) {
    let (simd, Pass { packed, records, tokens, sums, room, .. }) = (tiles.simd(), pass);
    let (weights, cols) = (whole_steps(packed, room), packed.cols);
    fetching!(simd, ahead, {
        let units = FloatUnits { weights, cols, records, tokens, sums, ahead };
        sweep(tiles, tokens.div_ceil(TOKENS), units);
    });
}

/// The span in whole steps. If the matrix ends within one, that is a copy in `room`, filled with zeros.
fn whole_steps<'a>(Span { bytes, cols }: Span<'a>, room: &'a mut [u8]) -> &'a [u8] {
    if cols.is_multiple_of(STEP_COLS) {
        return bytes;
    }
    let (pairs, odd) = bytes.split_at(offset::<Avx512>(cols / 2, 0));
    let (copy, rest) = room[..WEIGHT_BYTES].split_at_mut(pairs.len());
    copy.copy_from_slice(pairs);
    rest.fill(0);
    rest.chunks_exact_mut(4).zip(odd.chunks_exact(2)).for_each(|(pair, half)| pair[..2].copy_from_slice(half));
    room
}

/// A unit is some tokens times the whole span.
struct FloatUnits<'a> {
    weights: &'a [u8],
    cols: usize,
    records: &'a [u8],
    tokens: usize,
    sums: &'a mut [f32],
    ahead: &'a mut Ahead,
}

impl Units for FloatUnits<'_> {
    const STEPS: usize = SPAN / STEP_COLS;

    #[inline(always)]
    fn issue(&mut self, tiles: &Tiles, unit: usize, step: usize) {
        if step * STEP_COLS < self.cols {
            let x = &self.records[unit * TOKENS * 2 * ROW_BYTES + step * DEPTH..];
            let weights = &self.weights[offset::<Avx512>(step * STEP_COLS / 2, 0)..];
            tiles.multiply(Elements::Bf16, (x, ROW_BYTES), self.rows(unit), weights);
        }
        self.ahead.fetch(tiles.simd(), FETCHES / Self::STEPS);
    }

    #[inline(always)]
    fn rows(&self, unit: usize) -> usize {
        2 * TOKENS.min(self.tokens - unit * TOKENS)
    }

    #[inline(always)]
    fn settle(&mut self, simd: Avx512, unit: usize, step: usize, products: &TileSums) {
        let share = TOKENS / Self::STEPS;
        for token in step * share..((step + 1) * share).min(self.rows(unit) / 2) {
            let sums = &mut self.sums[(unit * TOKENS + token) * SUMS_PITCH..][..strip_rows::<Avx512>()];
            // The next unit is under way, so this is for the one after it.
            let later = self.records.as_ptr().wrapping_add(((unit + 2) * TOKENS + token) * 2 * ROW_BYTES);
            (0..2 * ROW_BYTES).step_by(LINE).for_each(|at| simd.prefetch(later.wrapping_add(at)));
            let (leading, rest) = (&products.0[2 * token], &products.0[2 * token + 1]);
            for (vector, sum) in sums.chunks_exact_mut(Avx512::LANES).enumerate() {
                let product = simd.add(f32::load(simd, &leading[vector]), f32::load(simd, &rest[vector]));
                simd.store(simd.add(simd.load(sum), product), sum);
            }
        }
    }
}
