//! One block of every row of a strip, in its two forms, derived from the description of its format.
//!
//! Packed, it is as the [layout](super::layout) has it. Expanded, it is a line for each value that a kernel asks for.

use std::marker::PhantomData;

use raddle_quant::{Encoding, Factor, Field, Part, Place};

use super::layout::{VECTORS, is_regrouped, offset, strip_rows, words};
use super::prefetch::PANEL_PASSES;
use super::shape::{Blocks, Shape, table};
use crate::memory::LINE;
use crate::simd::{Codes, MAX_LANES, Simd};

/// No format has more bits for each element.
pub(super) const MOST_BITS: usize = 9;

/// A one in each byte of a lane.
const ONES: u32 = 0x0101_0101;

/// Adding this to a float leaves the nearest integer in the low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Repeats `$body` for each `$step` below `$steps`, a constant of at most 8. Shifts and offsets must be constants in
/// each copy, and the compiler will not unroll a loop this large.
macro_rules! unroll {
    ($step:ident < $steps:expr, $body:block) => {
        unroll!($step < $steps, $body, 0 1 2 3 4 5 6 7)
    };
    ($step:ident < $steps:expr, $body:block, $($value:literal)*) => {
        const { assert!($steps <= 8) };
        $(if const { $value < $steps } {
            let $step: usize = $value;
            $body
        })*
    };
}
pub(super) use unroll;

/// The groups whose minimums share a lane in [`Block::min_pair`]: the even or the odd bytes of a quad.
pub(super) const fn paired_groups(pair: usize) -> [usize; 2] {
    let first = pair / 2 * 4 + pair % 2;
    [first, first + 2]
}

/// What scales the products of a block. Each answer has a lane for each row in one of the strip's vectors.
pub(super) trait Factors<S: Simd> {
    /// `d` for 0, and the offset's factor for 1.
    fn factor(&self, simd: S, which: usize, vector: usize) -> S::Floats;
    /// The minimums of the [`paired_groups`], as `i16`.
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints;
}

/// What a kernel reads from a block.
pub(super) trait Block<'a, S: Simd>: Factors<S> {
    /// The prefetches that a pass issues for each group.
    const FETCHES: usize;
    /// Whether its numbers must first be taken out of their bits.
    const IS_PACKED: bool;

    /// Block `index` of a span.
    fn at(simd: S, span: &'a [u8], index: usize) -> Self;
    /// A group's [`Simd::multiplier`].
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints;
    /// Quad `step` of a group's codes.
    fn codes(&self, simd: S, group: usize, step: usize, vector: usize) -> S::Ints;
    /// Their [`Simd::magnitudes`].
    #[inline(always)]
    fn magnitudes(&self, simd: S, codes: S::Ints, _group: usize, _step: usize, _vector: usize) -> S::Ints {
        simd.magnitudes(codes)
    }
}

/// A block in the home layout.
pub(super) struct Packed<'a, S: Simd, B> {
    bytes: &'a [u8],
    /// The scales and the minimums, four in each lane.
    scales: [[S::Ints; VECTORS]; 4],
    mins: [[S::Ints; VECTORS]; 4],
    format: PhantomData<B>,
}

impl<S: Simd, B: Blocks> Packed<'_, S, B> {
    const BYTES: usize = strip_rows::<S>() * B::FORMAT.bytes;

    /// The word that holds a byte of the block, and the byte's lowest bit in it.
    #[inline(always)]
    fn word(&self, simd: S, byte: usize, vector: usize) -> (S::Ints, usize) {
        let byte = byte - const { words(B::FORMAT).start };
        (simd.load_ints(&self.bytes[offset::<S>(byte / 4, vector)..]), byte % 4 * 8)
    }

    /// What `part` holds at `place`, moved to where it belongs in each byte that has a one in `ones`.
    #[inline(always)]
    fn bits(&self, simd: S, part: &Part, Place { byte, bit }: Place, ones: u32, vector: usize) -> S::Ints {
        let (word, first) = self.word(simd, byte, vector);
        let bits = simd
            .and(simd.shift_right(word, first + bit as usize), simd.splat_int((u32::from(part.mask()) * ones) as i32));
        simd.shift_left(bits, part.shift as usize)
    }

    /// Four of the scales or minimums, unsigned.
    #[inline(always)]
    fn gather(&self, simd: S, field: &Field, quad: usize, vector: usize) -> S::Ints {
        let mut whole = simd.splat_int(0);
        for part in field.parts {
            if !part.numbers.contains(&(4 * quad)) {
            } else if part.run.is_multiple_of(4) {
                whole = simd.or(whole, self.bits(simd, part, part.place(4 * quad), ONES, vector));
            } else {
                for byte in 0..4 {
                    let bits = self.bits(simd, part, part.place(4 * quad + byte), 1, vector);
                    whole = simd.or(whole, simd.shift_left(bits, 8 * byte));
                }
            }
        }
        unsigned(simd, field, whole)
    }
}

/// Flips the top bits of signed numbers, as [`Field::zero`] expects.
#[inline(always)]
fn unsigned<S: Simd>(simd: S, field: &Field, quad: S::Ints) -> S::Ints {
    if matches!(field.encoding, Encoding::Signed) { simd.xor(quad, simd.splat_int((0x80 * ONES) as i32)) } else { quad }
}

impl<S: Simd, B: Blocks> Factors<S> for Packed<'_, S, B> {
    #[inline(always)]
    fn factor(&self, simd: S, which: usize, vector: usize) -> S::Floats {
        let factor = if which == 0 { B::FORMAT.d } else { B::FORMAT.offset.factor().unwrap_or(B::FORMAT.d) };
        let loose = &self.bytes[strip_rows::<S>() * words(B::FORMAT).len()..];
        match factor {
            Factor::Half(at) if words(B::FORMAT).contains(&at) => {
                let ((word, first), mut halves) = (self.word(simd, at, vector), [0; 2 * MAX_LANES]);
                simd.store_halves(simd.shift_right(word, first), &mut halves);
                simd.load_f16(&halves)
            }
            Factor::Half(_) => simd.load_f16(&loose[2 * vector * S::LANES..]),
            Factor::Exponent(_) => {
                let bytes = simd.bits(simd.add(simd.load_i8(&loose[vector * S::LANES..]), simd.splat(ROUNDER)));
                let exponent = simd.and(bytes, simd.splat_int(0xff));
                // The two smallest are denormal, and only there is the second of these the larger.
                let normal = simd.shift_left(simd.add_ints(exponent, simd.splat_int(-1)), 23);
                let denormal = simd.shift_left(simd.add_ints(exponent, simd.splat_int(1)), 21);
                simd.with_bits(simd.max_ints(normal, denormal))
            }
        }
    }

    #[inline(always)]
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints {
        simd.and(simd.shift_right(self.mins[pair / 2][vector], pair % 2 * 8), simd.splat_int(0x00ff_00ff))
    }
}

impl<'a, S: Simd, B: Blocks> Block<'a, S> for Packed<'a, S, B> {
    const FETCHES: usize = Self::BYTES.div_ceil(B::GROUPS * LINE);
    const IS_PACKED: bool = true;

    #[inline(always)]
    fn at(simd: S, span: &'a [u8], index: usize) -> Self {
        let none = [[simd.splat_int(0); VECTORS]; 4];
        let bytes = &span[index * Self::BYTES..][..Self::BYTES];
        let mut block = Self { bytes, scales: none, mins: none, format: PhantomData };
        for vector in 0..VECTORS {
            unroll!(quad < B::GROUPS / 4, {
                if let Some(scales) = const { &B::FORMAT.scales } {
                    block.scales[quad][vector] = block.gather(simd, scales, quad, vector);
                }
                if let Some(mins) = const { B::FORMAT.offset.mins() } {
                    block.mins[quad][vector] = block.gather(simd, mins, quad, vector);
                }
            });
        }
        block
    }

    #[inline(always)]
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints {
        let zero = const { if let Some(scales) = &B::FORMAT.scales { scales.zero() as i32 } else { 0 } };
        let scale = simd.and(simd.shift_right(self.scales[group / 4][vector], group % 4 * 8), simd.splat_int(0xff));
        simd.multiplier(const { Shape::of::<S>(B::FORMAT).range }, simd.add_ints(scale, simd.splat_int(-zero)))
    }

    #[inline(always)]
    fn codes(&self, simd: S, group: usize, step: usize, vector: usize) -> S::Ints {
        let mut whole = simd.splat_int(0);
        unroll!(index < B::FORMAT.codes.parts.len(), {
            let part = &B::FORMAT.codes.parts[index];
            // A group lies within one run or covers whole bytes, so its place and the step's add up. That leaves
            // the group's arithmetic to be done once.
            let (first, start) = (part.place(group * B::FORMAT.group_len), part.start);
            let own = if is_regrouped(part) { Place { bit: step as u32, ..start } } else { part.place(4 * step) };
            let place = Place { byte: first.byte + (own.byte - start.byte), bit: first.bit + (own.bit - start.bit) };
            whole = simd.or(whole, self.bits(simd, part, place, ONES, vector));
        });
        match const { &table::<S>(B::FORMAT) } {
            Some(table) => simd.look_up(table, whole),
            None if const { Shape::of::<S>(B::FORMAT).range } == Codes::Signed => whole,
            None => unsigned(simd, &B::FORMAT.codes, whole),
        }
    }
}

/// A block that has been taken apart.
pub(super) struct Expanded<'a, S, B> {
    bytes: &'a [u8],
    format: PhantomData<(S, B)>,
}

impl<S: Simd, B: Blocks> Expanded<'_, S, B> {
    const MULTIPLIERS_AT: usize = B::FACTORS;
    const MINS_AT: usize = Self::MULTIPLIERS_AT + if B::SCALED { B::GROUPS } else { 0 };
    const CODES_AT: usize = Self::MINS_AT + B::MIN_PAIRS;
    const STEPS: usize = B::FORMAT.group_len / 4;
    /// Reading them back, in place of finding them for each tile, is 5% faster on Zen 5.
    const HAS_MAGNITUDES: bool = S::NEEDS_MAGNITUDES && matches!(Shape::of::<S>(B::FORMAT).range, Codes::Signed);
    const MAGNITUDES_AT: usize = Self::CODES_AT + if Self::HAS_MAGNITUDES { B::QUADS } else { 0 };
    pub(super) const BYTES: usize = offset::<S>(Self::MAGNITUDES_AT + B::QUADS, 0);

    /// Writes what `packed` has for the block as a whole.
    #[inline(always)]
    pub(super) fn write_head(simd: S, packed: &Packed<'_, S, B>, block: &mut [u8]) {
        for vector in 0..VECTORS {
            for which in 0..B::FACTORS {
                simd.store_ints(
                    simd.bits(packed.factor(simd, which, vector)),
                    &mut block[offset::<S>(which, vector)..],
                );
            }
            for pair in 0..B::MIN_PAIRS {
                let at = offset::<S>(Self::MINS_AT + pair, vector);
                simd.store_ints(packed.min_pair(simd, pair, vector), &mut block[at..]);
            }
        }
    }

    /// Writes what `packed` has for one group.
    #[inline(always)]
    pub(super) fn write_group(simd: S, packed: &Packed<'_, S, B>, group: usize, block: &mut [u8]) {
        for vector in 0..VECTORS {
            if B::SCALED {
                let at = offset::<S>(Self::MULTIPLIERS_AT + group, vector);
                simd.store_ints(packed.multiplier(simd, group, vector), &mut block[at..]);
            }
            for step in 0..Self::STEPS {
                let (quad, codes) = (group * Self::STEPS + step, packed.codes(simd, group, step, vector));
                simd.store_ints(codes, &mut block[offset::<S>(Self::CODES_AT + quad, vector)..]);
                if Self::HAS_MAGNITUDES {
                    simd.store_ints(
                        simd.magnitudes(codes),
                        &mut block[offset::<S>(Self::MAGNITUDES_AT + quad, vector)..],
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn line(&self, simd: S, line: usize, vector: usize) -> S::Ints {
        simd.load_ints(&self.bytes[offset::<S>(line, vector)..])
    }
}

impl<S: Simd, B: Blocks> Factors<S> for Expanded<'_, S, B> {
    #[inline(always)]
    fn factor(&self, simd: S, which: usize, vector: usize) -> S::Floats {
        simd.with_bits(self.line(simd, which, vector))
    }

    #[inline(always)]
    fn min_pair(&self, simd: S, pair: usize, vector: usize) -> S::Ints {
        self.line(simd, Self::MINS_AT + pair, vector)
    }
}

impl<'a, S: Simd, B: Blocks> Block<'a, S> for Expanded<'a, S, B> {
    const FETCHES: usize = (strip_rows::<S>() * B::FORMAT.group_len * MOST_BITS / 8).div_ceil(PANEL_PASSES * LINE);
    const IS_PACKED: bool = false;

    #[inline(always)]
    fn at(_simd: S, span: &'a [u8], index: usize) -> Self {
        Self { bytes: &span[index * Self::BYTES..][..Self::BYTES], format: PhantomData }
    }

    #[inline(always)]
    fn multiplier(&self, simd: S, group: usize, vector: usize) -> S::Ints {
        self.line(simd, Self::MULTIPLIERS_AT + group, vector)
    }

    #[inline(always)]
    fn codes(&self, simd: S, group: usize, step: usize, vector: usize) -> S::Ints {
        self.line(simd, Self::CODES_AT + group * Self::STEPS + step, vector)
    }

    #[inline(always)]
    fn magnitudes(&self, simd: S, _codes: S::Ints, group: usize, step: usize, vector: usize) -> S::Ints {
        self.line(simd, Self::MAGNITUDES_AT + group * Self::STEPS + step, vector)
    }
}
