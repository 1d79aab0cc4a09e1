//! One block of every row of a strip, in its two forms, derived from the description of its format.
//!
//! Packed, it is each row's `d`, each row's `dmin`, the [`Planes`] of the groups' scales and minimums, and those of the
//! codes. Expanded, it is a line for each of the values that a kernel asks for.

use std::marker::PhantomData;

use raddle_quant::{BlockFormat, Fields, MAX_BLOCK_LEN, Scaling};

use super::format::{FileSpan, PREFETCH_BYTES, VECTORS, strip_rows};
use super::planes::{Planes, offset};
use crate::memory::LINE;
use crate::simd::{MAX_LANES, Simd};

/// A block format that is known when compiling.
pub(super) trait Blocks {
    const FORMAT: &'static BlockFormat;
    const GROUPS: usize = Self::FORMAT.groups();
    /// Pairs of minimums in a block.
    const MIN_PAIRS: usize =
        if matches!(Self::FORMAT.scaling(), Scaling::GroupsWithMins) { Self::GROUPS / 2 } else { 0 };
    /// Whether groups have scales of their own.
    const SCALED: bool = !matches!(Self::FORMAT.scaling(), Scaling::Block);
    /// How many of `d` and `dmin` there are.
    const HALVES: usize = if Self::MIN_PAIRS > 0 { 2 } else { 1 };
    /// The scales, then the minimums.
    const FACTORS: Planes = match Self::FORMAT.scaling() {
        Scaling::Block | Scaling::BlockWithOffset => Planes { quads: 0, bits: 8 },
        Scaling::Groups => Planes { quads: Self::GROUPS / 4, bits: 8 },
        Scaling::GroupsWithMins => Planes { quads: Self::GROUPS / 2, bits: 6 },
    };
    const CODES: Planes = Planes { quads: Self::FORMAT.len / 4, bits: Self::FORMAT.codes.bits() as usize };
}

/// The groups whose minimums share a lane in [`Block::min_pair`]: the even or the odd bytes of a quad.
pub(super) const fn paired_groups(pair: usize) -> [usize; 2] {
    let first = pair / 2 * 4 + pair % 2;
    [first, first + 2]
}

/// What a kernel reads from a block. Each answer has a lane for each row in one of the strip's vectors.
pub(super) trait Block<'a, S: Simd>: Copy {
    /// Block `index` of a span.
    fn at(simd: S, span: &'a [u8], index: usize) -> Self;
    /// `d` for 0 and `dmin` for 1.
    fn half(&self, simd: S, which: usize, vector: usize) -> S::Floats;
    /// A group's [`Simd::multiplier`].
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints;
    /// The minimums of the [`paired_groups`], as `i16`.
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints;
    fn codes(&self, simd: S, quad: usize, vector: usize) -> S::Ints;
    /// Called as each group is begun.
    #[inline(always)]
    fn prefetch(&self, _simd: S, _group: usize) {}
}

/// A block in the home layout.
pub(super) struct Packed<'a, S: Simd, B> {
    bytes: &'a [u8],
    factors: [[S::Ints; VECTORS]; 4],
    format: PhantomData<B>,
}

impl<S: Simd, B> Clone for Packed<'_, S, B> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<S: Simd, B> Copy for Packed<'_, S, B> {}

impl<S: Simd, B: Blocks> Packed<'_, S, B> {
    const FACTORS_AT: usize = B::HALVES * 2 * strip_rows::<S>();
    const CODES_AT: usize = Self::FACTORS_AT + offset::<S>(B::FACTORS.lines(), 0);
    pub(super) const BYTES: usize = {
        let bytes = Self::CODES_AT + offset::<S>(B::CODES.lines(), 0);
        assert!(bytes == strip_rows::<S>() * B::FORMAT.bytes, "packing must keep a block's size");
        bytes
    };

    /// Packs the blocks of one span.
    #[inline(always)]
    pub(super) fn write(simd: S, source: &FileSpan<'_>, span: &mut [u8]) {
        let (format, mut fields) = (B::FORMAT, Fields::default());
        let mut codes = [[0; MAX_BLOCK_LEN]; MAX_LANES];
        let mut factors = [[[0; 4]; MAX_LANES]; 4];
        const { assert!(!B::SCALED || B::FORMAT.len == MAX_BLOCK_LEN, "there is room for one block's factors") };
        for vector in 0..VECTORS {
            for (lane, codes) in codes[..S::LANES].iter_mut().enumerate() {
                let row = vector * S::LANES + lane;
                let blocks = source.row(simd, row).chunks_exact(format.bytes).zip(span.chunks_exact_mut(Self::BYTES));
                for ((source, block), codes) in blocks.zip(codes.chunks_exact_mut(format.len)) {
                    format.unpack(source, &mut fields);
                    codes.copy_from_slice(&fields.codes[..format.len]);
                    for (which, half) in [fields.d, fields.dmin][..B::HALVES].iter().enumerate() {
                        block[2 * (which * strip_rows::<S>() + row)..][..2].copy_from_slice(&half.to_le_bytes());
                    }
                    let scales: &[[u8; 4]] = bytemuck::cast_slice(&fields.scales);
                    for (quad, factors) in factors[..B::FACTORS.quads].iter_mut().enumerate() {
                        let min = quad.checked_sub(B::GROUPS / 4);
                        factors[lane] = min.map_or(scales[quad], |quad| fields.mins.as_chunks().0[quad]);
                    }
                }
            }
            let mut quads = [simd.splat_int(0); MAX_BLOCK_LEN / 4];
            for (quad, factors) in quads.iter_mut().zip(&factors) {
                *quad = simd.load_ints(factors.as_flattened());
            }
            B::FACTORS.write(simd, &quads, vector, &mut span[Self::FACTORS_AT..]);
            for (index, square) in quads.chunks_exact_mut(S::LANES).enumerate() {
                transpose(simd, &codes, 4 * S::LANES * index, square);
            }
            for (quads, block) in quads.chunks_exact(B::CODES.quads).zip(span.chunks_exact_mut(Self::BYTES)) {
                B::CODES.write(simd, quads, vector, &mut block[Self::CODES_AT..]);
            }
        }
    }

    /// Takes one row's fields back out of a block.
    pub(super) fn read_row(block: &[u8], row: usize, fields: &mut Fields) {
        for (which, half) in [&mut fields.d, &mut fields.dmin].into_iter().take(B::HALVES).enumerate() {
            *half = u16::from_le_bytes(block.as_chunks().0[which * strip_rows::<S>() + row]);
        }
        if B::SCALED {
            let mut factors = [0; 32];
            B::FACTORS.read_row::<S>(&block[Self::FACTORS_AT..], row, &mut factors);
            fields.scales[..B::GROUPS].copy_from_slice(bytemuck::cast_slice(&factors[..B::GROUPS]));
            fields.mins[..B::GROUPS].copy_from_slice(&factors[B::GROUPS..][..B::GROUPS]);
        }
        B::CODES.read_row::<S>(&block[Self::CODES_AT..], row, &mut fields.codes);
    }
}

impl<'a, S: Simd, B: Blocks> Block<'a, S> for Packed<'a, S, B> {
    #[inline(always)]
    fn at(simd: S, span: &'a [u8], index: usize) -> Self {
        let bytes = &span[index * Self::BYTES..][..Self::BYTES];
        let mut factors = [[simd.splat_int(0); VECTORS]; 4];
        for (quad, vectors) in factors[..B::FACTORS.quads].iter_mut().enumerate() {
            for (vector, factors) in vectors.iter_mut().enumerate() {
                *factors = B::FACTORS.read(simd, &bytes[Self::FACTORS_AT..], quad, vector);
            }
        }
        Self { bytes, factors, format: PhantomData }
    }

    #[inline(always)]
    fn half(&self, simd: S, which: usize, vector: usize) -> S::Floats {
        simd.load_f16(&self.bytes[2 * (which * VECTORS + vector) * S::LANES..])
    }

    #[inline(always)]
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints {
        let on_top = simd.shift_left(self.factors[group / 4][vector], 24 - group % 4 * 8);
        simd.multiplier(B::FORMAT, simd.shift_right(on_top, 24))
    }

    #[inline(always)]
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints {
        let quad = self.factors[B::GROUPS / 4 + pair / 2][vector];
        simd.and(simd.shift_right(quad, pair % 2 * 8), simd.splat_int(0x00ff_00ff))
    }

    #[inline(always)]
    fn codes(&self, simd: S, quad: usize, vector: usize) -> S::Ints {
        B::CODES.read(simd, &self.bytes[Self::CODES_AT..], quad, vector)
    }

    #[inline(always)]
    fn prefetch(&self, simd: S, group: usize) {
        let share = Self::BYTES / B::GROUPS;
        for line in 0..share.div_ceil(LINE) {
            simd.prefetch(self.bytes.as_ptr().wrapping_add(PREFETCH_BYTES + group * share + line * LINE));
        }
    }
}

/// Sets lane `i` of vector `j` of `square` to quad `j`, counting from byte `first`, of row `i`.
#[inline(always)]
fn transpose<S: Simd>(simd: S, rows: &[[u8; MAX_BLOCK_LEN]; MAX_LANES], first: usize, square: &mut [S::Ints]) {
    let mut vectors = [simd.splat_int(0); MAX_LANES];
    for (vector, row) in vectors[..S::LANES].iter_mut().zip(rows) {
        *vector = simd.load_ints(&row[first..]);
    }
    // Each perfect shuffle moves one bit of the row's number into the lane's.
    for _ in 0..S::LANES.ilog2() {
        let before = vectors;
        for index in 0..S::LANES / 2 {
            [vectors[2 * index], vectors[2 * index + 1]] = simd.zip(before[index], before[index + S::LANES / 2]);
        }
    }
    square.copy_from_slice(&vectors[..S::LANES]);
}

/// A block that has been taken apart.
pub(super) struct Expanded<'a, S, B> {
    bytes: &'a [u8],
    format: PhantomData<(S, B)>,
}

impl<S, B> Clone for Expanded<'_, S, B> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<S, B> Copy for Expanded<'_, S, B> {}

impl<S: Simd, B: Blocks> Expanded<'_, S, B> {
    const MULTIPLIERS_AT: usize = B::HALVES;
    const MINS_AT: usize = Self::MULTIPLIERS_AT + if B::SCALED { B::GROUPS } else { 0 };
    const CODES_AT: usize = Self::MINS_AT + B::MIN_PAIRS;
    pub(super) const BYTES: usize = offset::<S>(Self::CODES_AT + B::CODES.quads, 0);

    /// Writes the expanded form of `packed`.
    #[inline(always)]
    pub(super) fn write(simd: S, packed: &Packed<'_, S, B>, block: &mut [u8]) {
        let (block, quads) = (&mut block[..Self::BYTES], B::FORMAT.group_len / 4);
        for vector in 0..VECTORS {
            for which in 0..B::HALVES {
                simd.store_ints(simd.bits(packed.half(simd, which, vector)), &mut block[offset::<S>(which, vector)..]);
            }
            for pair in 0..B::MIN_PAIRS {
                simd.store_ints(
                    packed.min_pair(simd, pair, vector),
                    &mut block[offset::<S>(Self::MINS_AT + pair, vector)..],
                );
            }
        }
        for group in 0..B::GROUPS {
            packed.prefetch(simd, group);
            for vector in 0..VECTORS {
                if B::SCALED {
                    let at = offset::<S>(Self::MULTIPLIERS_AT + group, vector);
                    simd.store_ints(packed.multiplier(simd, group, vector), &mut block[at..]);
                }
                for step in 0..quads {
                    let quad = group * quads + step;
                    simd.store_ints(
                        packed.codes(simd, quad, vector),
                        &mut block[offset::<S>(Self::CODES_AT + quad, vector)..],
                    );
                }
            }
        }
    }
}

impl<'a, S: Simd, B: Blocks> Block<'a, S> for Expanded<'a, S, B> {
    #[inline(always)]
    fn at(_simd: S, span: &'a [u8], index: usize) -> Self {
        Self { bytes: &span[index * Self::BYTES..][..Self::BYTES], format: PhantomData }
    }

    #[inline(always)]
    fn half(&self, simd: S, which: usize, vector: usize) -> S::Floats {
        simd.with_bits(simd.load_ints(&self.bytes[offset::<S>(which, vector)..]))
    }

    #[inline(always)]
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints {
        simd.load_ints(&self.bytes[offset::<S>(Self::MULTIPLIERS_AT + group, vector)..])
    }

    #[inline(always)]
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints {
        simd.load_ints(&self.bytes[offset::<S>(Self::MINS_AT + pair, vector)..])
    }

    #[inline(always)]
    fn codes(&self, simd: S, quad: usize, vector: usize) -> S::Ints {
        simd.load_ints(&self.bytes[offset::<S>(Self::CODES_AT + quad, vector)..])
    }
}
