//! AVX-512 with VNNI, whose one instruction adds four byte products to each lane.

use std::arch::x86_64::*;

use raddle_quant::BlockFormat;

use super::{Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;

    const LANES: usize = 16;
    const REGISTERS: usize = 32;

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

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32]) -> __m512 { _mm512_loadu_ps(values[..16].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }
        fn load_bf16(bytes: &[u8]) -> __m512 {
            let halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(halves))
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
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(vector: __m512i, bits: usize) -> __m512i {
            _mm512_sllv_epi32(vector, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(vector: __m512i, bits: usize) -> __m512i {
            _mm512_srav_epi32(vector, _mm512_set1_epi32(bits as i32))
        }
        fn zip(a: __m512i, b: __m512i) -> [__m512i; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        }
        fn convert(vector: __m512i) -> __m512 { _mm512_cvtepi32_ps(vector) }
        fn bits(vector: __m512) -> __m512i { _mm512_castps_si512(vector) }
        fn with_bits(vector: __m512i) -> __m512 { _mm512_castsi512_ps(vector) }
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(sum, a, b) }

        fn dot_quads(_format: &BlockFormat, tally: __m512i, codes: __m512i, activations: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(tally, codes, activations)
        }
        fn add_scaled(_format: &BlockFormat, sum: __m512i, tally: __m512i, multiplier: __m512i) -> __m512i {
            _mm512_add_epi32(sum, _mm512_mullo_epi32(tally, multiplier))
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
