//! One repository's part of the cache, in the layout of `huggingface_hub`.
//!
//! `blobs/ETAG` holds a file's content, `snapshots/COMMIT/NAME` links to it, and `refs/main` names the latest commit.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result};
use crate::location::RepoName;

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether a name from the hub stays within the folder that it is joined to.
pub(crate) fn is_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// Whether a commit or an entity tag is fit to be a file's name.
pub(crate) fn is_id(id: &str) -> bool {
    is_inside(id) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Cache {
    pub fn new(root: &Path, name: &RepoName) -> Self {
        let repo = format!("models--{}", name.id.replace('/', "--"));
        Self { folder: root.join(&repo), locks: root.join(".locks").join(repo) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The snapshot of the main branch, as last seen.
    pub fn latest(&self) -> Option<PathBuf> {
        fs::read_to_string(self.folder.join("refs/main")).ok().map(|commit| self.snapshot(commit.trim()))
    }

    pub fn set_latest(&self, commit: &str) -> Result<()> {
        let path = self.folder.join("refs/main");
        make_parent(&path).and_then(|()| fs::write(&path, commit)).map_err(Error::cache(&path))
    }

    /// All snapshots, the last changed first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let mut all: Vec<_> = entries(&self.folder.join("snapshots")).collect();
        all.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|it| it.modified()).ok()));
        all
    }

    /// Makes `file` of a commit the blob with this entity tag. If that is absent, `download` must complete the file
    /// at the path that it is given, which holds what earlier attempts have left.
    pub fn add(&self, commit: &str, file: &str, etag: &str, download: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let lock_path = self.locks.join(format!("{etag}.lock"));
        let _lock = lock(&lock_path).map_err(Error::cache(&lock_path))?;
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            let partial = blob.with_file_name(format!("{etag}.incomplete"));
            make_parent(&blob).map_err(Error::cache(&blob))?;
            download(&partial)?;
            fs::rename(&partial, &blob).map_err(Error::cache(&blob))?;
        }
        let path = self.snapshot(commit).join(file);
        if path.exists() {
            return Ok(());
        }
        // A link whose blob was deleted would be in the way.
        fs::remove_file(&path).ok();
        let target = Path::new(&"../".repeat(Path::new(file).components().count() + 1)).join("blobs").join(etag);
        make_parent(&path).and_then(|()| link(&target, &blob, &path)).map_err(Error::cache(&path))
    }
}

/// The names of the files in a snapshot, as the hub writes them.
pub(crate) fn files(folder: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for path in entries(folder) {
        let Some(name) = path.file_name().and_then(|name| name.to_str()) else { continue };
        if path.is_dir() {
            names.extend(files(&path).into_iter().map(|inner| format!("{name}/{inner}")));
        } else if path.exists() {
            names.insert(name.to_owned());
        }
    }
    names
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Waits for any other process that is downloading the same blob.
fn lock(path: &Path) -> io::Result<File> {
    make_parent(path)?;
    let file = File::options().create(true).append(true).read(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// A relative link lets the cache be moved.
#[cfg(unix)]
fn link(relative: &Path, _absolute: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(relative, path)
}

/// Windows allows symbolic links only to administrators and developers.
#[cfg(not(unix))]
fn link(_relative: &Path, absolute: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(absolute, path)
}
