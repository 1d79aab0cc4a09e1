//! Small unsigned numbers of any width, interleaved over the rows of a strip without a spare bit.
//!
//! A *quad* is four numbers of one row in the bytes of a lane, which is what a dot-product instruction takes. A *line*
//! has a lane for every row of the strip. A number's bits are dealt to planes that are 8, 4, 2 or 1 bits wide, the low
//! bits to the widest, and each line of a plane holds as many quads as fit in a byte.

use super::format::strip_rows;
use crate::simd::Simd;

/// Where one of the strip's vectors begins in a run of lines.
pub(super) const fn offset<S: Simd>(line: usize, vector: usize) -> usize {
    4 * (line * strip_rows::<S>() + vector * S::LANES)
}

/// The shape of a run of quads.
#[derive(Clone, Copy)]
pub(super) struct Planes {
    pub(super) quads: usize,
    /// Bits in each number.
    pub(super) bits: usize,
}

/// Where one plane keeps its part of one quad.
struct Place {
    line: usize,
    /// The part's lowest bit in each byte of the line.
    stored_at: usize,
    /// The part's lowest bit in the number.
    belongs_at: usize,
    /// The part's bits in each byte, once they are at the bottom.
    mask: u32,
}

const WIDTHS: [usize; 4] = [8, 4, 2, 1];

impl Planes {
    pub(super) const fn lines(self) -> usize {
        self.quads * self.bits / 8
    }

    #[inline(always)]
    fn place(self, width: usize, quad: usize) -> Place {
        let belongs_at = self.bits & !(2 * width - 1);
        let line = self.quads * belongs_at / 8 + quad / (8 / width);
        Place { line, stored_at: quad % (8 / width) * width, belongs_at, mask: ((1 << width) - 1) * 0x0101_0101 }
    }

    /// Stores all the quads of the rows in one of the strip's vectors.
    #[inline(always)]
    pub(super) fn write<S: Simd>(self, simd: S, quads: &[S::Ints], vector: usize, lines: &mut [u8]) {
        self.write_plane::<S, 8>(simd, quads, vector, lines);
        self.write_plane::<S, 4>(simd, quads, vector, lines);
        self.write_plane::<S, 2>(simd, quads, vector, lines);
        self.write_plane::<S, 1>(simd, quads, vector, lines);
    }

    #[inline(always)]
    fn write_plane<S: Simd, const WIDTH: usize>(self, simd: S, quads: &[S::Ints], vector: usize, lines: &mut [u8]) {
        if self.bits & WIDTH == 0 {
            return;
        }
        for (line, quads) in quads[..self.quads].chunks_exact(8 / WIDTH).enumerate() {
            let mut lanes = simd.splat_int(0);
            for (index, &quad) in quads.iter().enumerate() {
                let Place { stored_at, belongs_at, mask, .. } = self.place(WIDTH, index);
                lanes = simd.or(lanes, move_bits(simd, quad, mask, belongs_at, stored_at));
            }
            simd.store_ints(lanes, &mut lines[offset::<S>(self.place(WIDTH, 0).line + line, vector)..]);
        }
    }

    /// One quad of each row in one of the strip's vectors.
    #[inline(always)]
    pub(super) fn read<S: Simd>(self, simd: S, lines: &[u8], quad: usize, vector: usize) -> S::Ints {
        let mut whole = simd.splat_int(0);
        for width in WIDTHS {
            if self.bits & width != 0 {
                let Place { line, stored_at, belongs_at, mask } = self.place(width, quad);
                let lanes = simd.load_ints(&lines[offset::<S>(line, vector)..]);
                whole = simd.or(whole, move_bits(simd, lanes, mask, stored_at, belongs_at));
            }
        }
        whole
    }

    /// All the numbers of one row.
    pub(super) fn read_row<S: Simd>(self, lines: &[u8], row: usize, numbers: &mut [u8]) {
        for (quad, numbers) in numbers.as_chunks_mut().0[..self.quads].iter_mut().enumerate() {
            let part = |width| {
                let Place { line, stored_at, belongs_at, mask } = self.place(width, quad);
                (u32::from_le_bytes(lines[offset::<S>(line, 0)..].as_chunks().0[row]) >> stored_at & mask) << belongs_at
            };
            *numbers = WIDTHS.into_iter().filter(|width| self.bits & width != 0).map(part).sum::<u32>().to_le_bytes();
        }
    }
}

/// The bits `mask << from` of each lane, moved to `mask << to`.
#[inline(always)]
fn move_bits<S: Simd>(simd: S, lanes: S::Ints, mask: u32, from: usize, to: usize) -> S::Ints {
    let moved = if from >= to { simd.shift_right(lanes, from - to) } else { simd.shift_left(lanes, to - from) };
    simd.and(moved, simd.splat_int((mask << to) as i32))
}
