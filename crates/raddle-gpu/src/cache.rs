//! Keeping a driver's compiled pipelines on disk. The file is disposable: whatever is wrong with it, it reads as empty.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Shaders have their shapes baked in, so every new model adds some. A cache that has grown past this starts afresh.
const LARGEST_BYTES: usize = 64 << 20;

/// A file that holds a driver's pipeline cache.
#[derive(Debug)]
pub struct CacheFile {
    folder: PathBuf,
    name: String,
    /// The length of what was last loaded or stored.
    known_bytes: AtomicUsize,
}

impl CacheFile {
    /// The file in `folder` for the device and driver that `name` stands for.
    pub fn new(folder: &Path, name: String) -> Self {
        Self { folder: folder.to_owned(), name, known_bytes: AtomicUsize::new(0) }
    }

    /// Exactly what was last stored, or nothing.
    pub fn load(&self) -> Option<Vec<u8>> {
        let contents = std::fs::read(self.folder.join(&self.name)).ok()?;
        let (sum, data) = contents.split_first_chunk()?;
        let data = (data.len() <= LARGEST_BYTES && *sum == checksum(data)).then(|| data.to_vec())?;
        self.known_bytes.store(data.len(), Ordering::Relaxed);
        Some(data)
    }

    /// Whether a cache of `bytes` has learnt nothing since it was loaded or stored. A cache only grows.
    pub fn has_all_of(&self, bytes: usize) -> bool {
        self.known_bytes.load(Ordering::Relaxed) == bytes
    }

    /// Replaces the file in one step, so that another process never reads half of it. A failure costs only time in
    /// the next process, and is not reported.
    pub fn store(&self, data: &[u8]) {
        if self.known_bytes.swap(data.len(), Ordering::Relaxed) == data.len() {
            return;
        }
        let replace = || -> io::Result<()> {
            std::fs::create_dir_all(&self.folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            draft.write_all(&checksum(data))?;
            draft.write_all(data)?;
            draft.persist(self.folder.join(&self.name))?;
            Ok(())
        };
        replace().ok();
    }
}

/// Drivers trust a cache's contents, and may crash on damaged ones.
fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cache_that_has_grown_is_written() {
        let root = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| CacheFile::new(root.path(), "gpu".to_owned()));
        first.store(b"ab");
        second.load().unwrap();
        second.store(b"ba");
        assert_eq!(first.load().unwrap(), b"ab");
        second.store(b"abc");
        assert_eq!(first.load().unwrap(), b"abc");
    }

    #[test]
    fn any_damage_makes_the_file_read_as_empty() {
        let root = tempfile::tempdir().unwrap();
        let (file, path) = (CacheFile::new(&root.path().join("new"), "gpu".to_owned()), root.path().join("new/gpu"));
        assert_eq!(file.load(), None);
        file.store(b"some pipelines");
        assert_eq!(file.load().unwrap(), b"some pipelines");
        let intact = std::fs::read(&path).unwrap();
        for position in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &intact[..position]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(file.load(), None);
            }
        }
    }
}
