//! Matrices times activations: plain and fused matmuls, and mixtures of experts, for one token or many.
//!
//! From the top down: [`projection`] and [`experts`] share out the work, [`activations`] prepares the tokens, [`band`]
//! walks through the weights in their [`order`], and a [`method`] has a [`format`] do the arithmetic on what
//! [`layout`] has put in place.

mod activations;
mod band;
mod blocks;
mod experts;
mod float;
mod format;
mod layout;
mod method;
mod order;
mod prefetch;
mod projection;
mod quantized;
mod record;
mod routing;
mod shape;
#[cfg(target_arch = "x86_64")]
mod tiled;

use raddle_backend::HostOperand;
use raddle_ir::{HomeLayout, TensorType};

pub(crate) use self::experts::Experts;
use self::layout::{FileSpan, SPAN_BYTES, span_cols, strip_rows};
use self::prefetch::Ahead;
pub(crate) use self::projection::{MatMul, ScratchMap};
use crate::memory::Shared;
use crate::simd::Simd;

/// The layout of a matrix of type `ty`.
pub(crate) fn home_layout<S: Simd>(_simd: S, ty: &TensorType) -> HomeLayout {
    HomeLayout { group_rows: strip_rows::<S>() as u32, group_bytes: strip_rows::<S>() as u64 * ty.row_bytes() }
}

/// Packs the rows of one strip.
pub(crate) fn pack<S: Simd>(simd: S, ty: &TensorType, rows: &[u8], strip: &mut [u8]) {
    let (pitch, span_bytes) = (ty.row_bytes() as usize, ty.dtype.bytes(span_cols(ty.dtype) as u64) as usize);
    let (mut room, mut ahead) = ([0; SPAN_BYTES], Ahead::idle(rows));
    for (index, packed) in strip.chunks_mut(strip_rows::<S>() * span_bytes).enumerate() {
        layout::pack(
            simd,
            ty.dtype,
            FileSpan { rows: &rows[index * span_bytes..], pitch },
            packed,
            &mut room,
            &mut ahead,
        );
    }
}

/// Decodes a row of a matrix in either layout.
///
/// # Safety
/// The matrix is alive, and nothing writes it.
pub(crate) unsafe fn decode_row<S: Simd>(_simd: S, matrix: &HostOperand, row: usize, values: &mut [f32]) {
    let (dtype, height) = (matrix.layout.ty.dtype, strip_rows::<S>());
    match matrix.layout.home {
        // SAFETY: the caller's promise.
        None => dtype.decode(unsafe { matrix.row(row) }, values),
        Some(home) => {
            let start = row / height * home.group_bytes as usize;
            // SAFETY: the caller's promise.
            let strip = unsafe { Shared::tensor(matrix).get(start..start + home.group_bytes as usize) };
            layout::decode_row(dtype, strip, height, row % height, values);
        }
    }
}
