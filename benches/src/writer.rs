//! Writes a shape as a GGUF file.

use std::fs::File;
use std::io::{BufWriter, Error, Result, Seek, Write};
use std::path::Path;

use fastrand::Rng;
use raddle_ir::DType;
use raddle_model::gguf_type_number;
use raddle_sim::Value;

use crate::shape::Shape;

const ALIGNMENT: u64 = 32;

/// A matrix repeats after about this many random elements, which makes large files quick to write.
const TILE_ELEMENTS: u64 = 1 << 20;

/// Whether the weights are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// Seeded random numbers that keep activations near unit size.
    Random,
    /// A hole in the file, for planning without running.
    Nothing,
}

pub(crate) enum Setting {
    Integer(u32),
    Float(f32),
    Bool(bool),
    Text(String),
    Integers(Vec<i32>),
    /// At least one value, all of one kind.
    List(Vec<Setting>),
}

impl Setting {
    /// GGUF's number for the value's type, and its bytes.
    fn encode(&self) -> (u32, Vec<u8>) {
        let array = |kind: u32, len: usize, bytes: Vec<u8>| {
            (9, [&kind.to_le_bytes()[..], &(len as u64).to_le_bytes(), &bytes].concat())
        };
        match self {
            Self::Integer(value) => (4, value.to_le_bytes().to_vec()),
            Self::Float(value) => (6, value.to_le_bytes().to_vec()),
            Self::Bool(value) => (7, vec![u8::from(*value)]),
            Self::Text(text) => (8, string(text)),
            Self::Integers(all) => array(5, all.len(), all.iter().flat_map(|value| value.to_le_bytes()).collect()),
            Self::List(all) => array(all[0].encode().0, all.len(), all.iter().flat_map(|one| one.encode().1).collect()),
        }
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub(crate) struct Tensor {
    pub name: String,
    pub dtype: DType,
    /// Rows first.
    pub shape: Vec<u64>,
    /// The value of every element of an `F32` tensor in which random ones would not do.
    pub constant: Option<f32>,
}

impl Tensor {
    pub fn new(name: &str, dtype: DType, shape: &[u32]) -> Self {
        Self { name: name.to_owned(), dtype, shape: shape.iter().copied().map(u64::from).collect(), constant: None }
    }

    fn padded_bytes(&self) -> u64 {
        self.dtype.bytes(self.shape.iter().product()).next_multiple_of(ALIGNMENT)
    }

    fn random_tile(&self, rng: &mut Rng) -> Vec<u8> {
        if let Some(value) = self.constant {
            return value.to_le_bytes().to_vec();
        }
        let (&cols, outer) = self.shape.split_last().expect("a tensor has a dimension");
        let scale = if outer.is_empty() { 1.0 } else { (cols as f32).sqrt().recip() };
        let rows = TILE_ELEMENTS.div_ceil(cols).min(outer.iter().product());
        Value::random(rng, self.dtype, rows as usize, cols as usize, scale).bytes
    }
}

fn header(settings: &[(String, Setting)], tensors: &[Tensor]) -> Result<Vec<u8>> {
    let mut header = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
    header.extend([tensors.len(), settings.len()].map(|count| (count as u64).to_le_bytes()).concat());
    for (key, value) in settings {
        let (kind, bytes) = value.encode();
        header.extend([string(key), kind.to_le_bytes().to_vec(), bytes].concat());
    }
    let mut offset = 0u64;
    for tensor @ Tensor { name, dtype, shape, .. } in tensors {
        let type_number = gguf_type_number(*dtype).ok_or_else(|| Error::other(format!("GGUF has no {dtype}")))?;
        header.extend(string(name));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
        header.extend(type_number.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += tensor.padded_bytes();
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    Ok(header)
}

impl Shape {
    /// Writes the model to `path`.
    pub fn write(&self, path: &Path, fill: Fill) -> Result<()> {
        let (tensors, mut file, mut rng) = (self.tensors(), BufWriter::new(File::create(path)?), Rng::with_seed(0));
        file.write_all(&header(&self.settings(), &tensors)?)?;
        for tensor in &tensors {
            let mut left = tensor.padded_bytes() as usize;
            if fill == Fill::Random || tensor.constant.is_some() {
                let tile = tensor.random_tile(&mut rng);
                while left > 0 {
                    let part = &tile[..tile.len().min(left)];
                    file.write_all(part)?;
                    left -= part.len();
                }
            }
            file.seek_relative(left as i64)?;
        }
        let end = file.stream_position()?;
        file.into_inner()?.set_len(end)
    }
}
