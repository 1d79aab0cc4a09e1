//! A model in several GGUF files: `NAME-00001-of-00003.gguf` and so on. The first has the settings.

use std::path::{Path, PathBuf};

use super::{Gguf, MAX_ENTRIES, at_most};
use crate::error::{At, ErrorKind, Result};
use crate::mapping::Mapping;
use crate::tensors::Tensors;

/// Each shard is a mapping, and systems limit those.
const MAX_SHARDS: u64 = 4096;

impl Gguf {
    /// The file with the settings of the model that `file` belongs to.
    pub fn open(path: &Path, file: Mapping) -> Result<Self> {
        let named = Self::parse(path, file).at(path)?;
        if named.place().at(path)?.0 == 0 { Ok(named) } else { named.sibling(0) }
    }

    /// The tensors of all the shards.
    pub fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        self.add_tensors(&mut tensors).at(&self.path)?;
        for index in 1..self.place().at(&self.path)?.1 {
            let shard = self.sibling(index)?;
            at_most(MAX_ENTRIES, (tensors.iter().len() + shard.table.len()) as u64, "tensors").at(&shard.path)?;
            shard.add_tensors(&mut tensors).at(&shard.path)?;
        }
        let found = tensors.iter().len();
        match self.get::<u32>("split.tensors.count").at(&self.path)? {
            Some(listed) if listed as usize != found => {
                Err(ErrorKind::Malformed(format!("its shards should have {listed} tensors, but have {found}")))
            }
            _ => Ok(tensors),
        }
        .at(&self.path)
    }

    /// The file's index among the shards, and their number.
    fn place(&self) -> Result<(u32, u32), ErrorKind> {
        let (index, count) = (self.get("split.no")?.unwrap_or(0), self.get("split.count")?.unwrap_or(1_u32).max(1));
        at_most(MAX_SHARDS, count.into(), "shards")?;
        if index >= count {
            return Err(ErrorKind::Malformed(format!("split.no is {index}, but split.count is {count}")));
        }
        Ok((index, count))
    }

    fn sibling(&self, index: u32) -> Result<Self> {
        let (own, count) = self.place().at(&self.path)?;
        let path = sibling_path(&self.path, own, index, count);
        let path = path.ok_or(ErrorKind::RenamedShard { number: own + 1, count }).at(&self.path)?;
        let file = Mapping::open_shard(&path)?;
        let shard = Self::parse(&path, file).at(&path)?;
        let (found, of) = shard.place().at(&path)?;
        if (found, of) != (index, count) {
            let fault = format!("it is shard {} of {of}, but is named as {} of {count}", found + 1, index + 1);
            return Err(ErrorKind::Malformed(fault).at(&path));
        }
        Ok(shard)
    }
}

/// A link is not followed, since a hub cache keeps its target elsewhere and under another name.
fn sibling_path(path: &Path, own: u32, index: u32, count: u32) -> Option<PathBuf> {
    let ending = |index: u32| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let stem = path.file_name()?.to_str()?.strip_suffix(&ending(own))?;
    Some(path.with_file_name(format!("{stem}{}", ending(index))))
}
