//! AVX2, with or without AVX-VNNI.
//!
//! Without, it multiplies bytes only into saturating 16-bit sums of two products. For [`Codes::Plain`] a tally is then
//! two `i16` in each lane, widened once when it is complete. They may wrap on the way: the seed takes out the zero
//! point, and what is left fits. Otherwise every product is widened at once.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Avx512, Codes, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool = false>(());

pub(crate) type AvxVnni = Avx2<true>;

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (present && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }

    /// Whether a tally is two `i16`.
    #[inline(always)]
    fn is_narrow(range: Codes) -> bool {
        !VNNI && range == Codes::Plain
    }
}

/// Hides where `vector` came from. Otherwise the compiler regroups a tally's additions into a tree, which needs every
/// operand of a group at once, and spills them.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut vector: __m256i) -> __m256i {
    // SAFETY: it holds no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// The compiler splits the intrinsic in two to shorten a chain, but these kernels are bound by throughput.
#[inline]
#[target_feature(enable = "avxvnni")]
fn dot_pairs(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = __m256;
    type Ints = __m256i;

    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const UNSIGNED_CODES: bool = VNNI;
    const NEEDS_MAGNITUDES: bool = !VNNI;
    const TALLY_LIMIT: usize = if VNNI { i32::MAX as usize / 2 } else { i16::MAX as usize };

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn avx_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if these features were detected.
        unsafe { if VNNI { avx_vnni(body) } else { avx2(body) } }
    }

    #[inline(always)]
    fn seed(zero: u8, halves: [i16; 2]) -> i32 {
        let terms = [halves[0].wrapping_mul(-i16::from(zero)), halves[1].wrapping_mul(-i16::from(zero))];
        if VNNI { Avx512::seed(zero, halves) } else { bytemuck::cast(terms) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(values: &[f32]) -> __m256 { _mm256_loadu_ps(values[..8].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn load_bf16(bytes: &[u8]) -> __m256 {
            let halves = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(halves))
        }
        fn load_i8(bytes: &[u8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast())))
        }
        fn store(vector: __m256, values: &mut [f32]) { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn sum_lanes(vector: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lanes(vector: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn splat_int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn load_ints(bytes: &[u8]) -> __m256i { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        fn store_ints(vector: __m256i, bytes: &mut [u8]) {
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), vector)
        }
        fn store_halves(vector: __m256i, bytes: &mut [u8]) {
            let low = _mm256_and_si256(vector, _mm256_set1_epi32(0xffff));
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), halves)
        }
        fn store_bytes(vector: __m256i, bytes: &mut [u8]) {
            let low = _mm256_shuffle_epi8(vector, _mm256_set1_epi32(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            _mm_storel_epi64(bytes[..8].as_mut_ptr().cast(), joined)
        }
        fn load_columns(rows: &[u8], pitch: u32) -> [__m256i; 4] {
            let pitch = pitch as usize;
            let first = rows[..7 * pitch + 16].as_ptr();
            let mut v = [_mm256_setzero_si256(); 4];
            for (row, v) in v.iter_mut().enumerate() {
                *v = _mm256_loadu2_m128i(first.add((row + 4) * pitch).cast(), first.add(row * pitch).cast());
            }
            let (a, b) = (_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3]));
            [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)]
        }
        fn add_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn max_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn max_int_lanes(vector: __m256i) -> i32 {
            let four = _mm_max_epi32(_mm256_castsi256_si128(vector), _mm256_extracti128_si256::<1>(vector));
            let two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_epi64::<32>(two)))
        }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift_left(vector: __m256i, bits: usize) -> __m256i {
            _mm256_sllv_epi32(vector, _mm256_set1_epi32(bits as i32))
        }
        fn shift_right(vector: __m256i, bits: usize) -> __m256i {
            _mm256_srav_epi32(vector, _mm256_set1_epi32(bits as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn convert(vector: __m256i) -> __m256 { _mm256_cvtepi32_ps(vector) }
        fn bits(vector: __m256) -> __m256i { _mm256_castps_si256(vector) }
        fn with_bits(vector: __m256i) -> __m256 { _mm256_castsi256_ps(vector) }
        fn dot_pairs(sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI { dot_pairs(sum, a, b) } else { _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)) }
        }

        fn magnitudes(codes: __m256i) -> __m256i { _mm256_abs_epi8(codes) }
        fn dot_quad(
            range: Codes, tally: __m256i, codes: __m256i, magnitudes: __m256i, activations: &[i32; 4], quad: usize
        ) -> __m256i {
            let activations = _mm256_set1_epi32(activations[quad]);
            if VNNI {
                _mm256_dpbusd_avx_epi32(tally, codes, activations)
            } else if range == Codes::Plain {
                opaque(_mm256_add_epi16(tally, _mm256_maddubs_epi16(codes, activations)))
            } else {
                // With the sign moved to the activation, two products are at most 2 * 128 * 127.
                let pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(activations, codes));
                opaque(_mm256_add_epi32(tally, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            }
        }
        fn total(range: Codes, tally: __m256i) -> __m256i {
            if Self::is_narrow(range) { _mm256_madd_epi16(tally, _mm256_set1_epi16(1)) } else { tally }
        }
        fn multiplier(range: Codes, scale: __m256i) -> __m256i {
            let twice = _mm256_blend_epi16::<0xaa>(scale, _mm256_slli_epi32::<16>(scale));
            if Self::is_narrow(range) { twice } else { scale }
        }
        fn add_scaled(range: Codes, sum: __m256i, tally: __m256i, multiplier: __m256i) -> __m256i {
            let scaled = if Self::is_narrow(range) {
                _mm256_madd_epi16(tally, multiplier)
            } else {
                _mm256_mullo_epi32(tally, multiplier)
            };
            _mm256_add_epi32(sum, scaled)
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
