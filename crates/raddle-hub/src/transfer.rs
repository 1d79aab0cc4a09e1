//! Downloads one file, going on from where it broke off.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::client::RemoteFile;
use crate::error::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;

/// How far the download of one file has come. Files come one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that have arrived, those of earlier attempts included.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// Makes the file at `path`, which may hold a beginning, a whole copy of `remote`.
pub(crate) fn complete(remote: &RemoteFile<'_>, path: &Path, report: &mut impl FnMut(Progress<'_>)) -> Result<()> {
    let mut partial = Partial::open(path).map_err(Error::cache(path))?;
    // A broken connection is taken up again for as long as each one gets further than the last.
    while partial.len < remote.size {
        let reached = partial.len;
        let (start, body) = remote.open(reached)?;
        if start < reached {
            partial.clear().map_err(Error::cache(path))?;
        }
        let show = |done| report(Progress { file: remote.name, done, total: remote.size });
        let cause = partial.append(body.take(remote.size - start), show).map_err(Error::cache(path))?;
        if partial.len <= reached {
            let RemoteFile { name, size, .. } = remote;
            let cause = format!("{name} broke off at {} of {size} bytes ({cause}); run again to resume", partial.len);
            return Err(Error::download(remote.repo, cause));
        }
    }
    partial.file.sync_data().map_err(Error::cache(path))?;
    let sha256: String = partial.digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    if partial.len != remote.size || remote.sha256.as_ref().is_some_and(|expected| *expected != sha256) {
        fs::remove_file(path).map_err(Error::cache(path))?;
        return Err(Error::download(
            remote.repo,
            format!("{} fails its checksum, and was deleted; try again", remote.name),
        ));
    }
    Ok(())
}

/// The beginning of a file, with its running checksum.
struct Partial {
    file: File,
    len: u64,
    digest: Sha256,
}

impl Partial {
    fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::options().create(true).truncate(false).read(true).write(true).open(path)?;
        let (mut len, mut digest, mut buffer) = (0, Sha256::new(), vec![0; BUFFER_BYTES]);
        while let count @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..count]);
            len += count as u64;
        }
        Ok(Self { file, len, digest })
    }

    fn clear(&mut self) -> io::Result<()> {
        (self.len, self.digest) = (0, Sha256::new());
        self.file.seek(SeekFrom::Start(0))?;
        self.file.set_len(0)
    }

    /// Takes all that `body` gives, and says why it gave no more. Only a failure of the disk is an error.
    fn append(&mut self, mut body: impl Read, mut show: impl FnMut(u64)) -> io::Result<io::Error> {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            show(self.len);
            let bytes = match body.read(&mut buffer) {
                Ok(0) => return Ok(ErrorKind::UnexpectedEof.into()),
                Ok(count) => &buffer[..count],
                Err(cause) => return Ok(cause),
            };
            self.file.write_all(bytes)?;
            self.digest.update(bytes);
            self.len += bytes.len() as u64;
        }
    }
}
