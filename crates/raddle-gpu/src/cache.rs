//! Keeping a driver's compiled pipelines on disk. Each has a file of its own, so a process reads only those that it
//! needs, and never overwrites what another has added. The files are disposable: a damaged one reads as missing.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

/// Shaders have their shapes baked in, so every new model adds some two hundred. Past this many, the oldest go.
const MOST_FILES: usize = 4096;

const EXTENSION: &str = "pipeline";

/// The part of a folder that holds one driver's pipelines.
#[derive(Debug)]
pub struct CacheFolder {
    folder: PathBuf,
    driver: String,
    tidying: Once,
}

/// The file of one pipeline.
#[derive(Debug)]
pub struct CacheFile<'a> {
    cache: &'a CacheFolder,
    path: PathBuf,
}

impl CacheFolder {
    /// The files in `folder` for the device and the version that `driver` stands for.
    pub fn new(folder: &Path, driver: String) -> Self {
        Self { folder: folder.to_owned(), driver, tidying: Once::new() }
    }

    /// The file for the pipeline of `shader`. Two that share one cost only time, as a driver knows its own entries.
    pub fn file(&self, shader: impl Hash) -> CacheFile<'_> {
        CacheFile {
            cache: self,
            path: self.folder.join(format!("{}-{:016x}.{EXTENSION}", self.driver, digest(shader))),
        }
    }

    /// Removes all but the newest `kept` pipelines, of any driver.
    fn keep_newest(&self, kept: usize) -> io::Result<()> {
        let paths = std::fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path());
        let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION)));
        let Some(excess) = paths.len().checked_sub(kept) else { return Ok(()) };
        paths.sort_by_cached_key(|path| path.metadata().and_then(|metadata| metadata.modified()).ok());
        paths[..excess].iter().try_for_each(std::fs::remove_file)
    }
}

impl CacheFile<'_> {
    /// Exactly what was last stored, or nothing. Drivers trust a cache's contents, and may crash on damaged ones.
    pub fn load(&self) -> Option<Vec<u8>> {
        let contents = std::fs::read(&self.path).ok()?;
        let (sum, data) = contents.split_first_chunk()?;
        (*sum == digest(data).to_le_bytes()).then(|| data.to_vec())
    }

    /// Replaces the file in one step, so that another process never reads half of it. A failure costs only time in
    /// the next process, and is not reported.
    pub fn store(&self, data: &[u8]) {
        let replace = || -> io::Result<()> {
            std::fs::create_dir_all(&self.cache.folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&self.cache.folder)?;
            draft.write_all(&digest(data).to_le_bytes())?;
            draft.write_all(data)?;
            draft.persist(&self.path)?;
            Ok(())
        };
        self.cache.tidying.call_once(|| drop(self.cache.keep_newest(MOST_FILES)));
        replace().ok();
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn two_processes_keep_each_others_pipelines_and_two_drivers_their_own() {
        let root = tempfile::tempdir().unwrap();
        let [first, second, other] = ["a", "a", "b"].map(|driver| CacheFolder::new(root.path(), driver.to_owned()));
        first.file("one").store(b"1");
        second.file("two").store(b"2");
        assert_eq!([second.file("one").load().unwrap(), first.file("two").load().unwrap()], [b"1", b"2"]);
        assert_eq!(other.file("one").load(), None);
    }

    #[test]
    fn only_the_oldest_pipelines_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let (cache, stranger) = (CacheFolder::new(root.path(), "gpu".to_owned()), root.path().join("notes.txt"));
        File::create(&stranger).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let files = [2, 1, 3].map(|hour| {
            let (file, time) = (cache.file(hour), SystemTime::UNIX_EPOCH + Duration::from_hours(hour));
            file.store(b"");
            File::options().write(true).open(&file.path).unwrap().set_modified(time).unwrap();
            file
        });
        cache.keep_newest(2).unwrap();
        assert_eq!((files.map(|file| file.load().is_some()), stranger.exists()), ([true, false, true], true));
    }

    #[test]
    fn any_damage_makes_a_file_read_as_missing() {
        let root = tempfile::tempdir().unwrap();
        let cache = CacheFolder::new(&root.path().join("new"), "gpu".to_owned());
        let file = cache.file("shader");
        assert_eq!(file.load(), None);
        file.store(b"a pipeline");
        assert_eq!(file.load().unwrap(), b"a pipeline");
        let intact = std::fs::read(&file.path).unwrap();
        for position in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &intact[..position]] {
                std::fs::write(&file.path, damaged).unwrap();
                assert_eq!(file.load(), None);
            }
        }
    }
}
