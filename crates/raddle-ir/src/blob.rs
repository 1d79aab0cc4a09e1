//! The bytes of weights, shared and never copied by the graph.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Read-only memory that holds weights, typically a mapped file.
pub trait BlobSource: Send + Sync + 'static {
    /// All the bytes.
    fn bytes(&self) -> &[u8];

    /// A hint that `range` is read soon.
    fn prefetch(&self, _range: Range<usize>) {}

    /// A hint that `range` was copied elsewhere and need not stay resident. It must stay readable.
    fn release(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::Pod + Send + Sync> BlobSource for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// Makes one piece of a derived blob, given the piece's number.
type Recipe = dyn Fn(usize, &mut [u8]) + Send + Sync;

/// A range of bytes that are stored in a [`BlobSource`] or [derived](Self::derived). Cloning shares them.
#[derive(Clone)]
pub struct Blob {
    content: Content,
    range: Range<usize>,
}

#[derive(Clone)]
enum Content {
    Stored(Arc<dyn BlobSource>),
    /// `made` holds the whole pieces that the blob's range touches.
    Derived {
        piece_len: usize,
        recipe: Arc<Recipe>,
        made: Arc<OnceLock<Vec<u32>>>,
    },
}

impl Blob {
    /// All of `source`.
    pub fn new(source: impl BlobSource) -> Self {
        Self { range: 0..source.bytes().len(), content: Content::Stored(Arc::new(source)) }
    }

    /// A copy of `values`.
    pub fn from_values<T: bytemuck::Pod + Send + Sync>(values: &[T]) -> Self {
        Self::new(values.to_vec())
    }

    /// `pieces` pieces of `piece_len` bytes that `recipe` writes on demand, for a weight that its file holds in
    /// another order or form. Each [`slice`](Self::slice) makes its own bytes and frees them when it is dropped, so a
    /// reader that goes slice by slice never holds them all.
    pub fn derived(pieces: usize, piece_len: usize, recipe: impl Fn(usize, &mut [u8]) + Send + Sync + 'static) -> Self {
        let content = Content::Derived { piece_len: piece_len.max(1), recipe: Arc::new(recipe), made: Arc::default() };
        Self { content, range: 0..pieces.saturating_mul(piece_len) }
    }

    /// Whether reading the bytes makes them, in memory of their own that cannot be paged from a file.
    pub fn is_derived(&self) -> bool {
        matches!(self.content, Content::Derived { .. })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this blob, or `None` if `range` passes its end.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len()).then_some(())?;
        let mut content = self.content.clone();
        if let Content::Derived { made, .. } = &mut content {
            *made = Arc::default();
        }
        Some(Self { content, range: self.range.start + range.start..self.range.start + range.end })
    }

    /// The bytes, with no particular alignment.
    pub fn bytes(&self) -> &[u8] {
        match &self.content {
            Content::Stored(source) => &source.bytes()[self.range.clone()],
            &Content::Derived { piece_len, ref recipe, ref made } => {
                let pieces = self.range.start / piece_len..self.range.end.div_ceil(piece_len);
                let words = made.get_or_init(|| {
                    let mut words = vec![0; (pieces.len() * piece_len).div_ceil(size_of::<u32>())];
                    let targets = bytemuck::cast_slice_mut(&mut words).chunks_exact_mut(piece_len);
                    pieces.zip(targets).for_each(|(piece, target)| recipe(piece, target));
                    words
                });
                &bytemuck::cast_slice(words)[self.range.start % piece_len..][..self.len()]
            }
        }
    }

    /// See [`BlobSource::prefetch`].
    pub fn prefetch(&self) {
        if let Content::Stored(source) = &self.content {
            source.prefetch(self.range.clone());
        }
    }

    /// See [`BlobSource::release`].
    pub fn release(&self) {
        if let Content::Stored(source) = &self.content {
            source.release(self.range.clone());
        }
    }

    /// Like [`release`](Self::release), and also the source's bytes that the system may have mapped along with these.
    /// Linux caches a file in pieces of up to 2 MiB.
    pub fn release_with_neighbours(&self) {
        const PIECE: usize = 2 << 20;
        if let Content::Stored(source) = &self.content {
            let end = self.range.end.next_multiple_of(PIECE).min(source.bytes().len());
            source.release(self.range.start / PIECE * PIECE..end);
        }
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn a_slice_of_a_derived_blob_makes_only_its_own_pieces() {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let blob = Blob::derived(50, 3, |piece, bytes| {
            MADE.fetch_add(1, Ordering::Relaxed);
            bytes.copy_from_slice(&[0, 1, 2].map(|offset| 3 * piece as u8 + offset));
        });
        let part = blob.slice(10..100).unwrap().slice(1..6).unwrap();
        assert_eq!((part.bytes(), part.clone().bytes()), (&[11, 12, 13, 14, 15][..], part.bytes()));
        assert_eq!(MADE.load(Ordering::Relaxed), 3);
        assert_eq!(blob.bytes(), Vec::from_iter(0..150));
        assert!(blob.slice(0..151).is_none());
    }
}
