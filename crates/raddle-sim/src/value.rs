//! A dense matrix that owns its bytes.

use fastrand::Rng;
use half::{bf16, f16};
use raddle_ir::DType;
use raddle_quant::{BlockFormat, Offset};

/// The contents of a tensor: its rows one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    /// How elements are stored.
    pub dtype: DType,
    /// Elements in a row.
    pub cols: usize,
    /// The rows.
    pub bytes: Vec<u8>,
}

impl Value {
    /// An `F32` matrix with `cols` columns.
    pub fn from_floats(cols: usize, values: &[f32]) -> Self {
        Self { dtype: DType::F32, cols, bytes: bytemuck::cast_slice(values).to_vec() }
    }

    /// A `U32` matrix with `cols` columns.
    pub fn from_indices(cols: usize, values: &[u32]) -> Self {
        Self { dtype: DType::U32, cols, bytes: bytemuck::cast_slice(values).to_vec() }
    }

    /// Random numbers of any weight type, with a mean near zero and a root mean square near `scale`. Blocks have
    /// random codes and scales, so that every bit of the format matters.
    pub fn random(rng: &mut Rng, dtype: DType, rows: usize, cols: usize, scale: f32) -> Self {
        let numbers = (0..rows * cols).map(|_| (2.0 * rng.f32() - 1.0) * 3f32.sqrt() * scale);
        let bytes = match (dtype, dtype.block_format()) {
            (_, Some(format)) => random_blocks(rng, dtype, format, rows * cols / format.len, scale),
            (DType::F16, None) => numbers.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            (DType::BF16, None) => numbers.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            (_, None) => numbers.flat_map(f32::to_le_bytes).collect(),
        };
        Self { dtype, cols, bytes }
    }

    /// The size of a row.
    pub fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.cols as u64) as usize
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    /// One row, decoded.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.cols];
        self.dtype.decode(&self.bytes[row * self.row_bytes()..][..self.row_bytes()], &mut values);
        values
    }

    /// Every element, decoded.
    pub fn floats(&self) -> Vec<f32> {
        (0..self.rows()).flat_map(|row| self.row(row)).collect()
    }

    /// Every element of a `U32` matrix.
    pub fn indices(&self) -> Vec<u32> {
        self.bytes.as_chunks().0.iter().map(|raw| u32::from_le_bytes(*raw)).collect()
    }

    /// A copy of `cols` columns from column `first`.
    #[must_use]
    pub fn columns(&self, first: usize, cols: usize) -> Self {
        let range = self.dtype.bytes(first as u64) as usize..self.dtype.bytes((first + cols) as u64) as usize;
        let rows: Vec<&[u8]> = self.bytes.chunks(self.row_bytes()).map(|row| &row[range.clone()]).collect();
        Self { dtype: self.dtype, cols, bytes: rows.concat() }
    }
}

fn random_blocks(rng: &mut Rng, dtype: DType, format: &BlockFormat, blocks: usize, scale: f32) -> Vec<u8> {
    let set_scale = |block: &mut [u8], d: f32| {
        format.d.write(d, block);
        // Half the largest code, so that the offsets centre the values on zero.
        let middle = d * ((1 << format.codes.bits()) - 1) as f32 / 2.0;
        match format.offset {
            Offset::None => {}
            Offset::Block(offset) => offset.write(-middle, block),
            Offset::Groups { dmin, .. } => dmin.write(middle, block),
        }
    };
    let mut bytes = vec![0; blocks * format.bytes];
    rng.fill(&mut bytes);
    bytes.chunks_mut(format.bytes).for_each(|block| set_scale(block, 1.0));
    let mut unit = vec![0.0; blocks * format.len];
    dtype.decode(&bytes, &mut unit);
    let rms = (unit.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / unit.len() as f64).sqrt() as f32;
    for block in bytes.chunks_mut(format.bytes) {
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        set_scale(block, sign * (0.7 + 0.6 * rng.f32()) * scale / rms);
    }
    bytes
}
