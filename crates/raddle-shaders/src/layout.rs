//! The home layout of weights, derived from their format's description.
//!
//! A row is cut into *units* of 32 elements, padded to an even count. A *group* of eight rows is stored as up to five
//! planes. A plane is an array of *cells*, vectors of 16 bytes for large items and words for small ones, in which the
//! row varies fastest. So threads that have neighbouring rows load neighbouring bytes.
//!
//! | Plane | An item for each | Holds |
//! |---|---|---|
//! | body | unit | Floats as they are. Of codes, the top 8, 4 or 2 bits |
//! | tails | unit | The codes' other bits |
//! | factors | block | `d`, and above it the offset or `dmin` |
//! | heads | unit | The low 16, 8 or 4 bits of the unit's *record*: the scale and minimum of each of its groups |
//! | rests | unit | The record's other bits |
//!
//! Four neighbouring codes are a *quad*, and take a byte each of one word. Where a plane has `n` bits of each code,
//! quad `q` is in word `q % n` of the item, `q - q % n` bits below the top of the bytes. A code is stored with its top
//! bit flipped, so masking its bits into the top of a byte makes a signed number that needs no zero point.
//!
//! `home.wgsl` is the reader.

use raddle_ir::{DType, HomeLayout, MatrixUse, TensorType};
use raddle_quant::{BlockFormat, Field, Fields};

use crate::features::Features;

/// Elements in a unit.
pub(crate) const UNIT: u32 = 32;

/// Rows in a group: one vector of each makes a 128-byte cache line.
pub(crate) const GROUP_ROWS: u32 = 8;

/// The layout in which the kernels want a weight of type `ty`, or `None` for rows as the file has them.
///
/// Floats stay as they are where they are only looked up, and where padding would cost more than a few percent.
pub fn home_layout(_features: &Features, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
    let padding = units(ty.cols) * UNIT - ty.cols;
    let wanted = match ty.dtype {
        DType::U32 => false,
        DType::F32 | DType::F16 | DType::BF16 => usage == MatrixUse::MatMul && padding <= ty.cols / 32,
        _ => true,
    };
    wanted.then(|| Layout::of(ty).home())
}

/// Packs one group of a weight into its [`home_layout`]. `rows` holds whole rows as the file has them.
///
/// # Panics
/// If `rows` holds more than a group, or `group` has the wrong size.
pub fn pack(ty: &TensorType, rows: &[u8], group: &mut [u8]) {
    let layout = Layout::of(ty);
    // The destination may be uncached memory, which wants to be written once and in order.
    let mut vectors = vec![0u128; layout.vectors as usize];
    for (lane, row) in rows.chunks_exact(ty.row_bytes() as usize).enumerate() {
        let mut writer = RowWriter { layout, vectors: &mut vectors, lane };
        match ty.dtype.block_format() {
            // A copy for the commonest width has no branches in its loop, and is up to half as fast again.
            Some(format) if format.codes.bits() == 4 => writer.blocks(ty.dtype, format, 4, row),
            Some(format) => writer.blocks(ty.dtype, format, format.codes.bits(), row),
            None => writer.floats(row),
        }
    }
    group.copy_from_slice(bytemuck::cast_slice(&vectors));
}

/// Units in a padded row of `cols` elements.
pub(crate) fn units(cols: u32) -> u32 {
    cols.div_ceil(2 * UNIT) * 2
}

/// Bits in a code or a float.
pub(crate) fn bits(dtype: DType) -> u32 {
    dtype.block_format().map_or(dtype.block_bytes() as u32 * 8, |format| format.codes.bits())
}

/// What a unit's record is made of.
#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    pub groups: u32,
    pub scale_bits: u32,
    pub min_bits: u32,
}

impl Record {
    pub fn of(format: &BlockFormat) -> Self {
        Self {
            groups: UNIT / format.group_len as u32,
            scale_bits: format.scales.as_ref().map_or(0, Field::bits),
            min_bits: format.offset.mins().map_or(0, Field::bits),
        }
    }

    fn bits(self) -> u32 {
        self.groups * (self.scale_bits + self.min_bits)
    }
}

/// One kind of item, for all the rows of a group.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    /// Its first vector in the group.
    pub start: u32,
    /// The size of an item: a power of two, or zero if the format has no such plane.
    pub bits: u32,
    /// Units that share an item.
    pub span: u32,
}

impl Plane {
    fn cell_bits(self) -> u32 {
        if self.bits > 32 { 128 } else { 32 }
    }

    /// Units that share a cell.
    pub fn cover(self) -> u32 {
        self.cell_bits().checked_div(self.bits).unwrap_or(1).max(1) * self.span
    }

    fn vectors(self, units: u32) -> u32 {
        let cells = (u64::from(units / self.span) * u64::from(self.bits)).div_ceil(self.cell_bits().into());
        cells as u32 * (self.cell_bits() * GROUP_ROWS / 128)
    }
}

/// The planes of a group.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub body: Plane,
    pub tails: Plane,
    pub factors: Plane,
    pub heads: Plane,
    pub rests: Plane,
    /// The size of the group.
    pub vectors: u32,
}

impl Layout {
    pub fn of(ty: &TensorType) -> Self {
        let format = ty.dtype.block_format();
        let factors = format.into_iter().flat_map(|format| [Some(format.d), format.offset.factor()]).flatten();
        let factor_bits = factors.map(|factor| factor.bytes().len() as u32 * 8).sum();
        let (body_bits, tail_bits) = split(bits(ty.dtype));
        let (head_bits, rest_bits) = split(format.map(Record::of).unwrap_or_default().bits());
        let mut vectors = 0;
        let mut plane = |bits, span| {
            let plane = Plane { start: vectors, bits, span };
            vectors += plane.vectors(units(ty.cols));
            plane
        };
        Self {
            body: plane(body_bits * UNIT, 1),
            tails: plane(tail_bits * UNIT, 1),
            factors: plane(factor_bits, (ty.dtype.block_len() as u32).div_ceil(UNIT)),
            heads: plane(head_bits, 1),
            rests: plane(rest_bits, 1),
            vectors,
        }
    }

    pub fn home(&self) -> HomeLayout {
        HomeLayout { group_rows: GROUP_ROWS, group_bytes: u64::from(self.vectors) * 16 }
    }

    /// The planes, as the shaders name them.
    pub fn planes(&self) -> [(&'static str, Plane); 5] {
        let &Self { body, tails, factors, heads, rests, .. } = self;
        [("BODY", body), ("TAILS", tails), ("FACTORS", factors), ("HEADS", heads), ("RESTS", rests)]
    }
}

/// The largest power of two in `bits`, and what is left.
fn split(bits: u32) -> (u32, u32) {
    let first = bits.checked_ilog2().map_or(0, |power| 1 << power);
    (first, bits - first)
}

/// Writes one row of a group, which starts as zeros.
struct RowWriter<'a> {
    layout: Layout,
    vectors: &'a mut [u128],
    lane: usize,
}

impl RowWriter<'_> {
    const BYTES: u128 = u128::MAX / 255;

    #[inline(always)]
    fn vector(&mut self, plane: Plane, cell: usize) -> &mut u128 {
        &mut self.vectors[plane.start as usize + cell * GROUP_ROWS as usize + self.lane]
    }

    /// Stores an item of a plane of words.
    #[inline(always)]
    fn small_item(&mut self, plane: Plane, index: usize, item: u32) {
        let bit = index * plane.bits as usize;
        let words: &mut [u32] = bytemuck::cast_slice_mut(self.vectors);
        words[plane.start as usize * 4 + bit / 32 * GROUP_ROWS as usize + self.lane] |= item << (bit % 32);
    }

    fn floats(&mut self, row: &[u8]) {
        let (whole, rest) = row.as_chunks();
        for (cell, bytes) in whole.iter().enumerate() {
            *self.vector(self.layout.body, cell) = u128::from_le_bytes(*bytes);
        }
        if !rest.is_empty() {
            bytemuck::bytes_of_mut(self.vector(self.layout.body, whole.len()))[..rest.len()].copy_from_slice(rest);
        }
    }

    /// `bits` is the size of the format's codes.
    #[inline(always)]
    fn blocks(&mut self, dtype: DType, format: &BlockFormat, bits: u32, row: &[u8]) {
        let Layout { body, tails, factors, heads, rests, .. } = self.layout;
        let (body, tails) =
            (Plane { bits: split(bits).0 * UNIT, ..body }, Plane { bits: split(bits).1 * UNIT, ..tails });
        let Record { groups, scale_bits, min_bits } = Record::of(format);
        let (zero, mut fields) = (format.scales.as_ref().map_or(0, Field::zero), Fields::default());
        let (mut unit, top_bits) = (0, Self::BYTES * 0x80);
        for (index, block) in row.chunks_exact(format.bytes).enumerate() {
            dtype.unpack(block, &mut fields);
            self.small_item(factors, index, u32::from(fields.d) | u32::from(fields.dmin) << 16);
            for within in 0..factors.span as usize {
                let (codes, _) = fields.codes[within * UNIT as usize..].as_chunks();
                // Multiplying is quicker than shifting 128 bits by a variable.
                let half = |half: usize| (u128::from_le_bytes(codes[half]) * (256 >> bits)) ^ top_bits;
                let (low, high) = (half(0), half(1));
                self.codes(body, unit, low, high);
                match body.bits / UNIT {
                    _ if tails.bits == 0 => {}
                    4 => self.codes(tails, unit, low << 4, high << 4),
                    _ => self.codes(tails, unit, low << 2, high << 2),
                }
                if heads.bits > 0 {
                    let of_group = |group: usize| {
                        let scale = (fields.scales[group] as u8).wrapping_add(zero);
                        u32::from(scale) | u32::from(fields.mins[group]) << scale_bits
                    };
                    let record = match groups {
                        1 => of_group(within),
                        _ => of_group(2 * within) | of_group(2 * within + 1) << (scale_bits + min_bits),
                    };
                    self.small_item(heads, unit, record & ((1 << heads.bits) - 1));
                    if rests.bits > 0 {
                        self.small_item(rests, unit, record >> heads.bits);
                    }
                }
                unit += 1;
            }
        }
    }

    /// Stores the top bits of a unit's first and last 16 bytes. Each halving of the bits folds the bytes once.
    #[inline(always)]
    fn codes(&mut self, plane: Plane, unit: usize, low: u128, high: u128) {
        let fold = |mask: u128| low & (Self::BYTES * mask) | (high & (Self::BYTES * mask)) >> 4;
        let fold_twice = |mask: u128| fold(mask) as u64 | (fold(mask) >> 66) as u64;
        match plane.bits / UNIT {
            8 => {
                *self.vector(plane, 2 * unit) = low;
                *self.vector(plane, 2 * unit + 1) = high;
            }
            4 => *self.vector(plane, unit) = fold(0xf0),
            2 => *self.vector(plane, unit / 2) |= u128::from(fold_twice(0xc0)) << (unit % 2 * 64),
            _ => self.small_item(plane, unit, fold_twice(0x80) as u32 | (fold_twice(0x80) >> 33) as u32),
        }
    }
}

#[cfg(test)]
mod tests {
    use raddle_quant::Factor;

    use super::*;

    /// A new format that fails here needs more than its description.
    #[test]
    fn every_block_format_fits_the_planes() {
        for dtype in DType::BLOCKS {
            let (format, layout) = (dtype.block_format().unwrap(), Layout::of(&TensorType::new(dtype, 8, 256)));
            assert!([32, 256].contains(&format.len) && [16, 32].contains(&format.group_len), "{dtype}");
            assert!(layout.planes().iter().all(|(_, plane)| plane.bits.count_ones() <= 1), "{dtype}");
            assert!(layout.body.bits >= 64 && layout.heads.bits <= 16, "{dtype}");
            let are_halves = |offset| matches!((format.d, offset), (Factor::Half(_), Factor::Half(_)));
            assert!(format.offset.factor().is_none_or(are_halves), "{dtype}");
        }
    }

    #[test]
    fn a_group_is_as_large_as_its_rows_in_the_file() {
        for dtype in DType::BLOCKS.into_iter().chain([DType::F32, DType::F16]) {
            let ty = TensorType::new(dtype, 8, 1536);
            assert_eq!(Layout::of(&ty).home().group_bytes, 8 * ty.row_bytes(), "{dtype}");
        }
    }
}
