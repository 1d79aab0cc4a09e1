//! NEON with the dot-product extension, whose one instruction adds four products of signed bytes to each lane.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Codes, Simd, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Adds to each lane of `sum` the dot product of its bytes in `codes` with those of lane `LANE` of `activations`.
/// The intrinsic for this is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: usize>(mut sum: int32x4_t, codes: int32x4_t, activations: int32x4_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) codes, in(vreg) activations, const LANE,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sum
}

impl Simd for Neon {
    type Floats = float32x4_t;
    type Ints = int32x4_t;

    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const UNSIGNED_CODES: bool = false;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn neon<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only if this feature was detected.
        unsafe { neon(body) }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn load(values: &[f32]) -> float32x4_t { vld1q_f32(values[..4].as_ptr()) }
        fn load_f16(bytes: &[u8]) -> float32x4_t { vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(bytes[..8].as_ptr()))) }
        fn load_bf16(bytes: &[u8]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(bytes[..8].as_ptr()))))
        }
        fn load_i8(bytes: &[u8]) -> float32x4_t {
            let codes = vcreate_s8(bytemuck::pod_read_unaligned::<u32>(&bytes[..4]).into());
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(codes))))
        }
        fn store(vector: float32x4_t, values: &mut [f32]) { vst1q_f32(values[..4].as_mut_ptr(), vector) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn sum_lanes(vector: float32x4_t) -> f32 { vaddvq_f32(vector) }
        fn max_lanes(vector: float32x4_t) -> f32 { vmaxnmvq_f32(vector) }

        fn splat_int(value: i32) -> int32x4_t { vdupq_n_s32(value) }
        fn load_ints(bytes: &[u8]) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())) }
        fn store_ints(vector: int32x4_t, bytes: &mut [u8]) {
            vst1q_u8(bytes[..16].as_mut_ptr(), vreinterpretq_u8_s32(vector))
        }
        fn store_halves(vector: int32x4_t, bytes: &mut [u8]) {
            vst1_u8(bytes[..8].as_mut_ptr(), vreinterpret_u8_s16(vmovn_s32(vector)))
        }
        fn store_bytes(vector: int32x4_t, bytes: &mut [u8]) {
            let halves = vmovn_s32(vector);
            let word = vget_lane_u32::<0>(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))));
            bytes[..4].copy_from_slice(&word.to_le_bytes())
        }
        fn load_columns(rows: &[u8], pitch: u32) -> [int32x4_t; 4] {
            let pitch = pitch as usize;
            let first = rows[..3 * pitch + 16].as_ptr();
            let mut v = [vdupq_n_s32(0); 4];
            for (row, v) in v.iter_mut().enumerate() {
                *v = vreinterpretq_s32_u8(vld1q_u8(first.add(row * pitch)));
            }
            let (a, b) = (vzip1q_s32(v[0], v[2]), vzip1q_s32(v[1], v[3]));
            let (c, d) = (vzip2q_s32(v[0], v[2]), vzip2q_s32(v[1], v[3]));
            [vzip1q_s32(a, b), vzip2q_s32(a, b), vzip1q_s32(c, d), vzip2q_s32(c, d)]
        }
        fn add_ints(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn max_ints(a: int32x4_t, b: int32x4_t) -> int32x4_t { vmaxq_s32(a, b) }
        fn max_int_lanes(vector: int32x4_t) -> i32 { vmaxvq_s32(vector) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn shift_left(vector: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(vector, vdupq_n_s32(bits as i32)) }
        fn shift_right(vector: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(vector, vdupq_n_s32(-(bits as i32))) }
        fn look_up(table: &[u8; 16], indices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(indices)))
        }
        fn convert(vector: int32x4_t) -> float32x4_t { vcvtq_f32_s32(vector) }
        fn bits(vector: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(vector) }
        fn with_bits(vector: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(vector) }
        fn dot_pairs(sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        }

        fn dot_quad(
            _range: Codes, tally: int32x4_t, codes: int32x4_t, _magnitudes: int32x4_t,
            activations: &[i32; 4], quad: usize
        ) -> int32x4_t {
            let activations = vld1q_s32(activations.as_ptr());
            match quad {
                0 => sdot::<0>(tally, codes, activations),
                1 => sdot::<1>(tally, codes, activations),
                2 => sdot::<2>(tally, codes, activations),
                _ => sdot::<3>(tally, codes, activations),
            }
        }
        fn add_scaled(_range: Codes, sum: int32x4_t, tally: int32x4_t, multiplier: int32x4_t) -> int32x4_t {
            vmlaq_s32(sum, tally, multiplier)
        }

        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}
