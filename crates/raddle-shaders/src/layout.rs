//! The home layout of weights, derived from their format's description.
//!
//! A row is cut into *units* of 32 elements, padded to an even count. A *group* of eight rows is stored as up to four
//! planes. In each, the row varies fastest, so threads that have neighbouring rows load neighbouring bytes.
//!
//! | Plane | For each row and | Holds |
//! |---|---|---|
//! | body | 16 bytes of a unit | Floats as they are. Of codes, all 8 bits or else the top 4 |
//! | tails | unit (1 bit) or pair of units (2 bits) | The bits that codes have below their top 4 |
//! | pair scales | pair of units | Both blocks' `d`, or the four groups' scales |
//! | block scales | block | `d`; or `d`, `dmin`, and the eight groups' scales and minimums |
//!
//! A code is stored with its top bit flipped, so masking its bits into the top of a byte makes a signed number that
//! needs no zero point. `weights.wgsl` is the reader.

use raddle_ir::{DType, HomeLayout, MatrixUse, TensorType};
use raddle_quant::{BlockFormat, Encoding, Fields, Scaling};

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
        _ => ty.dtype.block_format().is_some_and(fits),
    };
    wanted.then(|| Layout::of(ty).home())
}

/// Whether the planes have a place for everything in `format`.
fn fits(format: &BlockFormat) -> bool {
    let bits = format.codes.bits();
    let shape = match format.scaling() {
        Scaling::Block => (32, 32, 1 << (bits - 1)),
        Scaling::BlockWithOffset => return false,
        Scaling::Groups => (256, 16, 1 << (bits - 1)),
        Scaling::GroupsWithMins => (256, 32, 0),
    };
    (format.len, format.group_len, format.codes.zero()) == shape
        && [4, 5, 6, 8].contains(&bits)
        && !matches!(format.codes.encoding, Encoding::Table(_))
}

/// Packs one group of a weight into its [`home_layout`]. `rows` holds whole rows as the file has them.
///
/// # Panics
/// If `rows` holds more than a group, or `group` has the wrong size.
pub fn pack(ty: &TensorType, rows: &[u8], group: &mut [u8]) {
    let layout = Layout::of(ty);
    // The destination may be uncached memory, which wants to be written once and in order.
    let mut words = vec![0u32; layout.vectors as usize * 4];
    for (lane, row) in rows.chunks_exact(ty.row_bytes() as usize).enumerate() {
        let mut writer = RowWriter { layout: &layout, words: &mut words, lane };
        match ty.dtype.block_format() {
            Some(format) => writer.blocks(ty.dtype, format, row),
            None => writer.floats(row),
        }
    }
    group.copy_from_slice(bytemuck::cast_slice(&words));
}

/// Units in a padded row of `cols` elements.
pub(crate) fn units(cols: u32) -> u32 {
    cols.div_ceil(2 * UNIT) * 2
}

/// Bits in a code or a float.
pub(crate) fn bits(dtype: DType) -> u32 {
    dtype.block_format().map_or(dtype.block_bytes() as u32 * 8, |format| format.codes.bits())
}

/// Where the planes of a group lie, in vectors of 16 bytes. A plane that the format lacks is at zero.
pub(crate) struct Layout {
    /// The size of a unit's body.
    pub unit_vectors: u32,
    tail_bits: u32,
    scaling: Option<Scaling>,
    block_units: u32,
    tails: u32,
    pair_scales: u32,
    block_scales: u32,
    vectors: u32,
}

impl Layout {
    pub fn of(ty: &TensorType) -> Self {
        let (units, bits) = (units(ty.cols), bits(ty.dtype));
        let (body_bits, tail_bits) = if bits < 8 { (4, bits - 4) } else { (bits, 0) };
        let scaling = ty.dtype.block_format().map(BlockFormat::scaling);
        let block_units = (ty.dtype.block_len() as u32).div_ceil(UNIT);
        let (pair_bytes, block_bytes) = match scaling {
            None => (0, 0),
            Some(Scaling::Block | Scaling::BlockWithOffset) => (4, 0),
            Some(Scaling::Groups) => (4, 2),
            Some(Scaling::GroupsWithMins) => (0, 16),
        };
        let mut vectors = 0;
        let mut plane = |row_bytes: u32| {
            let start = if row_bytes == 0 { 0 } else { vectors };
            vectors += (u64::from(row_bytes) * u64::from(GROUP_ROWS) / 16) as u32;
            start
        };
        let [_, tails, pair_scales, block_scales] =
            [units * body_bits * 4, units * tail_bits * 4, units / 2 * pair_bytes, units / block_units * block_bytes]
                .map(&mut plane);
        Self { unit_vectors: body_bits / 4, tail_bits, scaling, block_units, tails, pair_scales, block_scales, vectors }
    }

    pub fn home(&self) -> HomeLayout {
        HomeLayout { group_rows: GROUP_ROWS, group_bytes: u64::from(self.vectors) * 16 }
    }

    /// The layout as `weights.wgsl` names it.
    pub fn constants(&self) -> [(&'static str, u32); 9] {
        [
            ("VECTORS", self.unit_vectors),
            ("GROUP_VECTORS", self.vectors),
            ("TAIL_BITS", self.tail_bits),
            ("TAILS", self.tails),
            ("PAIR_SCALES", self.pair_scales),
            ("BLOCK_SCALES", self.block_scales),
            ("BLOCK_UNITS", self.block_units),
            ("GROUP_SCALES", (self.scaling == Some(Scaling::Groups)).into()),
            ("MINS", (self.scaling == Some(Scaling::GroupsWithMins)).into()),
        ]
    }
}

/// Writes one row of a group, whose words start as zeros.
struct RowWriter<'a> {
    layout: &'a Layout,
    words: &'a mut [u32],
    lane: usize,
}

impl RowWriter<'_> {
    /// The row's item `index`, in a plane with items of `len` words.
    fn item(&mut self, plane: u32, index: usize, len: usize) -> &mut [u32] {
        &mut self.words[plane as usize * 4 + (index * GROUP_ROWS as usize + self.lane) * len..][..len]
    }

    fn floats(&mut self, row: &[u8]) {
        for (index, bytes) in row.chunks(16).enumerate() {
            bytemuck::cast_slice_mut(self.item(0, index, 4))[..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn blocks(&mut self, dtype: DType, format: &BlockFormat, row: &[u8]) {
        let mut fields = Fields::default();
        for (index, block) in row.chunks_exact(format.bytes).enumerate() {
            dtype.unpack(block, &mut fields);
            for (within, codes) in fields.codes[..format.len].as_chunks().0.iter().enumerate() {
                self.codes(index * self.layout.block_units as usize + within, format.codes.bits(), codes);
            }
            self.scales(index, format.scaling(), &fields);
        }
    }

    fn codes(&mut self, unit: usize, bits: u32, codes: &[u8; UNIT as usize]) {
        let quads: [u32; 8] = std::array::from_fn(|quad| {
            u32::from_le_bytes([0, 2, 1, 3].map(|i| codes[4 * quad + i])) << (8 - bits) ^ 0x8080_8080
        });
        if bits == 8 {
            self.item(0, 2 * unit, 4).copy_from_slice(&quads[..4]);
            self.item(0, 2 * unit + 1, 4).copy_from_slice(&quads[4..]);
            return;
        }
        for (word, [even, odd]) in self.item(0, unit, 4).iter_mut().zip(quads.as_chunks().0) {
            *word = even & 0xf0f0_f0f0 | (odd & 0xf0f0_f0f0) >> 4;
        }
        let &Layout { tail_bits, tails, .. } = self.layout;
        let tail = |quads: &[u32]| {
            quads.iter().rev().fold(0, |word, quad| word << tail_bits | (quad & 0x0f0f_0f0f) >> (4 - tail_bits))
        };
        match tail_bits {
            0 => {}
            1 => self.item(tails, unit, 1)[0] = tail(&quads),
            _ => self.item(tails, unit / 2, 4)[unit % 2 * 2..][..2]
                .copy_from_slice(&[&quads[..4], &quads[4..]].map(tail)),
        }
    }

    fn scales(&mut self, block: usize, scaling: Scaling, fields: &Fields) {
        let &Layout { pair_scales, block_scales, .. } = self.layout;
        let d = u32::from(fields.d);
        match scaling {
            Scaling::Block | Scaling::BlockWithOffset => {
                self.item(pair_scales, block / 2, 1)[0] |= d << (block % 2 * 16)
            }
            Scaling::Groups => {
                let (pairs, _) = fields.scales.as_chunks::<4>();
                for (pair, scales) in pairs.iter().enumerate() {
                    self.item(pair_scales, block * pairs.len() + pair, 1)[0] = bytemuck::cast(*scales);
                }
                self.words[(block_scales as usize + block) * 4 + self.lane / 2] |= d << (self.lane % 2 * 16);
            }
            // A group's byte has its scale and the top two bits of its minimum. The last word has the other four.
            Scaling::GroupsWithMins => {
                let header = self.item(block_scales, block, 4);
                header[0] = d | u32::from(fields.dmin) << 16;
                for (group, (&scale, &min)) in fields.scales.iter().zip(&fields.mins).take(8).enumerate() {
                    header[1 + group / 4] |= u32::from(scale as u8 | min >> 4 << 6) << (group % 4 * 8);
                    header[3] |= u32::from(min & 15) << (group * 4);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_as_large_as_its_rows_in_the_file() {
        for dtype in DType::WEIGHTS {
            let ty = TensorType::new(dtype, 8, 768);
            assert_eq!(Layout::of(&ty).home().group_bytes, 8 * ty.row_bytes(), "{dtype}");
        }
    }
}
