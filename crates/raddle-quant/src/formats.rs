//! GGUF's block formats, each described once.

use crate::block::Factor::{Exponent, Half};
use crate::block::{BlockFormat, Factor, Offset};
use crate::field::Encoding::{Excess, Signed, Table};
use crate::field::{Field, Part};

/// A format of 32 elements in one group.
const fn small(bytes: usize, d: Factor, codes: Field, offset: Offset) -> BlockFormat {
    BlockFormat { len: 32, bytes, group_len: 32, d, scales: None, codes, offset }
}

/// 32 codes of 4 bits with one scale.
pub const Q4_0: BlockFormat =
    small(18, Half(0), Field { parts: &[Part::dense(32, 4, 2, 16)], encoding: Excess(8) }, Offset::None);

/// 32 codes of 4 bits with one scale and one offset.
pub const Q4_1: BlockFormat =
    small(20, Half(0), Field { parts: &[Part::dense(32, 4, 4, 16)], encoding: Excess(0) }, Offset::Block(Half(2)));

/// 32 codes of 5 bits with one scale.
pub const Q5_0: BlockFormat = small(
    22,
    Half(0),
    Field { parts: &[Part::dense(32, 4, 6, 16), Part::dense(32, 1, 2, 1).above(4)], encoding: Excess(16) },
    Offset::None,
);

/// 32 codes of 5 bits with one scale and one offset.
pub const Q5_1: BlockFormat = small(
    24,
    Half(0),
    Field { parts: &[Part::dense(32, 4, 8, 16), Part::dense(32, 1, 4, 1).above(4)], encoding: Excess(0) },
    Offset::Block(Half(2)),
);

/// 32 codes of 8 bits with one scale.
pub const Q8_0: BlockFormat =
    small(34, Half(0), Field { parts: &[Part::dense(32, 8, 2, 32)], encoding: Signed }, Offset::None);

/// 256 codes of 2 bits, with a 4-bit scale and minimum for every 16.
pub const Q2_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 84,
    group_len: 16,
    d: Half(80),
    scales: Some(Field { parts: &[Part::sparse(0..16, 4, 0, 0)], encoding: Excess(0) }),
    codes: Field { parts: &[Part::dense(256, 2, 16, 32)], encoding: Excess(0) },
    offset: Offset::Groups {
        dmin: Half(82),
        mins: Field { parts: &[Part::sparse(0..16, 4, 0, 4)], encoding: Excess(0) },
    },
};

/// 256 codes of 3 bits, with a 6-bit scale for every 16.
pub const Q3_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 110,
    group_len: 16,
    d: Half(108),
    scales: Some(Field {
        parts: &[Part::dense(16, 4, 96, 8), Part::dense(16, 2, 104, 4).above(4)],
        encoding: Excess(32),
    }),
    codes: Field { parts: &[Part::dense(256, 2, 32, 32), Part::dense(256, 1, 0, 32).above(2)], encoding: Excess(4) },
    offset: Offset::None,
};

/// 256 codes of 4 bits, with a 6-bit scale and minimum for every 32.
pub const Q4_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 144,
    group_len: 32,
    d: Half(0),
    // Groups 0 to 3 have a byte each for scale and minimum. Groups 4 to 7 share a byte for their low nibbles, and
    // keep their two top bits in what the first four left free.
    scales: Some(Field {
        parts: &[Part::sparse(0..4, 6, 4, 0), Part::sparse(4..8, 4, 12, 0), Part::sparse(4..8, 2, 4, 6).above(4)],
        encoding: Excess(0),
    }),
    codes: Field { parts: &[Part::dense(256, 4, 16, 32)], encoding: Excess(0) },
    offset: Offset::Groups {
        dmin: Half(2),
        mins: Field {
            parts: &[Part::sparse(0..4, 6, 8, 0), Part::sparse(4..8, 4, 12, 4), Part::sparse(4..8, 2, 8, 6).above(4)],
            encoding: Excess(0),
        },
    },
};

/// [`Q4_K`] with codes of 5 bits.
pub const Q5_K: BlockFormat = BlockFormat {
    bytes: 176,
    codes: Field { parts: &[Part::dense(256, 4, 48, 32), Part::dense(256, 1, 16, 32).above(4)], encoding: Excess(0) },
    ..Q4_K
};

/// 256 codes of 6 bits, with an 8-bit scale for every 16.
pub const Q6_K: BlockFormat = BlockFormat {
    len: 256,
    bytes: 210,
    group_len: 16,
    d: Half(208),
    scales: Some(Field { parts: &[Part::dense(16, 8, 192, 16)], encoding: Signed }),
    codes: Field { parts: &[Part::dense(256, 4, 0, 64), Part::dense(256, 2, 128, 32).above(4)], encoding: Excess(32) },
    offset: Offset::None,
};

const NONLINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// 32 codes of 4 bits, whose levels are densest near zero, with one scale.
pub const IQ4_NL: BlockFormat = BlockFormat { codes: Field { encoding: Table(&NONLINEAR), ..Q4_0.codes }, ..Q4_0 };

/// 256 codes with the levels of [`IQ4_NL`], and a 6-bit scale for every 32.
pub const IQ4_XS: BlockFormat = BlockFormat {
    len: 256,
    bytes: 136,
    group_len: 32,
    d: Half(0),
    scales: Some(Field { parts: &[Part::dense(8, 4, 4, 1), Part::dense(8, 2, 2, 1).above(4)], encoding: Excess(32) }),
    codes: Field { parts: &[Part::dense(256, 4, 8, 16)], encoding: Table(&NONLINEAR) },
    offset: Offset::None,
};

const TWICE_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// 32 floats of 4 bits with one power of two.
pub const MXFP4: BlockFormat =
    small(17, Exponent(0), Field { parts: &[Part::dense(32, 4, 1, 16)], encoding: Table(&TWICE_E2M1) }, Offset::None);
