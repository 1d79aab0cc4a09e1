//! The home layout of a matrix, which is the file's layout transposed.
//!
//! A matrix is cut into *strips* of rows, [`VECTORS`] vectors high. A strip is contiguous, and exactly as large as its
//! rows are in the file. Floats are stored column by column, or [in pairs](is_paired). A block is stored as a *line*
//! for each of its 32-bit words, with a lane for each row, so that whatever the format's description says of a byte
//! holds for all the rows at once. One routine therefore packs every format, and fast enough to do so on the way from
//! memory.

use std::ops::Range;

use raddle_ir::DType;
use raddle_quant::{BlockFormat, Part};

use super::prefetch::{Ahead, fetching};
use crate::memory::LINE;
use crate::simd::{MAX_LANES, Simd, vectorized};

/// Vectors in the height of a strip.
pub(super) const VECTORS: usize = 2;

/// The most rows that a strip has on any instruction set.
pub(super) const MAX_STRIP_ROWS: usize = VECTORS * MAX_LANES;

/// Rows in a strip.
pub(super) const fn strip_rows<S: Simd>() -> usize {
    VECTORS * S::LANES
}

/// Where one of the strip's vectors begins in a run of lines.
pub(super) const fn offset<S: Simd>(line: usize, vector: usize) -> usize {
    4 * (line * strip_rows::<S>() + vector * S::LANES)
}

/// Columns in a *span*: the piece of a strip that is worked on at a time. The last may have fewer.
pub(super) const fn span_cols(dtype: DType) -> usize {
    if dtype.block_len() == 1 { 128 } else { raddle_quant::MAX_BLOCK_LEN }
}

/// Whether each lane of a line has two columns of a row, as AMX takes them. An odd last column is on its own.
pub(super) const fn is_paired(dtype: DType) -> bool {
    matches!(dtype, DType::BF16)
}

/// The bytes of a row that stay together: a block, a float or a pair.
const fn unit_bytes(dtype: DType) -> usize {
    if is_paired(dtype) { 2 * dtype.block_bytes() } else { dtype.block_bytes() }
}

/// The most bytes in one row of a span.
const SPAN_ROW_BYTES: usize = 512;

/// Room for a span of any format, packed or expanded.
pub(super) const SPAN_BYTES: usize = SPAN_ROW_BYTES * MAX_STRIP_ROWS;

/// The bytes of a block that become lines. If that leaves out `d`, each row's `d` follows them.
pub(super) const fn words(format: &BlockFormat) -> Range<usize> {
    match format.d.bytes() {
        _ if format.bytes.is_multiple_of(4) => 0..format.bytes,
        Range { start: 0, end } => end..format.bytes,
        Range { start, .. } => 0..start,
    }
}

/// Whether `part` is a word with one bit of each of 32 codes, in their order. Packing regroups such a word into runs
/// of four, so that a shift brings a bit to each byte of a lane.
pub(super) const fn is_regrouped(part: &Part) -> bool {
    part.run == 1 && part.width == 1 && part.numbers.end - part.numbers.start == 32
}

/// Regrouping a word exchanges the bits under each mask with those that lie this much higher.
const EXCHANGES: [(i32, usize); 4] = [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)];

/// The lines of a packed block that are regrouped.
fn regrouped_lines(format: &BlockFormat) -> impl Iterator<Item = usize> {
    format.codes.parts.iter().filter(|part| is_regrouped(part)).map(|part| (part.start.byte - words(format).start) / 4)
}

/// One span of the rows of a strip, as the file has them.
#[derive(Clone, Copy)]
pub(super) struct FileSpan<'a> {
    /// From the span's start in the first row to at least its end in the last. The strip may lack rows.
    pub(super) rows: &'a [u8],
    /// Bytes from one row to the next.
    pub(super) pitch: usize,
}

/// The prefetches for each four words that are packed: half of their lines, since a pass that has its own follows.
const fn pack_fetches<S: Simd>() -> usize {
    16 * strip_rows::<S>() / LINE / 2
}

/// The bytes that [`pack`] has the prefetches for. At least 8 in 9 of any block's are words.
pub(super) const fn pack_reach(span_bytes: usize) -> usize {
    span_bytes * 8 / 9 / 2
}

/// Fills `packed`, which has the size of the span. Rows that the strip lacks are taken from `room`, which holds a span.
pub(super) fn pack<S: Simd>(
    simd: S,
    dtype: DType,
    source: FileSpan<'_>,
    packed: &mut [u8],
    room: &mut [u8],
    ahead: &mut Ahead,
) {
    // Rows that are a multiple of this apart share two sets of the first-level cache, and would evict each other.
    const ALIASED: usize = 2048;
    let (FileSpan { rows, pitch }, row_bytes) = (source, packed.len() / strip_rows::<S>());
    let is_whole = rows.len() >= (strip_rows::<S>() - 1) * pitch + row_bytes;
    if let (true, Ok(pitch)) = (is_whole && !pitch.is_multiple_of(ALIASED), u32::try_from(pitch)) {
        return transpose(simd, dtype, rows, pitch, packed, ahead);
    }
    vectorized!(
        simd,
        for (copy, row) in room[..packed.len()].chunks_exact_mut(row_bytes).zip(rows.chunks(pitch)) {
            let ((lines, rest), (source, tail)) = (copy.as_chunks_mut::<LINE>(), row[..row_bytes].as_chunks::<LINE>());
            for (line, source) in lines.iter_mut().zip(source) {
                for at in (0..LINE).step_by(4 * S::LANES) {
                    simd.store_ints(simd.load_ints(&source[at..]), &mut line[at..]);
                }
            }
            if !tail.is_empty() {
                rest.copy_from_slice(tail);
            }
        }
    );
    transpose(simd, dtype, room, row_bytes as u32, packed, ahead);
}

fn transpose<S: Simd>(simd: S, dtype: DType, rows: &[u8], pitch: u32, packed: &mut [u8], ahead: &mut Ahead) {
    match (dtype.block_format(), unit_bytes(dtype)) {
        (Some(format), _) => fetching!(simd, ahead, transpose_blocks(simd, format, rows, pitch, packed, ahead)),
        (None, 2) => fetching!(simd, ahead, transpose_floats::<S, 2>(simd, rows, pitch, packed, ahead)),
        (None, _) => fetching!(simd, ahead, transpose_floats::<S, 4>(simd, rows, pitch, packed, ahead)),
    }
}

#[inline(always)]
fn transpose_blocks<S: Simd>(
    simd: S,
    format: &BlockFormat,
    rows: &[u8],
    pitch: u32,
    packed: &mut [u8],
    ahead: &mut Ahead,
) {
    let (height, words, regrouped) = (strip_rows::<S>(), words(format), regrouped_lines(format).next());
    for (index, block) in packed.chunks_exact_mut(height * format.bytes).enumerate() {
        let (rows, (lines, loose)) = (&rows[index * format.bytes..], block.split_at_mut(height * words.len()));
        for first in (0..words.len()).step_by(16) {
            ahead.fetch(simd, pack_fetches::<S>());
            // The last four words may overlap the ones before.
            let first = first.min(words.len() - 16);
            let lines = &mut lines[first * height..][..16 * height];
            for vector in 0..VECTORS {
                let columns =
                    simd.load_columns(&rows[vector * S::LANES * pitch as usize + words.start + first..], pitch);
                for (line, column) in columns.into_iter().enumerate() {
                    simd.store_ints(column, &mut lines[offset::<S>(line, vector)..]);
                }
            }
        }
        match format.bytes - words.len() {
            0 => {}
            1 => copy_column::<S, 1>(&rows[format.d.bytes().start..], pitch, loose),
            _ => copy_column::<S, 2>(&rows[format.d.bytes().start..], pitch, loose),
        }
        if let Some(line) = regrouped {
            for vector in 0..VECTORS {
                let lanes = &mut lines[offset::<S>(line, vector)..];
                let mut bits = simd.load_ints(lanes);
                for (mask, distance) in EXCHANGES {
                    let differ = simd.and(simd.xor(bits, simd.shift_right(bits, distance)), simd.splat_int(mask));
                    bits = simd.xor(bits, simd.xor(differ, simd.shift_left(differ, distance)));
                }
                simd.store_ints(bits, lanes);
            }
        }
    }
}

#[inline(always)]
fn transpose_floats<S: Simd, const BYTES: usize>(
    simd: S,
    rows: &[u8],
    pitch: u32,
    packed: &mut [u8],
    ahead: &mut Ahead,
) {
    let height = strip_rows::<S>();
    let whole = packed.len() / (16 * height);
    let mut pieces = packed.chunks_exact_mut(16 * height);
    for (index, lines) in (&mut pieces).enumerate() {
        ahead.fetch(simd, pack_fetches::<S>());
        for vector in 0..VECTORS {
            let columns = simd.load_columns(&rows[vector * S::LANES * pitch as usize + 16 * index..], pitch);
            for (line, column) in columns.into_iter().enumerate() {
                if BYTES == 4 {
                    simd.store_ints(column, &mut lines[offset::<S>(line, vector)..]);
                } else {
                    simd.store_halves(column, &mut lines[offset::<S>(2 * line, vector) / 2..]);
                    simd.store_halves(
                        simd.shift_right(column, 16),
                        &mut lines[offset::<S>(2 * line + 1, vector) / 2..],
                    );
                }
            }
        }
    }
    for (index, column) in pieces.into_remainder().chunks_mut(BYTES * height).enumerate() {
        let rows = &rows[16 * whole + index * BYTES..];
        if column.len() == 4 * height {
            copy_column::<S, 4>(rows, pitch, column);
        } else {
            copy_column::<S, 2>(rows, pitch, column);
        }
    }
}

/// Copies the first `BYTES` of each row.
#[inline(always)]
fn copy_column<S: Simd, const BYTES: usize>(rows: &[u8], pitch: u32, column: &mut [u8]) {
    let mut row = rows[..(strip_rows::<S>() - 1) * pitch as usize + BYTES].as_ptr();
    for element in &mut column.as_chunks_mut::<BYTES>().0[..strip_rows::<S>()] {
        // SAFETY: the slice was cut to end with the last row's element.
        *element = unsafe { row.cast::<[u8; BYTES]>().read() };
        row = row.wrapping_add(pitch as usize);
    }
}

/// Decodes row `row` of a packed strip of `height` rows.
pub(super) fn decode_row(dtype: DType, strip: &[u8], height: usize, row: usize, values: &mut [f32]) {
    let (span_bytes, bytes) = (dtype.bytes(span_cols(dtype) as u64) as usize, unit_bytes(dtype));
    for (span, values) in strip.chunks(height * span_bytes).zip(values.chunks_mut(span_cols(dtype))) {
        let file = &mut [0; SPAN_ROW_BYTES][..span.len() / height];
        for (packed, block) in span.chunks(height * bytes).zip(file.chunks_mut(bytes)) {
            match dtype.block_format() {
                Some(format) => restore_block(format, packed, height, row, block),
                None => block.copy_from_slice(&packed[row * block.len()..][..block.len()]),
            }
        }
        dtype.decode(file, values);
    }
}

/// Takes one row's block back out of a packed one.
fn restore_block(format: &BlockFormat, packed: &[u8], height: usize, row: usize, block: &mut [u8]) {
    let (lines, loose) = packed.split_at(height * words(format).len());
    if !loose.is_empty() {
        let bytes = format.d.bytes();
        block[bytes.clone()].copy_from_slice(&loose[row * bytes.len()..][..bytes.len()]);
    }
    let (words, _) = block[words(format)].as_chunks_mut::<4>();
    for (word, line) in words.iter_mut().zip(lines.as_chunks().0.chunks_exact(height)) {
        *word = line[row];
    }
    for line in regrouped_lines(format) {
        let exchange = |bits: i32, &(mask, distance): &(i32, usize)| {
            let differ = (bits ^ bits >> distance) & mask;
            bits ^ differ ^ differ << distance
        };
        words[line] = EXCHANGES.iter().rfold(i32::from_le_bytes(words[line]), exchange).to_le_bytes();
    }
}
