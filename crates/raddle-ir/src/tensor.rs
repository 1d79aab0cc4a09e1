//! Tensor types, run-time row counts and views.

use std::ops::{Index, IndexMut};

use raddle_quant::DType;

/// Declares a typed index into a list, which prints with a prefix.
#[macro_export]
#[doc(hidden)]
macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            /// The id of the item at `index`.
            pub const fn new(index: usize) -> Self {
                Self(index as u32)
            }

            /// The item's position in its list.
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }
    };
}

id_type!(
    /// A tensor of a graph.
    TensorId,
    "%"
);
id_type!(
    /// A row count that is given with each run, such as the number of tokens.
    ExtentId,
    "e"
);

/// The most extents that a graph may have.
pub const MAX_EXTENTS: usize = 4;

/// A value for every extent: the capacities that a plan is built for, or the live counts of one run.
///
/// A live count is at least 1 and at most the capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extents(pub [u32; MAX_EXTENTS]);

impl Extents {
    /// Every extent is 1.
    pub const ONES: Self = Self([1; MAX_EXTENTS]);

    /// These values, but `value` for `extent`.
    #[must_use]
    pub fn with(mut self, extent: ExtentId, value: u32) -> Self {
        self[extent] = value;
        self
    }

    /// Whether every value lies between 1 and its capacity.
    pub fn fit(&self, capacity: &Self) -> bool {
        self.0.iter().zip(capacity.0).all(|(value, capacity)| (1..=capacity).contains(value))
    }
}

impl Index<ExtentId> for Extents {
    type Output = u32;

    fn index(&self, extent: ExtentId) -> &u32 {
        &self.0[extent.index()]
    }
}

impl IndexMut<ExtentId> for Extents {
    fn index_mut(&mut self, extent: ExtentId) -> &mut u32 {
        &mut self.0[extent.index()]
    }
}

/// A tensor's row count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// The same in every run.
    Fixed(u32),
    /// Given with each run.
    Extent(ExtentId),
}

impl Rows {
    /// The count under `extents`.
    pub fn count(self, extents: &Extents) -> u32 {
        match self {
            Self::Fixed(rows) => rows,
            Self::Extent(extent) => extents[extent],
        }
    }
}

impl From<u32> for Rows {
    fn from(rows: u32) -> Self {
        Self::Fixed(rows)
    }
}

impl From<ExtentId> for Rows {
    fn from(extent: ExtentId) -> Self {
        Self::Extent(extent)
    }
}

/// The element type and shape of a row-major matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// How elements are stored.
    pub dtype: DType,
    /// The number of rows.
    pub rows: Rows,
    /// Elements in a row.
    pub cols: u32,
}

impl TensorType {
    /// A `rows` by `cols` matrix of `dtype`.
    pub fn new(dtype: DType, rows: impl Into<Rows>, cols: u32) -> Self {
        Self { dtype, rows: rows.into(), cols }
    }

    /// The size of a row.
    pub fn row_bytes(&self) -> u64 {
        self.dtype.bytes(self.cols.into())
    }

    /// The size of all rows under `extents`. Saturates, so that an absurd shape fails to allocate.
    pub fn bytes(&self, extents: &Extents) -> u64 {
        self.row_bytes().saturating_mul(self.rows.count(extents).into())
    }
}

/// A range of a tensor's columns, over all its rows. Only `F32` tensors have views narrower than themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The tensor that holds the elements.
    pub tensor: TensorId,
    /// The first column.
    pub first_col: u32,
    /// The number of columns.
    pub cols: u32,
}

impl View {
    /// `cols` of this view's columns, from its column `first`.
    #[must_use]
    pub fn columns(self, first: u32, cols: u32) -> Self {
        Self { first_col: self.first_col.saturating_add(first), cols, ..self }
    }
}
