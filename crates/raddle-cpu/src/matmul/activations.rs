//! Activations, prepared in scratch for each type of matrix that they meet.

use std::ops::Range;

use raddle_backend::HostOperand;
use raddle_ir::DType;

use super::format::record_bytes;
use super::layout::span_cols;
use super::method::preparer;
use crate::math::rms_norm;
use crate::memory::{ScratchPlan, Shared, Slots};
use crate::simd::{Simd, vectorized};

/// Records after the last, for a tile of tokens to reach into.
const SPARE_RECORDS: usize = 15;

/// Where the records are: for each type, those of all the live rows for the first span, then those for the next.
pub(super) struct Activations {
    cols: usize,
    records: Vec<(DType, Slots)>,
}

/// The records of some rows, for one type of matrix.
#[derive(Clone, Copy)]
pub(super) struct Records<'a> {
    /// From the first row's first record to the end of all.
    bytes: &'a [u8],
    /// Bytes from one span to the next.
    pitch: usize,
    /// The size of a record.
    pub(super) size: usize,
    pub(super) tokens: usize,
}

impl<'a> Records<'a> {
    /// The records of one span, and those that follow.
    #[inline(always)]
    pub(super) fn span(&self, span: usize) -> &'a [u8] {
        &self.bytes[span * self.pitch..]
    }

    /// These without some of their first spans and tokens.
    #[inline(always)]
    pub(super) fn skip(self, spans: usize, tokens: usize) -> Self {
        Self { bytes: &self.span(spans)[tokens * self.size..], tokens: self.tokens - tokens, ..self }
    }
}

impl Activations {
    /// Reserves room for `rows` rows of `cols` columns.
    pub(super) fn reserve(
        plan: &mut ScratchPlan,
        dtypes: impl Iterator<Item = DType>,
        rows: usize,
        cols: usize,
    ) -> Self {
        let mut records: Vec<(DType, Slots)> = Vec::new();
        for dtype in dtypes {
            if records.iter().all(|(other, _)| *other != dtype) {
                let count = rows.saturating_mul(cols.div_ceil(span_cols(dtype))).saturating_add(SPARE_RECORDS);
                records.push((dtype, plan.reserve::<u8>(count, record_bytes(dtype))));
            }
        }
        Self { cols, records }
    }

    /// Makes `x` each of `rows`, out of `live` rows in all.
    ///
    /// # Safety
    /// `scratch` is alive, and nothing else touches the records of these rows.
    pub(super) unsafe fn write<S: Simd>(
        &self,
        simd: S,
        scratch: Shared,
        x: &[f32],
        rows: impl Iterator<Item = usize> + Clone,
        live: usize,
    ) {
        for (dtype, slots) in &self.records {
            let prepare = preparer(simd, *dtype);
            for (span, x) in x.chunks(span_cols(*dtype)).enumerate() {
                let mut first: Option<&[u8]> = None;
                for row in rows.clone() {
                    // SAFETY: the caller's promise, and the rows differ.
                    let record = unsafe { scratch.get_mut(slots.one(span * live + row)) };
                    match first {
                        Some(first) => record.copy_from_slice(first),
                        None => {
                            prepare(x, record);
                            first = Some(record);
                        }
                    }
                }
            }
        }
    }

    /// Some rows, out of `live` in all, as a matrix of type `dtype` takes them.
    ///
    /// # Safety
    /// `scratch` is alive, and nothing writes any of the records while the result is in use.
    pub(super) unsafe fn read<'a>(
        &self,
        scratch: Shared,
        dtype: DType,
        rows: Range<usize>,
        live: usize,
    ) -> Records<'a> {
        let (_, slots) = self.records.iter().find(|(other, _)| *other == dtype).expect("the type was reserved for");
        let (size, end) = (record_bytes(dtype), live * self.cols.div_ceil(span_cols(dtype)) + SPARE_RECORDS);
        // SAFETY: the caller's promise.
        let bytes = unsafe { scratch.get(slots.several(rows.start..end)) };
        Records { bytes, pitch: live * size, size, tokens: rows.len() }
    }
}

/// A token's row of `x`. If there is a `norm`, it is normalised into the bytes `room` of `scratch`.
///
/// # Safety
/// The memory is alive, nothing writes the operands, and nothing else touches `room` while the result is in use.
pub(super) unsafe fn normed<'a, S: Simd>(
    simd: S,
    x: &'a HostOperand,
    norm: Option<&(HostOperand, f32)>,
    token: usize,
    scratch: Shared,
    room: Range<usize>,
) -> &'a [f32] {
    // SAFETY: the caller's promise.
    let x = unsafe { x.row(token) };
    let Some((weight, eps)) = norm else { return x };
    // SAFETY: the caller's promise.
    let (weight, room) = unsafe { (weight.row(0), scratch.get_mut(room)) };
    vectorized!(simd, rms_norm(simd, x, weight, *eps, room));
    room
}
