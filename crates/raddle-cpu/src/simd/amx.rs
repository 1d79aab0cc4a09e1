//! AMX, which multiplies tiles of signed bytes. Its intrinsics are not stable, so each is one line of assembly.
//!
//! Tiles 0 to 3 hold the sums of two tiles of tokens (4 and 5) times two of weights (6 and 7). The compiler never
//! uses a tile register, and keeps these blocks in their order.

use std::arch::asm;
use std::marker::PhantomData;

use super::Avx512;

/// Tokens in a tile.
pub(crate) const TILE_TOKENS: usize = 16;

/// Columns that are multiplied at a time.
pub(crate) const DEPTH: usize = 64;

/// Bytes in a row of a tile: one vector. Every tile has 16 rows.
const ROW: usize = 64;

/// For each of two tiles of tokens, and each token, its sums with the two tiles of weights.
#[repr(align(64))]
pub(crate) struct TileSums(pub(crate) [[[u8; ROW]; 2]; 2 * TILE_TOKENS]);

/// The proof that the processor has AMX, and that this process may use it.
#[derive(Clone, Copy)]
pub(crate) struct Amx(());

impl Amx {
    #[cfg(target_os = "linux")]
    pub(super) fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        let present = std::arch::x86_64::__cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        // SAFETY: the request takes no address. It only lets the process's threads have tile state.
        let allowed = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0;
        (present && allowed()).then_some(Self(()))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn detect() -> Option<Self> {
        None
    }
}

/// This thread's tile registers. Dropping it releases them.
pub(crate) struct Tiles {
    pub(crate) simd: Avx512,
    thread: PhantomData<*const ()>,
}

impl Tiles {
    /// # Safety
    /// This thread has no other `Tiles` while this one lives.
    pub(super) unsafe fn new(simd: Avx512, _amx: Amx) -> Self {
        // Palette 1, each tile's bytes in a row from byte 16 on, and its rows from byte 48 on.
        let mut config = [0u8; 64];
        config[0] = 1;
        for tile in 0..8 {
            config[16 + 2 * tile] = ROW as u8;
            config[48 + tile] = TILE_TOKENS as u8;
        }
        // SAFETY: `Amx` proves that the instruction may be used, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        Self { simd, thread: PhantomData }
    }

    /// Adds to the sums the products of `tokens`, whose rows are `pitch` apart, with `weights`: a line of two vectors
    /// for each four columns. `count` tokens are rounded up to whole tiles, and at most two are taken.
    #[inline(always)]
    pub(crate) fn multiply(&self, tokens: &[u8], pitch: u32, count: usize, weights: &[u8]) {
        let (pitch, weights) = (pitch as usize, &weights[..DEPTH / 4 * 2 * ROW]);
        let tile = |index: usize| &tokens[index * TILE_TOKENS * pitch..][..(TILE_TOKENS - 1) * pitch + DEPTH];
        // SAFETY: the tiles are configured, and each slice has been cut to the bytes that its tile's shape takes.
        unsafe {
            load::<4>(tile(0), pitch);
            load::<6>(weights, 2 * ROW);
            dot::<0, 4, 6>();
            load::<7>(&weights[ROW..], 2 * ROW);
            dot::<1, 4, 7>();
            if count > TILE_TOKENS {
                load::<5>(tile(1), pitch);
                dot::<2, 5, 6>();
                dot::<3, 5, 7>();
            }
        }
    }

    /// Moves out the sums of `count` tokens, rounded up as in [`multiply`](Self::multiply), and leaves zeros.
    #[inline(always)]
    pub(crate) fn take(&self, count: usize, sums: &mut TileSums) {
        let (first, second) = sums.0.as_flattened_mut().as_flattened_mut().split_at_mut(TILE_TOKENS * 2 * ROW);
        // SAFETY: the tiles are configured, and each half has room for two tiles side by side.
        unsafe {
            take::<0>(first);
            take::<1>(&mut first[ROW..]);
            if count > TILE_TOKENS {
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
unsafe fn dot<const SUMS: usize, const TOKENS: usize, const WEIGHTS: usize>() {
    // SAFETY: the caller's promise.
    unsafe {
        asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const TOKENS, const WEIGHTS, options(nomem, nostack, preserves_flags))
    };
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
