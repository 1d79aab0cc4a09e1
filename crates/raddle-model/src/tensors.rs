//! The tensors of a model's files, by name.

use std::collections::BTreeMap;

use raddle_ir::{Blob, DType};

use crate::error::ErrorKind;

/// A tensor that lies whole in a mapped file.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub dtype: DType,
    /// Rows first.
    pub shape: Vec<u64>,
    pub bytes: Blob,
}

impl Stored {
    pub fn decode(&self) -> Vec<f32> {
        let bytes = self.bytes.bytes();
        let mut values = vec![0.0; bytes.len() / self.dtype.block_bytes() * self.dtype.block_len()];
        self.dtype.decode(bytes, &mut values);
        values
    }
}

/// The tensors that nothing has claimed yet.
#[derive(Debug, Default)]
pub(crate) struct Tensors(BTreeMap<String, Stored>);

impl Tensors {
    pub fn insert(&mut self, tensor: Stored) -> Result<(), ErrorKind> {
        match self.0.insert(tensor.name.clone(), tensor) {
            Some(twin) => Err(ErrorKind::Malformed(format!("the tensor {} appears twice", twin.name))),
            None => Ok(()),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn shape(&self, name: &str) -> Result<&[u64], ErrorKind> {
        self.0.get(name).map(|tensor| &tensor.shape[..]).ok_or_else(|| ErrorKind::MissingTensor(name.to_owned()))
    }

    pub fn take(&mut self, name: &str, shape: &[u32]) -> Result<Stored, ErrorKind> {
        let tensor = self.0.remove(name).ok_or_else(|| ErrorKind::MissingTensor(name.to_owned()))?;
        let expected: Vec<u64> = shape.iter().copied().map(u64::from).collect();
        if tensor.shape != expected {
            return Err(ErrorKind::WrongShape { tensor: tensor.name, expected, found: tensor.shape });
        }
        Ok(tensor)
    }

    /// Fails if a tensor is left: leaving it out would silently compute another model.
    pub fn finish(self) -> Result<(), ErrorKind> {
        self.0.into_keys().next().map_or(Ok(()), |name| Err(ErrorKind::UnusedTensor(name)))
    }
}
