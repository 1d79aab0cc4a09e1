//! A block format as the arithmetic sees it, once the bits have been gathered.

use raddle_quant::{BlockFormat, Encoding, Offset, Scaling};

use crate::simd::{Codes, Simd};

/// All that the passes over an expanded block depend on.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Elements in a block.
    pub(super) len: usize,
    /// Elements that share a scale.
    pub(super) group_len: usize,
    /// Elements in a tally: a group, or half of one that would overflow it.
    pub(super) tally_len: usize,
    pub(super) range: Codes,
    /// Whether a tally begins with a [`Simd::seed`].
    pub(super) seeded: bool,
    pub(super) scaling: Scaling,
}

impl Shape {
    pub(super) const fn of<S: Simd>(format: &BlockFormat) -> Self {
        let (zero, top) = (zero(format) as usize, top(format) as usize);
        let plain = top < 128 || S::UNSIGNED_CODES;
        let largest_product = 127 * if zero > top - zero { zero } else { top - zero };
        let halved = plain && format.group_len / 2 * largest_product > S::TALLY_LIMIT;
        assert!(plain || zero == 128);
        assert!(!halved || zero == 0 && format.group_len == 32 && 8 * largest_product <= S::TALLY_LIMIT);
        Self {
            len: format.len,
            group_len: format.group_len,
            tally_len: if halved { format.group_len / 2 } else { format.group_len },
            range: if plain { Codes::Plain } else { Codes::Signed },
            seeded: plain && zero != 0,
            scaling: format.scaling(),
        }
    }

    pub(super) const fn is_like(&self, other: &Self) -> bool {
        self.len == other.len
            && self.group_len == other.group_len
            && self.tally_len == other.tally_len
            && self.range as u8 == other.range as u8
            && self.seeded == other.seeded
            && self.scaling as u8 == other.scaling as u8
    }
}

/// The code that stands for zero. Where codes pick from a table, they count as what [`table`] makes of them.
pub(super) const fn zero(format: &BlockFormat) -> u8 {
    match format.codes.encoding {
        Encoding::Table(levels) if reach(levels) < 64 => reach(levels),
        Encoding::Table(_) => 128,
        _ => format.codes.zero(),
    }
}

/// No code is larger than this.
const fn top(format: &BlockFormat) -> u8 {
    match format.codes.encoding {
        Encoding::Table(levels) => zero(format) + reach(levels),
        _ => u8::MAX >> (8 - format.codes.bits()),
    }
}

/// The codes that stand for the levels of a format's table.
pub(super) const fn table<S: Simd>(format: &BlockFormat) -> Option<[u8; 16]> {
    let Encoding::Table(levels) = format.codes.encoding else { return None };
    let zero = if matches!(Shape::of::<S>(format).range, Codes::Plain) { zero(format) } else { 0 };
    let (mut codes, mut index) = ([0; 16], 0);
    while index < codes.len() {
        codes[index] = zero.wrapping_add_signed(levels[index]);
        index += 1;
    }
    Some(codes)
}

/// The largest magnitude of a level.
const fn reach(levels: &[i8]) -> u8 {
    match levels {
        [] => 0,
        [first, rest @ ..] => {
            let (first, rest) = (first.unsigned_abs(), reach(rest));
            if first > rest { first } else { rest }
        }
    }
}

/// A block format that is known when compiling.
pub(super) trait Blocks {
    const FORMAT: &'static BlockFormat;
    const GROUPS: usize = Self::FORMAT.groups();
    /// Runs of four elements in a block: what a lane takes in a dot product.
    const QUADS: usize = Self::FORMAT.len / 4;
    /// Whether groups have scales of their own.
    const SCALED: bool = Self::FORMAT.scales.is_some();
    /// Whether the whole block has an offset.
    const OFFSET: bool = matches!(Self::FORMAT.offset, Offset::Block(_));
    /// Pairs of minimums in a block.
    const MIN_PAIRS: usize = if Self::FORMAT.offset.mins().is_some() { Self::GROUPS / 2 } else { 0 };
    /// How many of `d` and the offset's factor there are.
    const FACTORS: usize = if Self::FORMAT.offset.factor().is_some() { 2 } else { 1 };
}
