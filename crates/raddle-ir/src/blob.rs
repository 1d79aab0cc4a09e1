//! The bytes of weights, shared and never copied by the graph.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Read-only memory that holds weights, typically a mapped file.
pub trait BlobSource: Send + Sync + 'static {
    /// All the bytes.
    fn bytes(&self) -> &[u8];

    /// A hint that `range` was copied elsewhere and need not stay resident. It must stay readable.
    fn release(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::Pod + Send + Sync> BlobSource for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// A range of a [`BlobSource`]. Cloning shares the bytes.
#[derive(Clone)]
pub struct Blob {
    source: Arc<dyn BlobSource>,
    range: Range<usize>,
}

impl Blob {
    /// All of `source`.
    pub fn new(source: impl BlobSource) -> Self {
        Self { range: 0..source.bytes().len(), source: Arc::new(source) }
    }

    /// A copy of `values`.
    pub fn from_values<T: bytemuck::Pod + Send + Sync>(values: &[T]) -> Self {
        Self::new(values.to_vec())
    }

    /// A part of this blob, or `None` if `range` passes its end.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.bytes().get(range.clone())?;
        Some(Self { source: self.source.clone(), range: self.range.start + range.start..self.range.start + range.end })
    }

    /// The bytes, with no particular alignment.
    pub fn bytes(&self) -> &[u8] {
        &self.source.bytes()[self.range.clone()]
    }

    /// See [`BlobSource::release`].
    pub fn release(&self) {
        self.source.release(self.range.clone());
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.range.len())
    }
}
