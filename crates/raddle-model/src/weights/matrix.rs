//! Weights in the form that the graph takes, and the ways to get there from the form that a file has.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use raddle_ir::{Blob, DType};

use crate::error::ErrorKind;
use crate::tensors::Stored;

/// A derived matrix is made in pieces of up to this size: large enough to pay for releasing their source.
const PIECE_BYTES: usize = 256 << 10;

/// Rows that lie one after another. A vector is a column of `F32`, so that it can be cut as its matrix is.
#[derive(Clone, Debug)]
pub(crate) struct Matrix {
    pub name: String,
    pub dtype: DType,
    pub rows: u32,
    pub cols: u32,
    pub bytes: Blob,
}

impl Matrix {
    /// A tensor whose shape has been checked to have this many elements.
    pub fn new(tensor: Stored, rows: u32, cols: u32) -> Result<Self, ErrorKind> {
        let dtype = tensor.dtype()?;
        if !(cols as usize).is_multiple_of(dtype.block_len()) {
            return Err(ErrorKind::Malformed(format!("{} has rows of {cols}, which {dtype} cannot hold", tensor.name)));
        }
        Ok(Self { name: tensor.name, dtype, rows, cols, bytes: tensor.bytes })
    }

    pub fn vector(name: String, values: Vec<f32>) -> Self {
        Self::floats(name, 1, values)
    }

    pub fn floats(name: String, cols: u32, values: Vec<f32>) -> Self {
        Self { name, dtype: DType::F32, rows: values.len() as u32 / cols, cols, bytes: Blob::new(values) }
    }

    /// `rows` rows that `make` writes on demand, some at a time. It is given the first one's number, and never a
    /// stretch that crosses a multiple of `run`.
    fn derived(
        name: String,
        dtype: DType,
        [rows, run, cols]: [u32; 3],
        make: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        let (run, row_bytes) = (run as usize, dtype.bytes(cols.into()) as usize);
        let height = (1..=run.min(PIECE_BYTES / row_bytes)).rfind(|&height| run.is_multiple_of(height)).unwrap_or(1);
        let recipe = move |piece: usize, target: &mut [u8]| make(piece * height, target);
        Self { name, dtype, rows, cols, bytes: Blob::derived(rows as usize / height, height * row_bytes, recipe) }
    }

    /// A derived matrix each of whose rows draws on all of `sources`. Those are released once every row has been made.
    pub fn rearranged(
        name: String,
        dtype: DType,
        [rows, cols]: [u32; 2],
        sources: Vec<Blob>,
        make: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        let (made, total) = (Mutex::new(BTreeSet::new()), dtype.bytes(cols.into()) * u64::from(rows));
        Self::derived(name, dtype, [rows, rows, cols], move |first, target| {
            make(first, target);
            // Threads finish in any order, and neighbours may both make a piece. The first piece starts a new pass.
            let mut made = made.lock().unwrap_or_else(PoisonError::into_inner);
            if !made.insert(first) && first == 0 {
                *made = BTreeSet::from([0]);
            }
            if (made.len() * target.len()) as u64 == total {
                sources.iter().for_each(Blob::release);
            }
        })
    }

    fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.cols.into()) as usize
    }

    fn slice(&self, rows: Range<u32>) -> Self {
        let range = rows.start as usize * self.row_bytes()..rows.end as usize * self.row_bytes();
        let bytes = self.bytes.slice(range).expect("the rows are the matrix's own");
        Self { rows: rows.len() as u32, bytes, ..self.clone() }
    }

    /// One part of a fused matrix: these rows out of every `period`.
    pub fn part(&self, label: &str, rows: Range<u32>, period: u32) -> Self {
        let starts = (0..self.rows).step_by(period as usize);
        let runs: Vec<Self> = starts.map(|start| self.slice(start + rows.start..start + rows.end)).collect();
        Self::join(format!("{}:{label}", self.name), runs)
    }

    /// Matrices of one shape, each under the one before.
    pub fn stack(name: String, parts: Vec<Self>) -> Result<Self, ErrorKind> {
        if let Some(odd) = parts.iter().find(|part| part.dtype != parts[0].dtype) {
            return Err(ErrorKind::Malformed(format!("{} is not of the same type as {}", odd.name, parts[0].name)));
        }
        Ok(Self::join(name, parts))
    }

    fn join(name: String, parts: Vec<Self>) -> Self {
        let (&Self { dtype, rows: run, cols, .. }, row_bytes) = (&parts[0], parts[0].row_bytes());
        if let [only] = &parts[..] {
            return Self { name, ..only.clone() };
        }
        Self::derived(name, dtype, [run * parts.len() as u32, run, cols], move |row, target| {
            let (source, start) = (&parts[row / run as usize].bytes, row % run as usize * row_bytes);
            let end = start + target.len();
            target.copy_from_slice(source.slice(start..end).expect("a piece lies within a part").bytes());
            // Reading a page brings its neighbours back, so everything before is released again. In the end so are the
            // tensors on either side, which may belong to a matrix that is complete.
            source.slice(0..end).inspect(if end < source.len() {
                Blob::release
            } else {
                Blob::release_with_neighbours
            });
        })
    }

    /// For a type that stores each element on its own.
    pub fn transposed(self) -> Self {
        let Self { name, dtype, rows, cols, bytes: source } = self;
        let (size, height, width) = (dtype.block_bytes(), cols as usize, rows as usize);
        Self::rearranged(name, dtype, [cols, rows], vec![source.clone()], move |first, target| {
            let count = target.len() / size / width;
            for (col, source_row) in source.bytes().chunks_exact(height * size).enumerate() {
                for (row, element) in source_row[first * size..].chunks_exact(size).take(count).enumerate() {
                    target[(row * width + col) * size..][..size].copy_from_slice(element);
                }
            }
        })
    }
}

/// A matrix with what surrounds it.
#[derive(Clone, Debug)]
pub(crate) struct Linear {
    /// Which column of the input each column of the matrix goes with, as `U32`, if not its own.
    pub column_order: Option<Matrix>,
    pub matrix: Matrix,
    pub bias: Option<Matrix>,
}

impl Linear {
    /// See [`Matrix::part`].
    pub fn part(&self, label: &str, rows: Range<u32>, period: u32) -> Self {
        Self {
            column_order: self.column_order.clone(),
            matrix: self.matrix.part(label, rows.clone(), period),
            bias: self.bias.as_ref().map(|bias| bias.part(label, rows, period)),
        }
    }
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { column_order: None, matrix, bias: None }
    }
}
