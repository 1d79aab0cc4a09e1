//! Arithmetic that several kernels share, so that they round alike.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use half::{bf16, f16};
use raddle_backend::HostOperand;
use raddle_ir::{Activation, DType, Pairing};

use crate::memory::LINE;
use crate::simd::{MAX_LANES, Simd};

/// `2^x`, within 3e-7 of its size. It is exactly 1 at 0, and exactly 0 from -127 down.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Adding this rounds to an integer, and leaves it in the low bits with the bias of an exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // The polynomial nearest to `2^r` on ±1/2 that is 1 at 0, highest term first.
    const SERIES: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2 - 2e-7, 1.0];
    let x = simd.min(simd.splat(128.0), simd.max(simd.splat(-127.0), x));
    let rounded = simd.add(x, simd.splat(ROUNDER));
    let rest = simd.sub(x, simd.sub(rounded, simd.splat(ROUNDER)));
    let mut power = simd.splat(SERIES[0]);
    for &coefficient in &SERIES[1..] {
        power = simd.mul_add(power, rest, simd.splat(coefficient));
    }
    simd.mul(power, simd.with_bits(simd.shift_left(simd.bits(rounded), 23)))
}

/// A vector from the start of `values`, with zeros past their end.
#[inline(always)]
pub(crate) fn load_some<S: Simd>(simd: S, values: &[f32]) -> S::Floats {
    if values.len() >= S::LANES {
        return simd.load(values);
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    simd.load(&padded)
}

/// Stores as much of a vector as fits `values`.
#[inline(always)]
pub(crate) fn store_some<S: Simd>(simd: S, vector: S::Floats, values: &mut [f32]) {
    if values.len() >= S::LANES {
        return simd.store(vector, values);
    }
    let mut padded = [0.0; MAX_LANES];
    simd.store(vector, &mut padded);
    values.copy_from_slice(&padded[..values.len()]);
}

/// Applies `op` in place.
#[inline(always)]
pub(crate) fn activate<S: Simd>(simd: S, op: Activation, values: &mut [f32]) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        simd.store(activation(simd, op, simd.load(vector)), vector);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        store_some(simd, activation(simd, op, load_some(simd, rest)), rest);
    }
}

#[inline(always)]
fn activation<S: Simd>(simd: S, op: Activation, x: S::Floats) -> S::Floats {
    let one = simd.splat(1.0);
    match op {
        Activation::Silu => simd.div(x, logistic_divisor(simd, x, 1.0)),
        Activation::Relu => simd.max(simd.splat(0.0), x),
        Activation::Gelu => gelu(simd, x),
        Activation::GeluTanh => {
            let cubic = simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(0.044_715), one));
            simd.div(x, logistic_divisor(simd, cubic, SQRT_2 * FRAC_2_SQRT_PI))
        }
        Activation::Sigmoid => simd.div(one, logistic_divisor(simd, x, 1.0)),
        Activation::SoftCap(cap) => {
            simd.sub(simd.div(simd.splat(2.0 * cap), logistic_divisor(simd, x, 2.0 / cap)), simd.splat(cap))
        }
    }
}

/// `1 + exp(-slope * x)`.
#[inline(always)]
fn logistic_divisor<S: Simd>(simd: S, x: S::Floats, slope: f32) -> S::Floats {
    simd.add(simd.splat(1.0), exp2(simd, simd.mul(x, simd.splat(-slope * LOG2_E))))
}

/// `max(x, 0) - |x| erfc(|x| / √2) / 2`, with Abramowitz and Stegun's 7.1.26 for `erfc`, which is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(simd.sub(zero, x), x);
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut tail = zero;
    for coefficient in SERIES {
        tail = simd.mul(simd.add(tail, simd.splat(coefficient / 2.0)), t);
    }
    let bell = exp2(simd, simd.mul(simd.mul(x, x), simd.splat(-LOG2_E / 2.0)));
    simd.sub(simd.max(zero, x), simd.mul(size, simd.mul(tail, bell)))
}

/// The sum of the squares of `x`.
#[inline(always)]
pub(crate) fn sum_of_squares<S: Simd>(simd: S, x: &[f32]) -> f32 {
    dot(simd, x, x)
}

/// The dot product of two slices of one length.
#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [simd.splat(0.0); 4];
    let (a, b) = (a.chunks_exact(4 * S::LANES), b.chunks_exact(4 * S::LANES));
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(a, b)| a * b).sum();
    for (a, b) in a.zip(b) {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = simd.mul_add(simd.load(&a[index * S::LANES..]), simd.load(&b[index * S::LANES..]), *sum);
        }
    }
    simd.sum_lanes(simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]))) + rest
}

/// Prefetches the columns that `part` has of a row of `operand`, two rows on. Rows are too far apart for the processor
/// to foresee.
#[inline(always)]
pub(crate) fn prefetch_later_row<S: Simd>(simd: S, operand: &HostOperand, part: &[f32]) {
    let later = part.as_ptr().wrapping_add(2 * operand.layout.stride as usize).cast::<u8>();
    (0..size_of_val(part)).step_by(LINE).for_each(|offset| simd.prefetch(later.wrapping_add(offset)));
}

/// `out = x / sqrt(mean(x²) + eps) * weight`.
#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(simd: S, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let factor = (sum_of_squares(simd, x) / x.len() as f32 + eps).sqrt().recip();
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
        *out = x * factor * weight;
    }
}

/// `out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
#[inline(always)]
pub(crate) fn layer_norm<S: Simd>(simd: S, x: &[f32], [weight, bias]: [&[f32]; 2], eps: f32, out: &mut [f32]) {
    let (vectors, mut sums) = (x.chunks_exact(S::LANES), simd.splat(0.0));
    let rest: f32 = vectors.remainder().iter().sum();
    for vector in vectors {
        sums = simd.add(sums, simd.load(vector));
    }
    let mean = (simd.sum_lanes(sums) + rest) / x.len() as f32;
    out.iter_mut().zip(x).for_each(|(out, x)| *out = x - mean);
    let factor = (sum_of_squares(simd, out) / x.len() as f32 + eps).sqrt().recip();
    for ((out, weight), bias) in out.iter_mut().zip(weight).zip(bias) {
        *out = *out * factor * weight + bias;
    }
}

/// Rotates the first columns of a head in place, as many as the table of cosines and sines has.
#[inline(always)]
pub(crate) fn rotate(pairing: Pairing, table: &[f32], head: &mut [f32]) {
    let half = table.len() / 2;
    let angles = table[..half].iter().zip(&table[half..]);
    let turn = |a: f32, b: f32, (cos, sin): (&f32, &f32)| [a * cos - b * sin, b * cos + a * sin];
    match pairing {
        Pairing::Neighbours => {
            for (pair, angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                *pair = turn(pair[0], pair[1], angle);
            }
        }
        Pairing::Halves => {
            let (low, high) = head.split_at_mut(half);
            for ((low, high), angle) in low.iter_mut().zip(high).zip(angles) {
                [*low, *high] = turn(*low, *high, angle);
            }
        }
    }
}

/// A type that a matrix may be stored in.
pub(crate) trait Element {
    const DTYPE: DType;
    const BYTES: usize = Self::DTYPE.block_bytes();

    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
        simd.with_bits(simd.load_ints(bytes))
    }
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
        simd.load_f16(bytes)
    }
}

impl Element for bf16 {
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
        simd.load_bf16(bytes)
    }
}

/// The codes of `Q8_0`, without their scale.
impl Element for i8 {
    const DTYPE: DType = DType::Q8_0;
    const BYTES: usize = 1;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
        simd.load_i8(bytes)
    }
}

/// A row-major matrix that is read once from top to bottom.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    pub(crate) bytes: &'a [u8],
    /// Bytes from one row to the next.
    pub(crate) pitch: usize,
    /// Memory that is needed next, and is prefetched at the pace of the reading.
    pub(crate) ahead: Option<*const u8>,
}

impl Stream<'_> {
    /// The matrix from a later byte on.
    #[inline(always)]
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { bytes: &self.bytes[bytes..], ahead: self.ahead.map(|ahead| ahead.wrapping_add(bytes)), ..self }
    }
}

/// Adds `x · matrix` to `sums`: `T` rows of `depth` values, `x_pitch` apart, times the first `V` vectors of the
/// matrix's rows. Each sum takes its terms in order, so its value does not depend on `T` or `V`.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, E: Element, const T: usize, const V: usize>(
    simd: S,
    sums: &mut [[S::Floats; V]; T],
    x: &[f32],
    x_pitch: usize,
    matrix: Stream<'_>,
    depth: usize,
) {
    let vector_bytes = S::LANES * E::BYTES;
    let mut rows = [x; T];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &x[index * x_pitch..][..depth];
    }
    let Some(last) = depth.checked_sub(1) else { return };
    assert!(matrix.bytes[last.saturating_mul(matrix.pitch)..].len() >= V * vector_bytes, "the matrix lacks a row");
    #[expect(clippy::needless_range_loop, reason = "it indexes each of the rows, not the rows")]
    for step in 0..depth {
        // SAFETY: the last row is in bounds, and this one begins no later.
        let bytes =
            unsafe { std::slice::from_raw_parts(matrix.bytes.as_ptr().add(step * matrix.pitch), V * vector_bytes) };
        if let Some(ahead) = matrix.ahead {
            for line in 0..bytes.len().div_ceil(LINE) {
                simd.prefetch(ahead.wrapping_add(step * matrix.pitch + line * LINE));
            }
        }
        let mut vectors = [simd.splat(0.0); V];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = E::load(simd, &bytes[index * vector_bytes..]);
        }
        for t in 0..T {
            let x = simd.splat(rows[t][step]);
            for v in 0..V {
                sums[t][v] = simd.mul_add(x, vectors[v], sums[t][v]);
            }
        }
    }
}
