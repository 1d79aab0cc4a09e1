//! Vectors as plain arrays, which the compiler maps to whatever the target always has.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};
use half::{bf16, f16};

use super::{Codes, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Floats = [f32; 4];
type Ints = [i32; 4];

macro_rules! inlined {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $ty),*) $(-> $result)? $body
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;

    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const IS_FALLBACK: bool = true;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    inlined! {
        fn splat(value: f32) -> Floats { [value; 4] }
        fn load(values: &[f32]) -> Floats { from_fn(|i| values[i]) }
        fn load_f16(bytes: &[u8]) -> Floats { pod_read_unaligned::<[f16; 4]>(&bytes[..8]).map(f16::to_f32) }
        fn load_bf16(bytes: &[u8]) -> Floats { pod_read_unaligned::<[bf16; 4]>(&bytes[..8]).map(bf16::to_f32) }
        fn load_i8(bytes: &[u8]) -> Floats { pod_read_unaligned::<[i8; 4]>(&bytes[..4]).map(f32::from) }
        fn store(vector: Floats, values: &mut [f32]) { values[..4].copy_from_slice(&vector) }
        fn add(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] + b[i]) }
        fn sub(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] - b[i]) }
        fn mul(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] * b[i]) }
        fn div(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] / b[i]) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { from_fn(|i| a[i] * b[i] + c[i]) }
        fn max(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] }) }
        fn min(a: Floats, b: Floats) -> Floats { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn sum_lanes(vector: Floats) -> f32 { (vector[0] + vector[2]) + (vector[1] + vector[3]) }
        fn max_lanes(vector: Floats) -> f32 { vector[0].max(vector[2]).max(vector[1].max(vector[3])) }

        fn splat_int(value: i32) -> Ints { [value; 4] }
        fn load_ints(bytes: &[u8]) -> Ints { pod_read_unaligned(&bytes[..16]) }
        fn store_ints(vector: Ints, bytes: &mut [u8]) { bytes[..16].copy_from_slice(bytemuck::bytes_of(&vector)) }
        fn store_halves(vector: Ints, bytes: &mut [u8]) {
            bytes[..8].copy_from_slice(bytemuck::bytes_of(&vector.map(|lane| lane as u16)))
        }
        fn store_bytes(vector: Ints, bytes: &mut [u8]) { bytes[..4].copy_from_slice(&vector.map(|lane| lane as u8)) }
        fn load_columns(rows: &[u8], pitch: u32) -> [Ints; 4] {
            let rows: [Ints; 4] = from_fn(|row| Self.load_ints(&rows[row * pitch as usize..]));
            from_fn(|word| rows.map(|row| row[word]))
        }
        fn add_ints(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn max_ints(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i].max(b[i])) }
        fn max_int_lanes(vector: Ints) -> i32 { vector[0].max(vector[2]).max(vector[1].max(vector[3])) }
        fn xor(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] ^ b[i]) }
        fn and(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] & b[i]) }
        fn or(a: Ints, b: Ints) -> Ints { from_fn(|i| a[i] | b[i]) }
        fn shift_left(vector: Ints, bits: usize) -> Ints { vector.map(|lane| lane << bits) }
        fn shift_right(vector: Ints, bits: usize) -> Ints { vector.map(|lane| lane >> bits) }
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints {
            cast(cast::<Ints, [u8; 16]>(indices).map(|index| table[usize::from(index % 16)]))
        }
        fn convert(vector: Ints) -> Floats { vector.map(|lane| lane as f32) }
        fn bits(vector: Floats) -> Ints { cast(vector) }
        fn with_bits(vector: Ints) -> Floats { cast(vector) }
        fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
            let (a, b): ([i16; 8], [i16; 8]) = (cast(a), cast(b));
            let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
            from_fn(|i| sum[i].wrapping_add(product(2 * i)).wrapping_add(product(2 * i + 1)))
        }

        fn dot_quad(
            _range: Codes, tally: Ints, codes: Ints, _magnitudes: Ints, activations: &[i32; 4], quad: usize
        ) -> Ints {
            // The even bytes and then the odd ones, as 16-bit pairs: a shape that compilers vectorise.
            let (codes, activations): ([u16; 8], [i16; 8]) = (cast(codes), cast([activations[quad]; 4]));
            let even = (codes.map(|pair| pair & 255), activations.map(|pair| pair << 8 >> 8));
            let odd = (codes.map(|pair| pair >> 8), activations.map(|pair| pair >> 8));
            Self.dot_pairs(Self.dot_pairs(tally, cast(even.0), cast(even.1)), cast(odd.0), cast(odd.1))
        }
        fn add_scaled(_range: Codes, sum: Ints, tally: Ints, multiplier: Ints) -> Ints {
            from_fn(|i| sum[i].wrapping_add(tally[i].wrapping_mul(multiplier[i])))
        }
    }
}
