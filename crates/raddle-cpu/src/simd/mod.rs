//! The vector operations that every kernel is written in.
//!
//! Vector instructions are emitted only inside [`vectorized!`], so everything between that and a method of [`Simd`]
//! must be `#[inline(always)]`, and must not pass through a closure that is not.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx2::AvxVnni, avx512::Avx512};

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

/// The range of the codes in a dot product of bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Codes {
    /// Below 128, or any at all where the instruction set has [`Simd::UNSIGNED_CODES`].
    Plain,
    /// Whole bytes with a sign.
    Signed,
}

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
    /// Whether [`dot_quad`](Self::dot_quad) takes codes of 128 and more as they are.
    const UNSIGNED_CODES: bool = true;
    /// Whether [`dot_quad`](Self::dot_quad) needs the [`magnitudes`](Self::magnitudes) of [`Codes::Signed`].
    const NEEDS_MAGNITUDES: bool = false;
    /// The most that either half of a tally's products may add up to, for [`Codes::Plain`].
    const TALLY_LIMIT: usize = i32::MAX as usize / 2;
    /// Whether it is only there for processors that have none of the others, and so not worth specialised kernels.
    const IS_FALLBACK: bool = false;
    /// Whether there can be a matrix unit.
    #[cfg(target_arch = "x86_64")]
    const MAY_HAVE_TILES: bool = false;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// The matrix unit, if there is one and it is to be used.
    #[cfg(target_arch = "x86_64")]
    fn matrix_unit(self) -> Option<amx::MatrixUnit> {
        None
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8]) -> Self::Floats;
    fn load_i8(self, bytes: &[u8]) -> Self::Floats;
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
    /// Stores the low 16 bits of each lane.
    fn store_halves(self, vector: Self::Ints, bytes: &mut [u8]);
    /// Stores the low 8 bits of each lane.
    fn store_bytes(self, vector: Self::Ints, bytes: &mut [u8]);
    /// Transposes the first 16 bytes of a row for each lane: vector `i` has word `i` of each row.
    fn load_columns(self, rows: &[u8], pitch: u32) -> [Self::Ints; 4];
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn max_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn max_int_lanes(self, vector: Self::Ints) -> i32;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, vector: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in copies of the sign.
    fn shift_right(self, vector: Self::Ints, bits: usize) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Ints) -> Self::Ints;
    fn convert(self, vector: Self::Ints) -> Self::Floats;
    fn bits(self, vector: Self::Floats) -> Self::Ints;
    fn with_bits(self, vector: Self::Ints) -> Self::Floats;
    /// Adds to each lane of `sum` the dot product of its two `i16` in `a` and in `b`.
    fn dot_pairs(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;

    /// What every lane of a *tally* starts as, for [`Codes::Plain`]. The `halves` are the sums of the first two and of
    /// the last two activations in each quad of the group.
    ///
    /// A tally is a running sum of `(code - zero) * activation`, in whatever form suits the instruction set. The seed
    /// carries the term for `zero`. With [`Codes::Signed`] a tally starts as 0.
    #[inline(always)]
    fn seed(zero: u8, halves: [i16; 2]) -> i32 {
        -i32::from(zero) * i32::from(halves[0] + halves[1])
    }
    /// The magnitude of each signed byte, where that is needed.
    #[inline(always)]
    fn magnitudes(self, codes: Self::Ints) -> Self::Ints {
        codes
    }
    /// Adds to each lane's tally its four codes times the four bytes of `activations[quad]`.
    fn dot_quad(
        self,
        range: Codes,
        tally: Self::Ints,
        codes: Self::Ints,
        magnitudes: Self::Ints,
        activations: &[i32; 4],
        quad: usize,
    ) -> Self::Ints;
    /// The value of a complete tally.
    #[inline(always)]
    fn total(self, _range: Codes, tally: Self::Ints) -> Self::Ints {
        tally
    }
    /// A group's scale in the form that [`add_scaled`](Self::add_scaled) takes.
    #[inline(always)]
    fn multiplier(self, _range: Codes, scale: Self::Ints) -> Self::Ints {
        scale
    }
    /// Adds the value of a complete tally, times a scale, to `sum`.
    fn add_scaled(self, range: Codes, sum: Self::Ints, tally: Self::Ints, multiplier: Self::Ints) -> Self::Ints;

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

/// Defines methods of an instruction set whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name(self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and each address that is followed comes
            // from a slice that has been cut to the size of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
