//! The block formats, each described once.

use half::f16;

/// The most elements in a block of any format.
pub const MAX_BLOCK_LEN: usize = 256;

const MAX_GROUPS: usize = 16;

/// A block format. Element `i`, in group `g = i / group_len`, has the value
///
/// ```text
/// d * scales[g] * (codes[i] - zero) - dmin * mins[g]
/// ```
///
/// with the [`Fields`] that `unpack` finds in the block.
#[derive(Clone, Copy, Debug)]
pub struct BlockFormat {
    /// Elements in a block.
    pub len: usize,
    /// Bytes in a block.
    pub bytes: usize,
    /// Elements that share a scale.
    pub group_len: usize,
    /// Bits in a code.
    pub bits: u32,
    /// The code that stands for zero.
    pub zero: u8,
    /// Which of the scale fields the format stores.
    pub scaling: Scaling,
    /// Takes apart one block of `bytes` bytes. Fields that the format does not store keep their defaults.
    pub unpack: fn(&[u8], &mut Fields),
}

/// Which scale fields a format stores besides `d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// None: the block is one group.
    Block,
    /// A signed 8-bit scale per group.
    Groups,
    /// An unsigned 6-bit scale and minimum per group, and `dmin`.
    GroupsWithMins,
}

/// One block taken apart; [`BlockFormat`] gives the formula.
#[derive(Clone, Debug)]
pub struct Fields {
    /// The block's scale.
    pub d: f16,
    /// The scale of the minimums.
    pub dmin: f16,
    /// Each group's scale.
    pub scales: [i8; MAX_GROUPS],
    /// Each group's minimum.
    pub mins: [u8; MAX_GROUPS],
    /// Each element's unsigned code, in the order of the elements.
    pub codes: [u8; MAX_BLOCK_LEN],
}

impl Default for Fields {
    fn default() -> Self {
        Self {
            d: f16::ZERO,
            dmin: f16::ZERO,
            scales: [1; MAX_GROUPS],
            mins: [0; MAX_GROUPS],
            codes: [0; MAX_BLOCK_LEN],
        }
    }
}

impl BlockFormat {
    /// Groups in a block.
    #[inline]
    pub const fn groups(&self) -> usize {
        self.len / self.group_len
    }

    /// The values of one block that has been taken apart.
    pub fn evaluate(&self, fields: &Fields, values: &mut [f32]) {
        let (d, dmin) = (fields.d.to_f32(), fields.dmin.to_f32());
        let groups = values.chunks_exact_mut(self.group_len).zip(fields.codes.chunks_exact(self.group_len));
        for (group, (values, codes)) in groups.enumerate() {
            let (scale, min) = (d * f32::from(fields.scales[group]), dmin * f32::from(fields.mins[group]));
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = scale * (f32::from(code) - f32::from(self.zero)) - min;
            }
        }
    }
}

/// 32 codes of 4 bits with one scale.
pub const Q4_0: BlockFormat =
    BlockFormat { len: 32, bytes: 18, group_len: 32, bits: 4, zero: 8, scaling: Scaling::Block, unpack: unpack_q4_0 };

/// 32 codes of 5 bits with one scale.
pub const Q5_0: BlockFormat =
    BlockFormat { len: 32, bytes: 22, group_len: 32, bits: 5, zero: 16, scaling: Scaling::Block, unpack: unpack_q5_0 };

/// 32 codes of 8 bits with one scale.
pub const Q8_0: BlockFormat =
    BlockFormat { len: 32, bytes: 34, group_len: 32, bits: 8, zero: 128, scaling: Scaling::Block, unpack: unpack_q8_0 };

/// 256 codes of 4 bits, with a scale and a minimum for every 32.
pub const Q4_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 144,
    group_len: 32,
    bits: 4,
    zero: 0,
    scaling: Scaling::GroupsWithMins,
    unpack: unpack_q4_k,
};

/// 256 codes of 6 bits, with a scale for every 16.
pub const Q6_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 210,
    group_len: 16,
    bits: 6,
    zero: 32,
    scaling: Scaling::Groups,
    unpack: unpack_q6_k,
};

#[inline]
fn half_at(block: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([block[offset], block[offset + 1]])
}

/// Every format keeps a run of codes in the low nibbles of some bytes, and the next run in their high nibbles.
#[inline]
fn spread_nibbles(bytes: &[u8], codes: &mut [u8]) {
    let (first, second) = codes.split_at_mut(bytes.len());
    for ((byte, first), second) in bytes.iter().zip(first).zip(second) {
        (*first, *second) = (byte & 15, byte >> 4);
    }
}

#[inline]
fn unpack_q4_0(block: &[u8], fields: &mut Fields) {
    fields.d = half_at(block, 0);
    spread_nibbles(&block[2..18], &mut fields.codes);
}

#[inline]
fn unpack_q5_0(block: &[u8], fields: &mut Fields) {
    fields.d = half_at(block, 0);
    spread_nibbles(&block[6..22], &mut fields.codes);
    let fifth_bits = u32::from_le_bytes([block[2], block[3], block[4], block[5]]);
    for (i, code) in fields.codes[..32].iter_mut().enumerate() {
        *code |= ((fifth_bits >> i & 1) << 4) as u8;
    }
}

#[inline]
fn unpack_q8_0(block: &[u8], fields: &mut Fields) {
    fields.d = half_at(block, 0);
    for (code, signed) in fields.codes.iter_mut().zip(&block[2..34]) {
        *code = signed ^ 0x80;
    }
}

#[inline]
fn unpack_q4_k(block: &[u8], fields: &mut Fields) {
    (fields.d, fields.dmin) = (half_at(block, 0), half_at(block, 2));
    // Groups 0 to 3 have a byte each for scale and minimum. Groups 4 to 7 share a byte for their low nibbles, and
    // keep their two top bits in what the first four left free.
    for group in 0..4 {
        let (scale, min, nibbles) = (block[4 + group], block[8 + group], block[12 + group]);
        fields.scales[group] = (scale & 63) as i8;
        fields.mins[group] = min & 63;
        fields.scales[group + 4] = (nibbles & 15 | scale >> 6 << 4) as i8;
        fields.mins[group + 4] = nibbles >> 4 | min >> 6 << 4;
    }
    for (bytes, codes) in block[16..144].chunks_exact(32).zip(fields.codes.chunks_exact_mut(64)) {
        spread_nibbles(bytes, codes);
    }
}

#[inline]
fn unpack_q6_k(block: &[u8], fields: &mut Fields) {
    fields.d = half_at(block, 208);
    for (scale, &byte) in fields.scales.iter_mut().zip(&block[192..208]) {
        *scale = byte as i8;
    }
    for (part, codes) in fields.codes.chunks_exact_mut(128).enumerate() {
        spread_nibbles(&block[64 * part..][..64], codes);
        let top_bits = &block[128 + 32 * part..][..32];
        for (quarter, codes) in codes.chunks_exact_mut(32).enumerate() {
            for (code, top) in codes.iter_mut().zip(top_bits) {
                *code |= (top >> (2 * quarter) & 3) << 4;
            }
        }
    }
}
