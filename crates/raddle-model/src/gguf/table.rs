//! The table of a GGUF file's tensors, and the types that they can have.

use raddle_ir::DType;

use super::value::Cursor;
use super::{Gguf, at_most};
use crate::error::ErrorKind;
use crate::tensors::{Stored, Tensors};

const MAX_RANK: u64 = 4;
const DEFAULT_ALIGNMENT: u32 = 32;

/// Each type's number and name, and the elements and bytes in a block of it. One is supported once a [`DType`] has its
/// name.
#[rustfmt::skip]
const TYPES: &[(u32, &str, u64, u64)] = &[
    (0, "F32", 1, 4), (1, "F16", 1, 2), (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20), (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24), (8, "Q8_0", 32, 34), (9, "Q8_1", 32, 40), (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176), (14, "Q6_K", 256, 210), (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74), (18, "IQ3_XXS", 256, 98), (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110), (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136), (24, "I8", 1, 1),
    (25, "I16", 1, 2), (26, "I32", 1, 4), (27, "I64", 1, 8), (28, "F64", 1, 8), (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2), (34, "TQ1_0", 256, 54), (35, "TQ2_0", 256, 66), (39, "MXFP4", 32, 17), (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
];

/// GGUF's number for a type, if it has one.
pub fn gguf_type_number(dtype: DType) -> Option<u32> {
    TYPES.iter().find(|(_, name, ..)| *name == dtype.to_string()).map(|(number, ..)| *number)
}

pub(super) struct TensorEntry {
    name: String,
    /// Rows first, which is the reverse of the file's order.
    shape: Vec<u64>,
    type_number: u32,
    offset: u64,
}

impl TensorEntry {
    pub fn parse(cursor: &mut Cursor) -> Result<Self, ErrorKind> {
        let name = cursor.name()?;
        let rank = at_most(MAX_RANK, cursor.u32()?.into(), "dimensions in a tensor")?;
        let mut shape = (0..rank).map(|_| cursor.u64()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(Self { name, shape, type_number: cursor.u32()?, offset: cursor.u64()? })
    }

    fn type_name_and_size(&self) -> Result<(&'static str, u64), ErrorKind> {
        let Self { name, shape, type_number, .. } = self;
        let Some(&(_, type_name, block_len, block_bytes)) = TYPES.iter().find(|(number, ..)| number == type_number)
        else {
            let found = format!("number {type_number}");
            return Err(ErrorKind::UnsupportedWeightType { tensor: name.clone(), found });
        };
        let elements = shape.iter().try_fold(1_u64, |product, &extent| product.checked_mul(extent));
        let elements = elements.filter(|_| shape.last().unwrap_or(&1).is_multiple_of(block_len));
        let size = elements.and_then(|elements| (elements / block_len).checked_mul(block_bytes));
        let fault = || ErrorKind::Malformed(format!("{name} has the shape {shape:?}, which {type_name} cannot hold"));
        Ok((type_name, size.ok_or_else(fault)?))
    }
}

impl Gguf {
    /// Adds the tensors of this one file.
    pub(super) fn add_tensors(&self, tensors: &mut Tensors) -> Result<(), ErrorKind> {
        let alignment = self.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(ErrorKind::Malformed(format!("general.alignment is {alignment}, not a power of two")));
        }
        let data_start = self.header_end.next_multiple_of(alignment.into());
        // The format leaves the table's order free. In the order of the data, overlaps show between neighbours.
        let mut table: Vec<_> = self.table.iter().collect();
        table.sort_by_key(|entry| entry.offset);
        let (mut previous, mut previous_end) = ("", 0);
        for entry @ TensorEntry { name, shape, offset, .. } in table {
            let (type_name, size) = entry.type_name_and_size()?;
            if offset % u64::from(alignment) != 0 {
                let fault = format!("{name} is misaligned: its offset {offset} is no multiple of {alignment}");
                return Err(ErrorKind::Malformed(fault));
            } else if *offset < previous_end {
                return Err(ErrorKind::Malformed(format!("{name} overlaps {previous}")));
            }
            let bytes = self.file.blob(name, data_start.saturating_add(*offset), size)?;
            (previous, previous_end) = (name, offset + size);
            tensors.insert(Stored {
                name: name.clone(),
                type_name: type_name.to_owned(),
                shape: shape.clone(),
                bytes,
            })?;
        }
        Ok(())
    }
}
