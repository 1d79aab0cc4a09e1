//! What describes a block format, and the decoding that follows from it.

use half::f16;

use crate::field::Field;

/// The most elements in a block of any format.
pub const MAX_BLOCK_LEN: usize = 256;

const MAX_GROUPS: usize = 16;

/// A block format, as data. Element `i`, in group `g = i / group_len`, has the value
///
/// ```text
/// d * scales[g] * codes[i] + offset
/// ```
///
/// where each number counts as its [`level`](Field::level), and the scales are 1 if the format has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockFormat {
    /// Elements in a block.
    pub len: usize,
    /// Bytes in a block.
    pub bytes: usize,
    /// Elements that share a scale.
    pub group_len: usize,
    /// The block's scale.
    pub d: Factor,
    /// A number for each group.
    pub scales: Option<Field>,
    /// A number for each element.
    pub codes: Field,
    /// What is added to the scaled codes.
    pub offset: Offset,
}

/// A floating-point number at a byte of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// IEEE half precision.
    Half(usize),
    /// One byte `e` that stands for `2^(e - 128)`: half of E8M0, which makes the levels of E2M1 whole numbers.
    Exponent(usize),
}

/// What a format adds to its scaled codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    /// Nothing.
    None,
    /// One number for the whole block.
    Block(Factor),
    /// `-dmin * mins[g]`.
    Groups {
        /// The scale of the minimums.
        dmin: Factor,
        /// An unsigned number for each group.
        mins: Field,
    },
}

/// Which fields a format stores besides `d` and the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// None: the block is one group.
    Block,
    /// An [`Offset::Block`].
    BlockWithOffset,
    /// A scale for each group.
    Groups,
    /// A scale for each group, and [`Offset::Groups`].
    GroupsWithMins,
}

/// One block taken apart; [`BlockFormat`] gives the formula.
#[derive(Clone, Debug)]
pub struct Fields {
    /// The bits of the block's scale.
    pub d: u16,
    /// The bits of the [`Offset::factor`].
    pub dmin: u16,
    /// The level of each group's scale.
    pub scales: [i8; MAX_GROUPS],
    /// Each group's minimum.
    pub mins: [u8; MAX_GROUPS],
    /// Each element's code, unsigned whatever its encoding, in the order of the elements.
    pub codes: [u8; MAX_BLOCK_LEN],
}

impl Default for Fields {
    fn default() -> Self {
        Self { d: 0, dmin: 0, scales: [1; MAX_GROUPS], mins: [0; MAX_GROUPS], codes: [0; MAX_BLOCK_LEN] }
    }
}

impl Factor {
    /// The number's bytes in a block.
    #[inline(always)]
    pub const fn bytes(self) -> std::ops::Range<usize> {
        match self {
            Self::Half(at) => at..at + 2,
            Self::Exponent(at) => at..at + 1,
        }
    }

    /// The number that `bits` stand for.
    #[inline]
    pub fn value(self, bits: u16) -> f32 {
        match self {
            Self::Half(_) => f16::from_bits(bits).to_f32(),
            Self::Exponent(_) if bits < 2 => f32::from_bits(1 << (21 + bits)),
            Self::Exponent(_) => f32::from_bits(u32::from(bits - 1) << 23),
        }
    }

    /// Stores the number that is nearest to `value` in `block`. An exponent has no sign.
    pub fn write(self, value: f32, block: &mut [u8]) {
        match self {
            Self::Half(_) => block[self.bytes()].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::Exponent(at) => block[at] = (value.abs().log2().round() + 128.0) as u8,
        }
    }

    #[inline(always)]
    fn bits(self, block: &[u8]) -> u16 {
        match self {
            Self::Half(at) => u16::from_le_bytes([block[at], block[at + 1]]),
            Self::Exponent(at) => block[at].into(),
        }
    }
}

impl Offset {
    /// The block's offset, or the scale of its minimums.
    #[inline(always)]
    pub const fn factor(&self) -> Option<Factor> {
        match *self {
            Self::None => None,
            Self::Block(factor) | Self::Groups { dmin: factor, .. } => Some(factor),
        }
    }

    /// The groups' minimums.
    #[inline(always)]
    pub const fn mins(&self) -> Option<&Field> {
        match self {
            Self::Groups { mins, .. } => Some(mins),
            Self::None | Self::Block(_) => None,
        }
    }
}

impl BlockFormat {
    /// Groups in a block.
    #[inline(always)]
    pub const fn groups(&self) -> usize {
        self.len / self.group_len
    }

    /// Which fields the format stores.
    #[inline(always)]
    pub const fn scaling(&self) -> Scaling {
        match (self.scales, self.offset) {
            (_, Offset::Groups { .. }) => Scaling::GroupsWithMins,
            (_, Offset::Block(_)) => Scaling::BlockWithOffset,
            (Some(_), Offset::None) => Scaling::Groups,
            (None, Offset::None) => Scaling::Block,
        }
    }

    /// Takes apart one block. Fields that the format does not store are left as they are.
    ///
    /// Where the format is a constant, this compiles to straight vector code. Otherwise prefer
    /// [`DType::unpack`](crate::DType::unpack), which has such a copy for each format.
    #[inline(always)]
    pub fn unpack(&self, block: &[u8], fields: &mut Fields) {
        let block = &block[..self.bytes];
        fields.d = self.d.bits(block);
        if let Some(factor) = self.offset.factor() {
            fields.dmin = factor.bits(block);
        }
        if let Some(scales) = &self.scales {
            let numbers = &mut [0; MAX_GROUPS][..self.groups()];
            scales.unpack(block, numbers);
            for (scale, number) in fields.scales.iter_mut().zip(numbers) {
                *scale = scales.level(*number);
            }
        }
        if let Some(mins) = self.offset.mins() {
            mins.unpack(block, &mut fields.mins[..self.groups()]);
        }
        self.codes.unpack(block, &mut fields.codes[..self.len]);
    }

    /// The values of one block that has been taken apart.
    pub fn evaluate(&self, fields: &Fields, values: &mut [f32]) {
        let groups = values.chunks_exact_mut(self.group_len).zip(fields.codes.chunks_exact(self.group_len));
        for (group, (values, codes)) in groups.enumerate() {
            let scale = self.d.value(fields.d) * f32::from(fields.scales[group]);
            let offset = match self.offset {
                // Adding this changes nothing, not even the sign of a zero.
                Offset::None => -0.0,
                Offset::Block(offset) => offset.value(fields.dmin),
                Offset::Groups { dmin, .. } => -(dmin.value(fields.dmin) * f32::from(fields.mins[group])),
            };
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = scale * f32::from(self.codes.level(code)) + offset;
            }
        }
    }
}
