//! The element types of tensors.

use std::fmt;

use half::{bf16, f16};

use crate::block::{BlockFormat, Fields};
use crate::formats;

/// Defines [`DType`] with a variant for each of the named [`formats`], and everything that has to list them.
macro_rules! dtypes {
    ($($block:ident),*) => {
        /// How a tensor's elements are stored. All are little-endian; the block formats are GGUF's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, reason = "the names under which these formats are known")]
        pub enum DType {
            /// Unsigned integers: token ids, positions and other indices.
            U32,
            /// IEEE single precision, the type of every activation.
            F32,
            /// IEEE half precision.
            F16,
            /// The upper half of an `F32`.
            BF16,
            $(
                #[doc = concat!("See [`", stringify!($block), "`](crate::", stringify!($block), ").")]
                $block,
            )*
        }

        impl DType {
            /// Every type that has a [`BlockFormat`].
            pub const BLOCKS: [Self; [$(Self::$block),*].len()] = [$(Self::$block),*];

            /// The description of a block format, or `None` for a type that stores each element on its own.
            #[inline]
            pub const fn block_format(self) -> Option<&'static BlockFormat> {
                match self {
                    Self::U32 | Self::F32 | Self::F16 | Self::BF16 => None,
                    $(Self::$block => Some(&formats::$block),)*
                }
            }

            /// [`BlockFormat::unpack`], compiled for this format.
            ///
            /// # Panics
            /// If this is no block format, or `block` is shorter than a block.
            pub fn unpack(self, block: &[u8], fields: &mut Fields) {
                match self {
                    Self::U32 | Self::F32 | Self::F16 | Self::BF16 => panic!("{self} has no blocks"),
                    $(Self::$block => formats::$block.unpack(block, fields),)*
                }
            }
        }
    };
}

dtypes!(Q4_0, Q5_0, Q8_0, Q4_K, Q6_K, Q4_1, Q5_1, Q2_K, Q3_K, Q5_K, IQ4_NL, IQ4_XS, MXFP4);

impl DType {
    /// Every type that a weight matrix may have.
    pub const WEIGHTS: [Self; 16] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q5_0,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q6_K,
        Self::Q4_1,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q5_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    /// How many elements are stored together. A row holds a whole number of blocks.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self.block_format() {
            Some(format) => format.len,
            None => 1,
        }
    }

    /// The size of one block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        match (self, self.block_format()) {
            (_, Some(format)) => format.bytes,
            (Self::F16 | Self::BF16, None) => 2,
            (_, None) => 4,
        }
    }

    /// The size of `elements` elements, which must be a whole number of blocks.
    #[inline]
    pub const fn bytes(self, elements: u64) -> u64 {
        elements / self.block_len() as u64 * self.block_bytes() as u64
    }

    /// Decodes whole blocks. `bytes` needs no alignment.
    ///
    /// # Panics
    /// If `bytes` does not hold exactly `values.len()` elements.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len() * self.block_len(), values.len() * self.block_bytes(), "{self} bytes and values differ");
        match (self, self.block_format()) {
            (_, Some(format)) => {
                let mut fields = Fields::default();
                for (block, values) in bytes.chunks_exact(format.bytes).zip(values.chunks_exact_mut(format.len)) {
                    self.unpack(block, &mut fields);
                    format.evaluate(&fields, values);
                }
            }
            (Self::U32, None) => convert(bytes, values, |raw| u32::from_le_bytes(raw) as f32),
            (Self::F16, None) => convert(bytes, values, |raw| f16::from_le_bytes(raw).to_f32()),
            (Self::BF16, None) => convert(bytes, values, |raw| bf16::from_le_bytes(raw).to_f32()),
            (_, None) => convert(bytes, values, f32::from_le_bytes),
        }
    }
}

fn convert<const N: usize>(bytes: &[u8], values: &mut [f32], element: impl Fn([u8; N]) -> f32) {
    for (value, raw) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = element(*raw);
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
