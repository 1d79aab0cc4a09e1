//! GGUF's metadata values, and the cursor that reads them.

use std::ops::Range;

use super::at_most;
use crate::error::ErrorKind;
use crate::mapping::Mapping;

/// Real headers reach about 20 MiB, nearly all of it vocabulary. The limit bounds the time spent on a false one.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The longest real arrays hold about half a million merges.
const MAX_ARRAY_LEN: u64 = 1 << 22;
const MAX_NAME_BYTES: u64 = 1 << 10;

const ARRAY_TAG: u32 = 9;

/// A metadata value. Strings and arrays stay in the file until they are asked for.
#[derive(Debug)]
pub(super) enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(Range<usize>),
    Array { element_tag: u32, len: u64, start: usize },
}

impl Value {
    pub fn show(&self, file: &Mapping) -> String {
        match self {
            Self::Integer(value) => value.to_string(),
            Self::Float(value) => format!("{:?}", *value as f32),
            Self::Bool(value) => value.to_string(),
            Self::String(range) => format!("\"{}\"", file.bytes()[range.start..][..range.len().min(80)].escape_ascii()),
            Self::Array { len, .. } => format!("an array of {len}"),
        }
    }
}

/// A type that a setting can be read as.
pub(super) trait FromValue: Sized {
    const EXPECTED: &str;

    fn from_value(value: &Value, file: &Mapping) -> Option<Self>;
}

impl FromValue for u32 {
    const EXPECTED: &str = "an unsigned 32-bit integer";

    fn from_value(value: &Value, _: &Mapping) -> Option<Self> {
        if let Value::Integer(value) = *value { value.try_into().ok() } else { None }
    }
}

impl FromValue for f32 {
    const EXPECTED: &str = "a number";

    fn from_value(value: &Value, _: &Mapping) -> Option<Self> {
        match *value {
            Value::Float(value) => Some(value as f32),
            Value::Integer(value) => Some(value as f32),
            _ => None,
        }
    }
}

impl FromValue for bool {
    const EXPECTED: &str = "true or false";

    fn from_value(value: &Value, _: &Mapping) -> Option<Self> {
        if let Value::Bool(value) = *value { Some(value) } else { None }
    }
}

impl FromValue for String {
    const EXPECTED: &str = "UTF-8 text";

    fn from_value(value: &Value, file: &Mapping) -> Option<Self> {
        let Value::String(range) = value else { return None };
        String::from_utf8(file.bytes()[range.clone()].to_vec()).ok()
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    const EXPECTED: &str = "an array with another type of element";

    fn from_value(value: &Value, file: &Mapping) -> Option<Self> {
        let Value::Array { element_tag, len, start } = *value else { return None };
        let mut cursor = Cursor::new(file, start);
        (0..len).map(|_| T::from_value(&cursor.element(element_tag).ok()?, file)).collect()
    }
}

/// A number or a truth value for all layers, or one for each.
pub(super) enum PerLayer {
    All(u32),
    Each(Vec<u32>),
}

impl PerLayer {
    pub fn of(&self, layer: usize) -> Option<u32> {
        match self {
            Self::All(value) => Some(*value),
            Self::Each(values) => values.get(layer).copied(),
        }
    }
}

impl FromValue for PerLayer {
    const EXPECTED: &str = "an unsigned 32-bit integer, or an array with a value for each layer";

    fn from_value(value: &Value, file: &Mapping) -> Option<Self> {
        let marks = || Some(Vec::<bool>::from_value(value, file)?.into_iter().map(u32::from).collect());
        u32::from_value(value, file)
            .map(Self::All)
            .or_else(|| Vec::from_value(value, file).or_else(marks).map(Self::Each))
    }
}

/// A position in a header.
pub(super) struct Cursor<'a> {
    file: &'a Mapping,
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a Mapping, position: usize) -> Self {
        Self { file, position }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn u32(&mut self) -> Result<u32, ErrorKind> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, ErrorKind> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// The name of a setting or a tensor.
    pub fn name(&mut self) -> Result<String, ErrorKind> {
        let len = at_most(MAX_NAME_BYTES, self.u64()?, "bytes in a name")?;
        Ok(String::from_utf8_lossy(&self.file.bytes()[self.skip(len)?]).into_owned())
    }

    pub fn tagged_value(&mut self) -> Result<Value, ErrorKind> {
        let tag = self.u32()?;
        if tag != ARRAY_TAG {
            return self.element(tag);
        }
        let element_tag = self.u32()?;
        let len = at_most(MAX_ARRAY_LEN, self.u64()?, "elements in an array")?;
        let start = self.position;
        for _ in 0..len {
            self.element(element_tag)?;
        }
        Ok(Value::Array { element_tag, len, start })
    }

    fn element(&mut self, tag: u32) -> Result<Value, ErrorKind> {
        Ok(match tag {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.u64().and_then(|len| self.skip(len))?),
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            ARRAY_TAG => return Err(ErrorKind::unsupported("the element type of a GGUF array", "array")),
            _ => return Err(ErrorKind::Malformed(format!("unknown value type {tag} before byte {}", self.position))),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], ErrorKind> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.file.bytes()[self.skip(N as u64)?]);
        Ok(bytes)
    }

    fn skip(&mut self, len: u64) -> Result<Range<usize>, ErrorKind> {
        at_most(MAX_HEADER_BYTES, len.saturating_add(self.position as u64), "bytes of header")?;
        let range = self.file.range("the header", self.position as u64, len)?;
        self.position = range.end;
        Ok(range)
    }
}
