//! Describes weights to the shaders that read them, in their home layout or in the file's.

use raddle_ir::{DType, Operand};
use raddle_quant::{BlockFormat, Encoding, Factor, Field, Offset, Part};

use crate::draft::{Draft, Site};
use crate::layout::{self, GROUP_ROWS, Layout, Record, UNIT};
use crate::shader::{Name, Value, wgsl};

/// The workgroup memory that reading a matrix of this type takes.
pub(crate) fn shared_bytes(dtype: DType) -> u32 {
    dtype.block_format().and_then(levels).map_or(0, |levels| 4 * levels.len() as u32)
}

fn levels(format: &BlockFormat) -> Option<&'static [i8; 16]> {
    if let Encoding::Table(levels) = format.codes.encoding { Some(levels) } else { None }
}

/// Whether the signed bytes that stand for a format's codes need more than a scale.
pub(crate) fn has_offsets(format: &BlockFormat) -> bool {
    format.offset != Offset::None || imbalance(format) != 0.0
}

/// The level of the code that is stored as zero, as a share of half the codes' range.
fn imbalance(format: &BlockFormat) -> f32 {
    let middle = 1u8 << (format.codes.bits() - 1);
    if levels(format).is_some() { 0.0 } else { f32::from(format.codes.level(middle)) / f32::from(middle) }
}

/// The parts of the scales and minimums, as those of one number for each group.
fn record_parts(format: &BlockFormat) -> impl Iterator<Item = Part> {
    let scale_bits = Record::of(format).scale_bits;
    let mins = format.offset.mins().into_iter().flat_map(|mins| mins.parts);
    let mins = mins.map(move |part| Part { shift: part.shift + scale_bits, ..part.clone() });
    format.scales.into_iter().flat_map(|scales| scales.parts).cloned().chain(mins)
}

/// The first of the 16 bytes of a block that hold those parts.
fn record_start(format: &BlockFormat) -> usize {
    record_parts(format).map(|part| part.start.byte / 16 * 16).min().unwrap_or(0)
}

/// The top bit of a field's numbers, if flipping it makes them unsigned.
fn sign_bit(field: &Field) -> u32 {
    u32::from(field.encoding == Encoding::Signed) << (field.bits() - 1)
}

impl From<Part> for Value {
    fn from(Part { numbers, width, shift, start, run, layers }: Part) -> Self {
        let [first, count, byte, run, layers] =
            [numbers.start, numbers.len(), start.byte, run, layers].map(|n| n as u32);
        Self::call("Part", [first, count, width, shift, 8 * byte + start.bit, run, layers])
    }
}

impl Draft<'_> {
    /// Matrices or tables, read as `weights.wgsl` says. `None` if one has a layout that it cannot read.
    pub fn matrices<S: Into<Site>>(&mut self, matrices: impl IntoIterator<Item = (Name, S)>) -> Option<&mut Self> {
        let mut most_vectors = 0;
        for (index, (name, site)) in matrices.into_iter().enumerate() {
            let site = site.into();
            let operand = self.target().operand(site);
            let (dtype, layout) = (operand.ty.dtype, Layout::of(&operand.ty));
            let (format, mut vectors) = (dtype.block_format(), layout.body.bits.div_ceil(128));
            self.operand(name, site, "vec4<u32>").describe(name, "MATRIX", index as u32);
            self.describe(name, "BLOCKS", format.is_some()).describe(name, "BF16", dtype == DType::BF16);
            self.describe(name, "BITS", layout::bits(dtype)).describe(name, "VECTORS", vectors);
            if let Some(format) = format {
                self.meaning(name, format);
            }
            match (operand.home, format) {
                (Some(home), _) if home != layout.home() => return None,
                (Some(_), _) => {
                    let start = if let Site::Repacked { start, .. } = site { start } else { 0 };
                    self.include(wgsl!("home")).planes(name, &layout, start).describe(name, "AT_HOME", true);
                }
                (None, None) => self.float_rows(name, &operand),
                (None, Some(format)) => {
                    self.block_rows(name, &operand, format)?;
                    vectors = UNIT / 16;
                }
            }
            most_vectors = most_vectors.max(vectors);
        }
        Some(self.include(wgsl!("weights")).set("UNIT", UNIT).set("BODY_VECTORS", most_vectors))
    }

    /// Describes a matrix in the home layout that begins at vector `start` of its binding.
    pub fn planes(&mut self, name: Name, layout: &Layout, start: u32) -> &mut Self {
        for (constant, plane) in layout.planes() {
            self.describe(name, constant, Value::call("Plane", [plane.start, plane.bits, plane.span, plane.cover()]));
        }
        self.describe(name, "GROUP_ROWS", GROUP_ROWS).describe(name, "GROUP_VECTORS", layout.vectors);
        self.describe(name, "BODY_BITS", layout.body.bits / UNIT).describe(name, "TAIL_BITS", layout.tails.bits / UNIT);
        self.describe(name, "HEAD_BITS", layout.heads.bits).describe(name, "REST_BITS", layout.rests.bits);
        self.include(wgsl!("planes")).describe(name, "START", start)
    }

    /// What a format's numbers stand for.
    fn meaning(&mut self, name: Name, format: &BlockFormat) {
        let Record { groups, scale_bits, min_bits } = Record::of(format);
        self.describe(name, "UNIT_GROUPS", groups).describe(name, "EXPONENT", matches!(format.d, Factor::Exponent(_)));
        self.describe(name, "SCALE_BITS", scale_bits).describe(name, "MIN_BITS", min_bits);
        self.describe(name, "SCALE_ZERO", f32::from(format.scales.as_ref().map_or(0, Field::zero)));
        self.describe(name, "OFFSETS", has_offsets(format)).describe(name, "IMBALANCE", imbalance(format));
        self.describe(name, "BLOCK_OFFSET", matches!(format.offset, Offset::Block(_)));
        self.describe(name, "TABLE", levels(format).is_some());
        if let Some(levels) = levels(format) {
            self.describe(name, "LEVELS", Value::call("vec4", bytemuck::cast::<_, [u32; 4]>(*levels)));
        }
    }

    fn float_rows(&mut self, name: Name, operand: &Operand) {
        let per_vector = 128 / layout::bits(operand.ty.dtype);
        let aligned = (operand.stride | operand.first_col | operand.ty.cols).is_multiple_of(per_vector);
        self.include(wgsl!("float_rows")).view(name, operand).describe(name, "FLOAT_ROWS", true);
        self.describe(name, "ALIGNED", aligned);
    }

    /// `None` for a view that starts within a block.
    fn block_rows(&mut self, name: Name, operand: &Operand, format: &BlockFormat) -> Option<()> {
        let (len, bytes) = (format.len as u32, format.bytes as u32);
        operand.first_col.is_multiple_of(len).then_some(())?;
        let last_vector = (operand.bytes(&self.target().kernel.capacity) - 1) / 16;
        self.include(wgsl!("block_rows")).describe(name, "ROW_BLOCKS", operand.ty.cols / len);
        self.describe(name, "STRIDE", operand.stride / len).describe(name, "FIRST", operand.first_col / len);
        self.describe(name, "BLOCK_UNITS", len / UNIT).describe(name, "BLOCK_BYTES", bytes);
        self.describe(name, "LAST_VECTOR", last_vector as u32);

        let factors = [Some(format.d), format.offset.factor()].into_iter().flatten().map(Factor::bytes);
        let factors = factors.map(|bytes| Value::call("vec2", [bytes.start as u32, bytes.len() as u32]));
        self.list(name, ["FACTOR_BYTES", "FACTOR_COUNT"], factors);
        self.list(name, ["CODE_PARTS", "CODE_PART_COUNT"], format.codes.parts.iter().cloned().map(Value::from));
        self.list(name, ["RECORD_PARTS", "RECORD_PART_COUNT"], record_parts(format).map(Value::from));
        self.describe(name, "RECORD_START", record_start(format) as u32);
        self.describe(name, "CODE_SIGN", sign_bit(&format.codes));
        self.describe(name, "SCALE_SIGN", format.scales.as_ref().map_or(0, sign_bit));
        Some(())
    }

    /// Defines an array, unless it is empty, and its length.
    fn list(&mut self, owner: Name, [name, count]: [&'static str; 2], items: impl Iterator<Item = Value>) {
        let items: Vec<Value> = items.collect();
        self.describe(owner, count, items.len() as u32);
        if !items.is_empty() {
            self.describe(owner, name, Value::Call("array", items));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new format that fails here needs more than its description.
    #[test]
    fn every_block_format_can_be_read_from_the_file() {
        for dtype in DType::BLOCKS {
            let format = dtype.block_format().unwrap();
            for part in format.codes.parts {
                assert!(part.numbers == (0..format.len) && (part.run * part.layers).is_power_of_two(), "{dtype}");
                let whole_vectors = part.run >= 16 && part.start.bit == 0;
                assert!(whole_vectors || (format.len, part.run, part.layers) == (32, 1, 8), "{dtype}");
            }
            for part in record_parts(format) {
                assert!(
                    part.numbers.clone().all(|group| part.place(group).byte < record_start(format) + 16),
                    "{dtype}"
                );
            }
            for factor in [Some(format.d), format.offset.factor()].into_iter().flatten().map(Factor::bytes) {
                assert!((format.bytes | factor.start).is_multiple_of(factor.len()), "{dtype}");
            }
        }
    }
}
