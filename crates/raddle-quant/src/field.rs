//! Where a block keeps the bits of a row of small numbers, and what those bits stand for.

use std::ops::Range;

/// A row of small numbers in a block: the codes, the scales or the minimums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// A number's bits are the union of what these hold of it.
    pub parts: &'static [Part],
    /// What the bits stand for.
    pub encoding: Encoding,
}

/// Which integer the bits of a number stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The bits, read as unsigned, less this.
    Excess(u8),
    /// The bits, a whole byte, in two's complement.
    Signed,
    /// The entry that the bits pick.
    Table(&'static [i8; 16]),
}

/// Some of the bits of some of a field's numbers.
///
/// A *run* of numbers lies in consecutive bytes. The next run lies in the next bits of the same bytes, and so on for
/// `layers` runs. Then the pattern repeats in the bytes that follow. [`place`](Self::place) is that formula.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The numbers that have bits here.
    pub numbers: Range<usize>,
    /// How many bits each has here.
    pub width: u32,
    /// Which of the number's bits the lowest of them is.
    pub shift: u32,
    /// Where the first number's bits begin.
    pub start: Place,
    /// Numbers in a run.
    pub run: usize,
    /// Runs that share their bytes.
    pub layers: usize,
}

/// One bit of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The byte in the block.
    pub byte: usize,
    /// The bit in the byte, from the least significant.
    pub bit: u32,
}

impl Part {
    /// The low `width` bits of `count` numbers, filling the bytes from `byte` on.
    pub(crate) const fn dense(count: usize, width: u32, byte: usize, run: usize) -> Self {
        Self { numbers: 0..count, width, shift: 0, start: Place { byte, bit: 0 }, run, layers: 8 / width as usize }
    }

    /// The low `width` bits of `numbers`, each in a byte of its own, where they begin at `bit`.
    pub(crate) const fn sparse(numbers: Range<usize>, width: u32, byte: usize, bit: u32) -> Self {
        Self { run: numbers.end - numbers.start, numbers, width, shift: 0, start: Place { byte, bit }, layers: 1 }
    }

    /// The same, but for the bits that lie above a number's low `shift`.
    pub(crate) const fn above(self, shift: u32) -> Self {
        Self { shift, ..self }
    }

    /// Where the bits of `number`, which is one of [`numbers`](Self::numbers), begin. They end in the same byte.
    #[inline(always)]
    pub const fn place(&self, number: usize) -> Place {
        let (run, within) = ((number - self.numbers.start) / self.run, (number - self.numbers.start) % self.run);
        Place {
            byte: self.start.byte + run / self.layers * self.run + within,
            bit: self.start.bit + (run % self.layers) as u32 * self.width,
        }
    }

    /// The lowest [`width`](Self::width) bits.
    #[inline(always)]
    pub const fn mask(&self) -> u8 {
        u8::MAX >> (8 - self.width)
    }

    #[inline(always)]
    fn add_to(&self, block: &[u8], numbers: &mut [u8]) {
        for first in self.numbers.clone().step_by(self.run) {
            let Place { byte, bit } = self.place(first);
            for (number, byte) in numbers[first..][..self.run].iter_mut().zip(&block[byte..][..self.run]) {
                *number |= (byte >> bit & self.mask()) << self.shift;
            }
        }
    }
}

impl Field {
    /// Bits in a number.
    #[inline(always)]
    pub const fn bits(&self) -> u32 {
        let (mut bits, mut index) = (0, 0);
        while index < self.parts.len() {
            let top = self.parts[index].shift + self.parts[index].width;
            bits = if top > bits { top } else { bits };
            index += 1;
        }
        bits
    }

    /// What to subtract from an unpacked number to get its [`level`](Self::level), unless it picks from a table.
    #[inline(always)]
    pub const fn zero(&self) -> u8 {
        match self.encoding {
            Encoding::Excess(zero) => zero,
            Encoding::Signed => 0x80,
            Encoding::Table(_) => 0,
        }
    }

    /// The integer that an unpacked number stands for.
    #[inline(always)]
    pub const fn level(&self, number: u8) -> i8 {
        match self.encoding {
            Encoding::Table(levels) => levels[number as usize % levels.len()],
            _ => number.wrapping_sub(self.zero()) as i8,
        }
    }

    /// Gathers the bits of each number. A signed one has its top bit flipped, so that all come out unsigned.
    #[inline(always)]
    pub(crate) fn unpack(&self, block: &[u8], numbers: &mut [u8]) {
        numbers.fill(0);
        // The compiler unrolls a loop over two parts but not over three, whose places it then divides out at run time.
        let (early, late) = self.parts.split_at(self.parts.len() / 2);
        for part in early {
            part.add_to(block, numbers);
        }
        for part in late {
            part.add_to(block, numbers);
        }
        if self.encoding == Encoding::Signed {
            numbers.iter_mut().for_each(|number| *number ^= 0x80);
        }
    }
}
