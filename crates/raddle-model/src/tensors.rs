//! The tensors of a model's files, by name.

use std::collections::BTreeMap;

use raddle_ir::{Blob, DType};

use crate::error::ErrorKind;

/// A tensor that lies whole in a mapped file. It may be of a type that cannot be decoded.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub name: String,
    /// As the file's format calls it.
    pub type_name: String,
    /// Rows first.
    pub shape: Vec<u64>,
    pub bytes: Blob,
}

impl Stored {
    pub fn dtype(&self) -> Result<DType, ErrorKind> {
        DType::WEIGHTS.into_iter().find(|dtype| dtype.to_string() == self.type_name).ok_or_else(|| self.unsupported())
    }

    pub fn unsupported(&self) -> ErrorKind {
        ErrorKind::UnsupportedWeightType { tensor: self.name.clone(), found: self.type_name.clone() }
    }

    /// Decodes a small tensor.
    pub fn values(&self) -> Result<Vec<f32>, ErrorKind> {
        let dtype = self.dtype()?;
        let mut values = vec![0.0; self.bytes.len() / dtype.block_bytes() * dtype.block_len()];
        dtype.decode(self.bytes.bytes(), &mut values);
        Ok(values)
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

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Stored> {
        self.0.values()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The first extent of a tensor's shape.
    pub fn rows(&self, name: &str) -> Result<u32, ErrorKind> {
        let tensor = self.0.get(name).ok_or_else(|| ErrorKind::MissingTensor(name.to_owned()))?;
        Ok(tensor.shape.first().map_or(1, |&rows| rows.try_into().unwrap_or(u32::MAX)))
    }

    /// Extents of one do not count, since converters squeeze them out.
    pub fn take(&mut self, name: &str, shape: &[u32]) -> Result<Stored, ErrorKind> {
        let tensor = self.0.remove(name).ok_or_else(|| ErrorKind::MissingTensor(name.to_owned()))?;
        let expected: Vec<u64> = shape.iter().copied().map(u64::from).collect();
        let counts = |extent: &&u64| **extent != 1;
        if !tensor.shape.iter().filter(counts).eq(expected.iter().filter(counts)) {
            return Err(ErrorKind::WrongShape { tensor: tensor.name, expected, found: tensor.shape });
        }
        Ok(tensor)
    }

    /// Forgets the tensors that play no part in predicting the next token of a text.
    pub fn discard(&mut self, is_idle: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| !is_idle(name));
    }

    /// Fails if a tensor is left: leaving it out would silently compute another model.
    pub fn finish(self) -> Result<(), ErrorKind> {
        self.0.into_keys().next().map_or(Ok(()), |name| Err(ErrorKind::UnusedTensor(name)))
    }
}
