//! Read-only file mappings.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use raddle_ir::{Blob, BlobSource};

use crate::error::{At, ErrorKind, Result};
use crate::impostor::Impostor;

/// A whole file, mapped read-only: it costs address space, and memory only where it is touched.
pub(crate) struct Mapping(Blob);

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path).at(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file")).at(path);
        }
        let file = File::open(path).at(path)?;
        // SAFETY: the mapping is never written. That nobody changes the file while it is in use cannot be enforced,
        // and is a documented condition of this crate.
        let map = unsafe { Mmap::map(&file) }.at(path)?;
        Ok(Self(Blob::new(Pages(map))))
    }

    /// Opens a file that another one names as a part of the model.
    pub fn open_shard(path: &Path) -> Result<Self> {
        Self::open(path).map_err(|error| match error.kind {
            ErrorKind::NotFound => ErrorKind::MissingShard.at(path),
            _ => error,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The place of `part`, which is `len` bytes from `start` on, if the file is long enough to hold it.
    pub fn range(&self, part: &str, start: u64, len: u64) -> Result<Range<usize>, ErrorKind> {
        let (needed, size) = (start.saturating_add(len), self.bytes().len() as u64);
        if needed > size {
            return Err(ErrorKind::Truncated { part: part.to_owned(), needed, size });
        }
        Ok(start as usize..needed as usize)
    }

    /// The bytes at such a [`range`](Self::range), which keep the mapping alive.
    pub fn blob(&self, part: &str, start: u64, len: u64) -> Result<Blob, ErrorKind> {
        Ok(self.0.slice(self.range(part, start, len)?).expect("the range lies in the file"))
    }

    /// The error for a file whose content is not what its reader expects.
    pub fn unknown_format(&self) -> ErrorKind {
        let unknown = || ErrorKind::UnknownFormat { start: self.bytes().iter().take(32).copied().collect() };
        Impostor::of(self.bytes()).map_or_else(unknown, ErrorKind::NotAModel)
    }
}

struct Pages(Mmap);

impl BlobSource for Pages {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn prefetch(&self, range: Range<usize>) {
        // After a failure the pages are read when they are touched.
        let _ = self.0.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        if self.0.get(range.clone()).is_some_and(|bytes| !bytes.is_empty()) {
            // SAFETY: the range lies in a shared, read-only file mapping. Its dropped pages come back from the file
            // with the same content, so no reference sees a change. A failure only leaves them resident.
            let _ =
                unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}
