//! AMX, which multiplies tiles of signed bytes or of `bf16`. Its intrinsics are not stable, so each is one line of assembly.
//!
//! Tiles 0 to 3 hold the sums of two tiles of tokens (4 and 5) times two of weights (6 and 7). The compiler never
//! uses a tile register, and keeps these blocks in their order.

use std::arch::asm;
use std::marker::PhantomData;

use super::Avx512;

/// Rows in a tile of tokens or of sums.
pub(crate) const TILE_ROWS: usize = 16;

/// The most bytes of each token that are multiplied at a time.
pub(crate) const DEPTH: usize = 64;

/// Bytes in a row of weights or of sums: one vector.
const ROW: usize = 64;

/// For each row of two tiles of tokens, its sums with the two tiles of weights.
#[repr(align(64))]
pub(crate) struct TileSums(pub(crate) [[[u8; ROW]; 2]; 2 * TILE_ROWS]);

impl Default for TileSums {
    #[inline(always)]
    fn default() -> Self {
        Self([[[0; ROW]; 2]; 2 * TILE_ROWS])
    }
}

/// What tiles of tokens and of weights hold.
#[derive(Clone, Copy)]
pub(crate) enum Elements {
    /// Signed bytes, summed in `i32`.
    Bytes,
    /// `bf16`, summed in `f32`.
    Bf16,
}

/// The proof that the processor has AMX, and that this process may use it.
#[derive(Clone, Copy)]
pub(crate) struct Amx(());

impl Amx {
    #[cfg(target_os = "linux")]
    pub(super) fn detect() -> Option<Self> {
        const BF16_TILE_AND_INT8: u32 = 0b1101 << 22;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        let present = std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8;
        // SAFETY: the request takes no address. It only lets the process's threads have tile state.
        let allowed = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0;
        (present && allowed()).then_some(Self(()))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn detect() -> Option<Self> {
        None
    }
}

/// AMX together with the vectors that feed it.
#[derive(Clone, Copy)]
pub(crate) struct MatrixUnit {
    pub(crate) simd: Avx512,
    pub(super) _amx: Amx,
}

/// This thread's tile registers. Dropping it releases them.
pub(crate) struct Tiles {
    simd: Avx512,
    /// Bytes in a row of a tile of tokens.
    depth: usize,
    thread: PhantomData<*const ()>,
}

impl Tiles {
    /// Tiles that multiply `depth` bytes of each token at a time: whole words, and at most [`DEPTH`].
    ///
    /// # Safety
    /// This thread has no other `Tiles` while this one lives.
    pub(crate) unsafe fn new(unit: MatrixUnit, depth: usize) -> Self {
        assert!((4..=DEPTH).contains(&depth) && depth.is_multiple_of(4));
        // Palette 1, each tile's bytes in a row from byte 16 on, and its rows from byte 48 on.
        let mut config = [0u8; 64];
        config[0] = 1;
        for tile in 0..8 {
            config[16 + 2 * tile] = if matches!(tile, 4 | 5) { depth } else { ROW } as u8;
            config[48 + tile] = if matches!(tile, 6 | 7) { depth / 4 } else { TILE_ROWS } as u8;
        }
        // SAFETY: the unit proves that the instruction may be used, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        Self { simd: unit.simd, depth, thread: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn simd(&self) -> Avx512 {
        self.simd
    }

    /// Adds to the sums the products of `tokens`, whose rows are `pitch` apart, with `weights`: a line of two vectors
    /// for each word of a row. `rows` are rounded up to whole tiles, and at most two are taken.
    #[inline(always)]
    pub(crate) fn multiply(&self, elements: Elements, (tokens, pitch): (&[u8], usize), rows: usize, weights: &[u8]) {
        let (weights, pitch) = (&weights[..self.depth / 4 * 2 * ROW], pitch as u32 as usize);
        let tile = |index: usize| &tokens[index * TILE_ROWS * pitch..][..(TILE_ROWS - 1) * pitch + self.depth];
        // SAFETY: the tiles are configured, and each slice has been cut to the bytes that its tile's shape takes.
        unsafe {
            load::<4>(tile(0), pitch);
            load::<6>(weights, 2 * ROW);
            dot::<0, 4, 6>(elements);
            load::<7>(&weights[ROW..], 2 * ROW);
            dot::<1, 4, 7>(elements);
            if rows > TILE_ROWS {
                load::<5>(tile(1), pitch);
                dot::<2, 5, 6>(elements);
                dot::<3, 5, 7>(elements);
            }
        }
    }

    /// Moves out `rows` rows of sums, rounded up as in [`multiply`](Self::multiply), and leaves zeros.
    #[inline(always)]
    pub(crate) fn take(&self, rows: usize, sums: &mut TileSums) {
        let (first, second) = sums.0.as_flattened_mut().as_flattened_mut().split_at_mut(TILE_ROWS * 2 * ROW);
        // SAFETY: the tiles are configured, and each half has room for two tiles side by side.
        unsafe {
            if rows > 0 {
                take::<0>(first);
                take::<1>(&mut first[ROW..]);
            }
            if rows > TILE_ROWS {
                take::<2>(second);
                take::<3>(&mut second[ROW..]);
            }
        }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: it touches no memory. Without it, every switch of threads would save 8 KiB more.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}

/// # Safety
/// The tiles are configured, and `rows` holds the tile's rows.
#[inline(always)]
unsafe fn load<const TILE: usize>(rows: &[u8], pitch: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) rows.as_ptr(), in(reg) pitch, options(readonly, nostack, preserves_flags));
    }
}

/// # Safety
/// The tiles are configured, and their shapes agree.
#[inline(always)]
unsafe fn dot<const SUMS: usize, const TOKENS: usize, const WEIGHTS: usize>(elements: Elements) {
    // SAFETY: the caller's promise.
    unsafe {
        match elements {
            Elements::Bytes => {
                asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const TOKENS, const WEIGHTS, options(nomem, nostack, preserves_flags))
            }
            Elements::Bf16 => {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const TOKENS, const WEIGHTS, options(nomem, nostack, preserves_flags))
            }
        }
    }
}

/// # Safety
/// The tiles are configured, and `rows` has room for the tile's rows, two vectors apart.
#[inline(always)]
unsafe fn take<const TILE: usize>(rows: &mut [u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        asm!("tilestored [{} + {}], tmm{}", in(reg) rows.as_mut_ptr(), in(reg) 2 * ROW, const TILE, options(nostack, preserves_flags));
        asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags));
    }
}
