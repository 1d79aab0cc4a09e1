//! A conformance case, and the helper with which cases are written.

use std::cell::RefCell;

use fastrand::Rng;
use raddle_ir::{Blob, Builder, DType, ExtentId, Extents, Graph, InputId, Rows, Tensor};

use crate::value::Value;

/// A graph with its inputs at full capacity. Its first extent counts tokens; a second one, if any, is always full.
pub(super) struct Case {
    pub(super) name: String,
    pub(super) graph: Graph,
    pub(super) capacity: Extents,
    pub(super) inputs: Vec<(InputId, Value)>,
    pub(super) tolerance: Tolerance,
}

/// An element may be off by `relative * (scale + |expected|)`, and a result's root mean square by a third of that.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    pub(super) relative: f32,
    /// The typical size of a result.
    pub(super) scale: f32,
}

impl Tolerance {
    /// For ops that only move numbers.
    pub(super) const EXACT: Self = Self { relative: 0.0, scale: 1.0 };
    /// For `f32` arithmetic, with the few units of error that Vulkan allows `exp`, division and square roots.
    pub(super) const SINGLE: Self = Self { relative: 1e-5, scale: 1.0 };
    /// For products of operands that matrix units round to `f16`: about seven standard deviations of that rounding.
    pub(super) const HALF: Self = Self { relative: 3e-3, scale: 1.0 };
    /// For activations rounded to 8 bits, a standard deviation of 0.5% on uniform numbers: about six of those.
    pub(super) const BYTE: Self = Self { relative: 3e-2, scale: 1.0 };
}

/// Where a case's tensors are within wider ones.
#[derive(Clone, Copy, Debug)]
pub(super) enum Framing {
    Whole,
    /// A view that keeps rows aligned to 16 bytes.
    Aligned,
    /// A view with an odd start and stride.
    Odd,
}

pub(super) struct Author<'g> {
    pub(super) g: &'g Builder,
    pub(super) tokens: ExtentId,
    pub(super) rng: RefCell<Rng>,
    capacity: RefCell<Extents>,
    inputs: RefCell<Vec<(InputId, Value)>>,
}

impl Case {
    /// A case for up to `tokens` tokens, whose result is what `write` returns.
    pub(super) fn new(
        name: String,
        tokens: u32,
        tolerance: Tolerance,
        write: impl for<'g> FnOnce(&Author<'g>) -> Tensor<'g>,
    ) -> Self {
        let name = format!("{name}, {tokens} tokens");
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
        let g = Builder::new();
        let extent = g.extent("tokens");
        let capacity = RefCell::new(Extents::ONES.with(extent, tokens));
        let author =
            Author { g: &g, tokens: extent, rng: Rng::with_seed(seed).into(), capacity, inputs: Vec::new().into() };
        g.output(write(&author));
        let (capacity, inputs) = (author.capacity.into_inner(), author.inputs.into_inner());
        let graph = g.finish().unwrap_or_else(|error| panic!("the case {name:?} is wrong: {error}"));
        Self { name, graph, capacity, inputs, tolerance }
    }

    pub(super) fn ops(&self) -> impl Iterator<Item = &'static str> {
        self.graph.nodes().map(|(_, node)| node.op.name())
    }
}

impl<'g> Author<'g> {
    pub(super) fn count(&self, rows: impl Into<Rows>) -> usize {
        rows.into().count(&self.capacity.borrow()) as usize
    }

    pub(super) fn extent(&self, name: &str, capacity: u32) -> ExtentId {
        let extent = self.g.extent(name);
        self.capacity.borrow_mut()[extent] = capacity;
        extent
    }

    pub(super) fn input(&self, rows: impl Into<Rows>, value: Value) -> Tensor<'g> {
        let name = format!("input {}", self.inputs.borrow().len());
        let (id, tensor) = self.g.input(&name, value.dtype, rows, value.cols as u32);
        self.inputs.borrow_mut().push((id, value));
        tensor
    }

    /// An input of the given numbers, with NaNs in the columns that `framing` adds around them.
    pub(super) fn framed(&self, rows: impl Into<Rows>, cols: u32, numbers: &[f32], framing: Framing) -> Tensor<'g> {
        let (before, after) = match framing {
            Framing::Whole => (0, 0),
            Framing::Aligned => (32, 4),
            Framing::Odd => (3, 2),
        };
        let frame = |row: &[f32]| [&vec![f32::NAN; before], row, &vec![f32::NAN; after]].concat();
        let wide: Vec<f32> = numbers.chunks(cols as usize).flat_map(frame).collect();
        self.input(rows, Value::from_floats(before + cols as usize + after, &wide)).columns(before as u32, cols)
    }

    /// Uniform numbers with a root mean square of `scale`.
    pub(super) fn floats(&self, rows: impl Into<Rows> + Copy, cols: u32, scale: f32, framing: Framing) -> Tensor<'g> {
        let numbers = Value::random(&mut self.rng.borrow_mut(), DType::F32, self.count(rows), cols as usize, scale);
        self.framed(rows, cols, &numbers.floats(), framing)
    }

    pub(super) fn indices(&self, rows: impl Into<Rows>, indices: &[u32]) -> Tensor<'g> {
        self.input(rows, Value::from_indices(1, indices))
    }

    pub(super) fn weight(&self, dtype: DType, rows: u32, cols: u32, scale: f32) -> Tensor<'g> {
        let value = Value::random(&mut self.rng.borrow_mut(), dtype, rows as usize, cols as usize, scale);
        self.g.weight(&format!("{dtype} weight"), dtype, rows, cols, Blob::new(value.bytes))
    }
}
