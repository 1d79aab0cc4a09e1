//! AVX-512 with VNNI, whose one instruction adds four byte products to each lane.

use std::arch::asm;
use std::arch::x86_64::*;

use super::amx::{Amx, MatrixUnit};
use super::{Codes, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512 {
    amx: Option<Amx>,
}

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self { amx: None })
    }

    /// The same with the matrix unit. It is no type of its own, so that no other kernel is compiled a second time.
    pub(crate) fn with_amx(self) -> Option<Self> {
        Some(Self { amx: Some(Amx::detect()?) })
    }

    intrinsics! {
        /// Each `code - zero`, as a signed byte.
        pub(crate) fn centre_codes(codes: __m512i, zero: u8) -> __m512i {
            _mm512_sub_epi8(codes, _mm512_set1_epi8(zero as i8))
        }
        /// Splits each `(code - zero) * scale`, with its lane's scale, into signed bytes: `low + 256 * high`.
        pub(crate) fn scale_codes(codes: __m512i, zero: u8, scale: __m512i) -> [__m512i; 2] {
            let scale = _mm512_mask_blend_epi16(0xaaaa_aaaa, scale, _mm512_slli_epi32::<16>(scale));
            // Adding 128 makes the high byte round to nearest, and leaves the low one in excess of 128.
            let bias = _mm512_sub_epi16(_mm512_set1_epi16(128), _mm512_mullo_epi16(scale, _mm512_set1_epi16(zero.into())));
            let (even, odd) = (_mm512_and_si512(scale, _mm512_set1_epi16(0xff)), _mm512_slli_epi16::<8>(scale));
            let even = _mm512_add_epi16(_mm512_maddubs_epi16(codes, even), bias);
            let odd = _mm512_add_epi16(_mm512_maddubs_epi16(codes, odd), bias);
            const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
            let low = _mm512_mask_blend_epi8(ODD, even, _mm512_slli_epi16::<8>(odd));
            [_mm512_xor_si512(low, _mm512_set1_epi8(i8::MIN)), _mm512_mask_blend_epi8(ODD, _mm512_srli_epi16::<8>(even), odd)]
        }
    }
}

/// The compiler splits the intrinsic in two to shorten a chain, but these kernels are bound by throughput.
#[inline]
#[target_feature(enable = "avx512vnni")]
fn dot_pairs(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;

    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const MAY_HAVE_TILES: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if these features were detected.
        unsafe { avx512(body) }
    }

    fn matrix_unit(self) -> Option<MatrixUnit> {
        Some(MatrixUnit { simd: self, _amx: self.amx? })
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32]) -> __m512 { _mm512_loadu_ps(values[..16].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }
        fn load_bf16(bytes: &[u8]) -> __m512 {
            let halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(halves))
        }
        fn load_i8(bytes: &[u8]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())))
        }
        fn store(vector: __m512, values: &mut [f32]) { _mm512_storeu_ps(values[..16].as_mut_ptr(), vector) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum_lanes(vector: __m512) -> f32 { _mm512_reduce_add_ps(vector) }
        fn max_lanes(vector: __m512) -> f32 { _mm512_reduce_max_ps(vector) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_ints(bytes: &[u8]) -> __m512i { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
        fn store_ints(vector: __m512i, bytes: &mut [u8]) {
            _mm512_storeu_si512(bytes[..64].as_mut_ptr().cast(), vector)
        }
        fn store_halves(vector: __m512i, bytes: &mut [u8]) {
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), _mm512_cvtepi32_epi16(vector))
        }
        fn store_bytes(vector: __m512i, bytes: &mut [u8]) {
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(vector))
        }
        fn load_columns(rows: &[u8], pitch: u32) -> [__m512i; 4] {
            let pitch = pitch as usize;
            let first = rows[..15 * pitch + 16].as_ptr();
            // The loads move rows between the quarters of a vector, which leaves four small transpositions.
            let mut v = [_mm512_setzero_si512(); 4];
            for (row, v) in v.iter_mut().enumerate() {
                let row = first.add(row * pitch);
                *v = _mm512_castsi128_si512(_mm_loadu_si128(row.cast()));
                *v = _mm512_inserti32x4::<1>(*v, _mm_loadu_si128(row.add(4 * pitch).cast()));
                *v = _mm512_inserti32x4::<2>(*v, _mm_loadu_si128(row.add(8 * pitch).cast()));
                *v = _mm512_inserti32x4::<3>(*v, _mm_loadu_si128(row.add(12 * pitch).cast()));
            }
            let (a, b) = (_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpacklo_epi32(v[2], v[3]));
            let (c, d) = (_mm512_unpackhi_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[2], v[3]));
            [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b), _mm512_unpacklo_epi64(c, d), _mm512_unpackhi_epi64(c, d)]
        }
        fn add_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn max_int_lanes(vector: __m512i) -> i32 { _mm512_reduce_max_epi32(vector) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(vector: __m512i, bits: usize) -> __m512i {
            _mm512_sllv_epi32(vector, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(vector: __m512i, bits: usize) -> __m512i {
            _mm512_srav_epi32(vector, _mm512_set1_epi32(bits as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn convert(vector: __m512i) -> __m512 { _mm512_cvtepi32_ps(vector) }
        fn bits(vector: __m512) -> __m512i { _mm512_castps_si512(vector) }
        fn with_bits(vector: __m512i) -> __m512 { _mm512_castsi512_ps(vector) }
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { dot_pairs(sum, a, b) }

        fn dot_quad(
            _range: Codes, tally: __m512i, codes: __m512i, _magnitudes: __m512i, activations: &[i32; 4], quad: usize
        ) -> __m512i {
            _mm512_dpbusd_epi32(tally, codes, _mm512_set1_epi32(activations[quad]))
        }
        fn add_scaled(_range: Codes, sum: __m512i, tally: __m512i, multiplier: __m512i) -> __m512i {
            _mm512_add_epi32(sum, _mm512_mullo_epi32(tally, multiplier))
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
