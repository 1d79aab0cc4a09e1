//! The vector operations that every kernel is written in.
//!
//! Vector instructions are emitted only inside [`vectorized!`], so everything between that and a method of [`Simd`]
//! must be `#[inline(always)]`, and must not pass through a closure that is not.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use raddle_quant::BlockFormat;

pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set. Having a value proves that the processor has it.
///
/// Loads and stores use the start of their slice, need no alignment, and panic if it is too short.
pub(crate) trait Simd: Copy + Send + Sync {
    /// A vector of `f32`.
    type Floats: Copy;
    /// A vector of `i32`.
    type Ints: Copy;

    /// Lanes in a vector.
    const LANES: usize;
    /// How many vectors the registers hold.
    const REGISTERS: usize;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats;
    fn store(self, vector: Self::Floats, values: &mut [f32]);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once or twice.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum_lanes(self, vector: Self::Floats) -> f32;
    fn max_lanes(self, vector: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, bytes: &[u8]) -> Self::Ints;
    fn store_ints(self, vector: Self::Ints, bytes: &mut [u8]);
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, vector: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in copies of the sign.
    fn shift_right(self, vector: Self::Ints, bits: usize) -> Self::Ints;
    /// The lanes of `a` and `b` in turn.
    fn zip(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2];
    fn convert(self, vector: Self::Ints) -> Self::Floats;
    fn bits(self, vector: Self::Floats) -> Self::Ints;
    fn with_bits(self, vector: Self::Ints) -> Self::Floats;
    /// Adds to each lane of `sum` the dot product of its two `i16` in `a` and in `b`.
    fn dot_pairs(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// What every lane of a *tally* starts as, for a group with these activations, all within ±127.
    ///
    /// A tally is the running sum of `(code - zero) * activation` over one group of `format`, in whatever form suits
    /// the instruction set. The seed usually carries the term for `zero`.
    #[inline(always)]
    fn seed(format: &BlockFormat, activations: &[i8]) -> i32 {
        -i32::from(format.codes.zero()) * activations.iter().map(|&value| i32::from(value)).sum::<i32>()
    }
    /// Adds each lane's four codes, times its four activations, to its tally.
    fn dot_quads(
        self,
        format: &BlockFormat,
        tally: Self::Ints,
        codes: Self::Ints,
        activations: Self::Ints,
    ) -> Self::Ints;
    /// The value of a complete tally.
    #[inline(always)]
    fn total(self, _format: &BlockFormat, tally: Self::Ints) -> Self::Ints {
        tally
    }
    /// A group's scale in the form that [`add_scaled`](Self::add_scaled) takes.
    #[inline(always)]
    fn multiplier(self, _format: &BlockFormat, scale: Self::Ints) -> Self::Ints {
        scale
    }
    /// Adds the value of a complete tally, times a scale, to `sum`.
    fn add_scaled(self, format: &BlockFormat, sum: Self::Ints, tally: Self::Ints, multiplier: Self::Ints)
    -> Self::Ints;

    /// Hints that the cache line at `address`, which need not be valid, is about to be read.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}

/// Evaluates `$body` with the instructions of `$simd`.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// Evaluates `$body` with the constant `$size` set to the first of `$sizes` that is at most `$limit`, and gives that.
macro_rules! with_tile {
    ($size:ident in [$($sizes:literal),*] <= $limit:expr, $body:expr) => {
        match $limit {
            $($sizes.. => {
                const $size: usize = $sizes;
                $body;
                $size
            })*
            _ => unreachable!("a tile is never empty"),
        }
    };
}
pub(crate) use with_tile;

/// Defines methods of an x86 instruction set whose bodies are intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and each address that is followed comes
            // from a slice that has been cut to the size of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
