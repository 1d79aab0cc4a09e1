//! The GGUF container: typed metadata, and a table of tensors.

mod inventory;
mod model;
mod rope;
mod settings;
mod split;
mod table;
mod text;
mod value;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::table::TensorEntry;
pub use self::table::gguf_type_number;
use self::value::{Cursor, FromValue, Value};
use crate::error::ErrorKind;
use crate::mapping::Mapping;

pub(crate) const MAGIC: &[u8] = b"GGUF";

/// The most settings, and the most tensors, of a model. The largest have a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;

/// A GGUF file with its header parsed. Its tensors are not checked until they are asked for.
pub(crate) struct Gguf {
    path: PathBuf,
    file: Mapping,
    metadata: BTreeMap<String, Value>,
    table: Vec<TensorEntry>,
    header_end: u64,
}

impl Gguf {
    fn parse(path: &Path, file: Mapping) -> Result<Self, ErrorKind> {
        if !file.bytes().starts_with(MAGIC) {
            return Err(file.unknown_format());
        }
        let mut cursor = Cursor::new(&file, MAGIC.len());
        match cursor.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => {
                return Err(ErrorKind::unsupported("GGUF byte order", "big-endian"));
            }
            version => return Err(ErrorKind::unsupported("GGUF version", version)),
        }
        let tensor_count = at_most(MAX_ENTRIES, cursor.u64()?, "tensors")?;
        let setting_count = at_most(MAX_ENTRIES, cursor.u64()?, "settings")?;

        let mut metadata = BTreeMap::new();
        for _ in 0..setting_count {
            let key = cursor.name()?;
            if metadata.insert(key.clone(), cursor.tagged_value()?).is_some() {
                return Err(ErrorKind::Malformed(format!("the setting {key} appears twice")));
            }
        }
        let table = (0..tensor_count).map(|_| TensorEntry::parse(&mut cursor)).collect::<Result<_, _>>()?;
        let header_end = cursor.position() as u64;
        Ok(Self { path: path.to_owned(), file, metadata, table, header_end })
    }

    /// A setting that may be absent, but may not be of another type.
    fn get<T: FromValue>(&self, key: &str) -> Result<Option<T>, ErrorKind> {
        let convert = |value| {
            let mismatch = || format!("{key} should be {}, but is {}", T::EXPECTED, self.show(key));
            T::from_value(value, &self.file).ok_or_else(|| ErrorKind::Malformed(mismatch()))
        };
        self.metadata.get(key).map(convert).transpose()
    }

    fn require<T: FromValue>(&self, key: &str) -> Result<T, ErrorKind> {
        self.get(key)?.ok_or_else(|| ErrorKind::MissingSetting(key.to_owned()))
    }

    /// The value of a setting that is present, for a message.
    fn show(&self, key: &str) -> String {
        self.metadata[key].show(&self.file)
    }
}

fn at_most(limit: u64, count: u64, what: &str) -> Result<u64, ErrorKind> {
    if count > limit {
        return Err(ErrorKind::Malformed(format!("it claims {count} {what}, and the limit is {limit}")));
    }
    Ok(count)
}
