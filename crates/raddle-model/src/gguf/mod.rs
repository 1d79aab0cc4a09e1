//! The GGUF container: typed metadata, and a table of tensors.

mod model;
mod text;
mod value;

use std::collections::BTreeMap;

use raddle_ir::DType;

use self::value::{Cursor, FromValue, Value};
use crate::error::ErrorKind;
use crate::mapping::Mapping;
use crate::tensors::{Stored, Tensors};

pub(crate) const MAGIC: &[u8] = b"GGUF";

/// The most settings, and the most tensors, in a file. The largest models have a few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_RANK: u64 = 4;
const DEFAULT_ALIGNMENT: u32 = 32;

/// A GGUF file with its header parsed. Its tensors are not checked until they are asked for.
pub(crate) struct Gguf {
    file: Mapping,
    metadata: BTreeMap<String, Value>,
    table: Vec<TensorEntry>,
    header_end: u64,
}

struct TensorEntry {
    name: String,
    /// Rows first, which is the reverse of the file's order.
    shape: Vec<u64>,
    type_id: u32,
    offset: u64,
}

impl Gguf {
    pub fn parse(file: Mapping) -> Result<Self, ErrorKind> {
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
        Ok(Self { file, metadata, table, header_end })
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

    fn tensors(&self) -> Result<Tensors, ErrorKind> {
        let alignment = self.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(ErrorKind::Malformed(format!("general.alignment is {alignment}, not a power of two")));
        }
        let data_start = self.header_end.next_multiple_of(alignment.into());
        let mut tensors = Tensors::default();
        let mut previous_end = 0;
        // The format leaves the table's order free. In the order of the data, overlaps show between neighbours.
        let mut table: Vec<_> = self.table.iter().collect();
        table.sort_by_key(|entry| entry.offset);
        for entry @ TensorEntry { name, shape, offset, .. } in table {
            let dtype = entry.dtype()?;
            let size = entry.size(dtype)?;
            let bytes = self.file.blob(name, data_start.saturating_add(*offset), size)?;
            if offset % u64::from(alignment) != 0 || *offset < previous_end {
                return Err(ErrorKind::Malformed(format!("{name} is misaligned or overlaps another tensor")));
            }
            previous_end = offset + size;
            tensors.insert(Stored { name: name.clone(), dtype, shape: shape.clone(), bytes })?;
        }
        Ok(tensors)
    }
}

impl TensorEntry {
    fn parse(cursor: &mut Cursor) -> Result<Self, ErrorKind> {
        let name = cursor.name()?;
        let rank = at_most(MAX_RANK, cursor.u32()?.into(), "dimensions in a tensor")?;
        let mut shape = (0..rank).map(|_| cursor.u64()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(Self { name, shape, type_id: cursor.u32()?, offset: cursor.u64()? })
    }

    fn dtype(&self) -> Result<DType, ErrorKind> {
        let name = TYPE_NAMES.iter().find(|(id, _)| *id == self.type_id).map(|(_, name)| *name);
        let found = name.map_or_else(|| format!("number {}", self.type_id), str::to_owned);
        let dtype = DType::WEIGHTS.into_iter().find(|dtype| dtype.to_string() == found);
        dtype.ok_or_else(|| ErrorKind::UnsupportedWeightType { tensor: self.name.clone(), found })
    }

    fn size(&self, dtype: DType) -> Result<u64, ErrorKind> {
        let block_len = dtype.block_len() as u64;
        let elements = self.shape.iter().try_fold(1_u64, |product, &extent| product.checked_mul(extent));
        let elements = elements.filter(|_| self.shape.last().unwrap_or(&1).is_multiple_of(block_len));
        elements.and_then(|elements| (elements / block_len).checked_mul(dtype.block_bytes() as u64)).ok_or_else(|| {
            ErrorKind::Malformed(format!("{} has the shape {:?}, which {dtype} cannot hold", self.name, self.shape))
        })
    }
}

fn at_most(limit: u64, count: u64, what: &str) -> Result<u64, ErrorKind> {
    if count > limit {
        return Err(ErrorKind::Malformed(format!("it claims {count} {what}, and the limit is {limit}")));
    }
    Ok(count)
}

/// GGUF's number for a type, if it has one.
pub fn gguf_type_number(dtype: DType) -> Option<u32> {
    TYPE_NAMES.iter().find(|(_, name)| *name == dtype.to_string()).map(|(number, _)| *number)
}

/// GGUF's tensor types. One is supported once a [`DType`] has its name.
#[rustfmt::skip]
const TYPE_NAMES: &[(u32, &str)] = &[
    (0, "F32"), (1, "F16"), (2, "Q4_0"), (3, "Q4_1"), (6, "Q5_0"), (7, "Q5_1"), (8, "Q8_0"), (9, "Q8_1"),
    (10, "Q2_K"), (11, "Q3_K"), (12, "Q4_K"), (13, "Q5_K"), (14, "Q6_K"), (15, "Q8_K"),
    (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"), (21, "IQ3_S"), (22, "IQ2_S"),
    (23, "IQ4_XS"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (30, "BF16"),
    (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"), (41, "Q1_0"),
];
