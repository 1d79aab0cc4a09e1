//! Small unsigned numbers of any width, interleaved over the rows of a strip without a spare bit.
//!
//! A *quad* is four numbers of one row in the bytes of a lane, which is what a dot-product instruction takes. A *line*
//! has a lane for every row of the strip. A number's bits are dealt to planes that are 8, 4, 2 or 1 bits wide, the low
//! bits to the widest, and each line of a plane holds as many quads as fit in a byte.

use super::format::strip_rows;
use crate::simd::Simd;

/// The size of a line.
pub(super) const fn line_bytes<S: Simd>() -> usize {
    4 * strip_rows::<S>()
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

/// Evaluates `$body` for each plane that `$planes` has, with a constant `$width`.
macro_rules! for_each_plane {
    ($width:ident in $planes:expr, $body:block) => {
        for $width in [8, 4, 2, 1] {
            if $planes.bits & $width != 0 $body
        }
    };
}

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

    /// Stores all the numbers of one row.
    #[inline(always)]
    pub(super) fn write_row<S: Simd>(self, numbers: &[u8], row: usize, lines: &mut [u8]) {
        let quads = &numbers.as_chunks::<4>().0[..self.quads];
        let lines = &mut lines[..self.lines() * line_bytes::<S>()];
        for_each_plane!(width in self, {
            for first in (0..self.quads).step_by(8 / width) {
                let mut lane = 0;
                for (index, quad) in quads[first..][..8 / width].iter().enumerate() {
                    let place = self.place(width, index);
                    lane |= (u32::from_le_bytes(*quad) >> place.belongs_at & place.mask) << place.stored_at;
                }
                let start = self.place(width, first).line * line_bytes::<S>() + 4 * (row % strip_rows::<S>());
                lines[start..][..4].copy_from_slice(&lane.to_le_bytes());
            }
        });
    }

    /// Undoes [`write_row`](Self::write_row).
    pub(super) fn read_row<S: Simd>(self, lines: &[u8], row: usize, numbers: &mut [u8]) {
        for (quad, numbers) in numbers.as_chunks_mut().0[..self.quads].iter_mut().enumerate() {
            let mut whole = 0;
            for_each_plane!(width in self, {
                let place = self.place(width, quad);
                let lane = u32::from_le_bytes(lines[place.line * line_bytes::<S>()..].as_chunks().0[row]);
                whole |= (lane >> place.stored_at & place.mask) << place.belongs_at;
            });
            *numbers = whole.to_le_bytes();
        }
    }

    /// One quad of each row in one of the strip's vectors.
    #[inline(always)]
    pub(super) fn read<S: Simd>(self, simd: S, lines: &[u8], quad: usize, vector: usize) -> S::Ints {
        let mut whole = simd.splat_int(0);
        for_each_plane!(width in self, {
            let Place { line, stored_at, belongs_at, mask } = self.place(width, quad);
            let lanes = simd.load_ints(&lines[line * line_bytes::<S>() + vector * 4 * S::LANES..]);
            let moved = match stored_at.checked_sub(belongs_at) {
                Some(down) => simd.shift_right(lanes, down),
                None => simd.shift_left(lanes, belongs_at - stored_at),
            };
            whole = simd.or(whole, simd.and(moved, simd.splat_int((mask << belongs_at) as i32)));
        });
        whole
    }
}
