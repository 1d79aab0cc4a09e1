//! Building a graph so that it reads as its equations.

use std::cell::RefCell;
use std::ops::{Add, Mul};

use raddle_quant::DType;

use crate::blob::Blob;
use crate::graph::{Graph, GraphError, InputId, Node, Origin, OutputId, StageId};
use crate::mixture::{Mixture, Weighting};
use crate::op::{Activation, BinaryOp, Op, Pairing, UnaryOp};
use crate::tensor::{ExtentId, MAX_EXTENTS, Rows, TensorId, TensorType, View};

/// Builds a [`Graph`]. No call fails: the first mistake is kept, and comes out of [`finish`](Self::finish).
#[derive(Default)]
pub struct Builder {
    draft: RefCell<Draft>,
}

#[derive(Default)]
struct Draft {
    graph: Graph,
    nodes_in_stage: usize,
    error: Option<GraphError>,
}

/// What a handle holds once the builder has failed. Nothing looks it up.
const BROKEN: View = View { tensor: TensorId::new(0), first_col: 0, cols: 0 };

impl Draft {
    fn stage(&mut self) -> StageId {
        if self.graph.stages.is_empty() {
            self.graph.stages.push("main".to_owned());
        }
        StageId::new(self.graph.stages.len() - 1)
    }
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a row count that each run gives.
    pub fn extent(&self, name: &str) -> ExtentId {
        self.attempt(ExtentId::new(0), |draft| {
            if draft.graph.extents.len() == MAX_EXTENTS {
                let problem = format!("a graph has at most {MAX_EXTENTS} extents");
                return Err(GraphError { place: name.to_owned(), problem });
            }
            draft.graph.extents.push(name.to_owned());
            Ok(ExtentId::new(draft.graph.extents.len() - 1))
        })
    }

    /// Begins a stage, to which the following nodes belong. Placement gives each stage a device.
    pub fn stage(&self, name: &str) -> StageId {
        let mut draft = self.draft.borrow_mut();
        draft.graph.stages.push(name.to_owned());
        draft.nodes_in_stage = 0;
        draft.stage()
    }

    /// Declares an `F32` or `U32` tensor that the host writes for each run.
    pub fn input(&self, name: &str, dtype: DType, rows: impl Into<Rows>, cols: u32) -> (InputId, Tensor<'_>) {
        let tensor = self.declare(name, TensorType::new(dtype, rows, cols), Origin::Input);
        (InputId(tensor.view.tensor), tensor)
    }

    /// Declares a constant, whose rows lie one after another in `bytes`.
    pub fn weight(&self, name: &str, dtype: DType, rows: u32, cols: u32, bytes: Blob) -> Tensor<'_> {
        self.declare(name, TensorType::new(dtype, rows, cols), Origin::Weight(bytes))
    }

    /// Appends a node of any op, and gives its result, or else the new version of the state that it updates.
    pub fn apply<'g>(&'g self, op: Op, inputs: &[Tensor<'g>]) -> Tensor<'g> {
        self.update(op, inputs).1
    }

    /// Appends a node of any op, and gives the new version of the state that it updates, and its result. If it has
    /// only one of them, that stands for both.
    pub fn update<'g>(&'g self, op: Op, inputs: &[Tensor<'g>]) -> (Tensor<'g>, Tensor<'g>) {
        let views = self.attempt([BROKEN; 2], |draft| {
            let stage = draft.stage();
            let name = format!("{}/{}.{}", draft.graph.stages[stage.index()], op.name(), draft.nodes_in_stage);
            draft.nodes_in_stage += 1;
            let inputs = inputs.iter().map(|input| self.own(*input, &name)).collect::<Result<_, _>>()?;
            let &Node { result, version, .. } = draft.graph.push(name, op, inputs, stage)?;
            Ok([version.or(result), result.or(version)].map(|id| id.map_or(BROKEN, |id| draft.graph.view(id))))
        });
        views.map(|view| Tensor { builder: self, view }).into()
    }

    /// Lets the host read `tensor` after each run.
    pub fn output(&self, tensor: Tensor<'_>) -> OutputId {
        self.attempt(OutputId::new(0), |draft| {
            let stage = draft.stage();
            draft.graph.add_output(self.own(tensor, "output")?, stage)
        })
    }

    /// The graph, without the nodes that nothing needs, or the first mistake in it.
    pub fn finish(self) -> Result<Graph, GraphError> {
        let Draft { mut graph, error, .. } = self.draft.into_inner();
        error.map_or(Ok(()), Err)?;
        graph.prune();
        Ok(graph)
    }

    pub(crate) fn declare(&self, name: &str, ty: TensorType, origin: Origin) -> Tensor<'_> {
        let view = self
            .attempt(BROKEN, |Draft { graph, .. }| graph.declare(name, ty, origin).map(|tensor| graph.view(tensor)));
        Tensor { builder: self, view }
    }

    fn own(&self, tensor: Tensor<'_>, place: &str) -> Result<View, GraphError> {
        if std::ptr::eq(self, tensor.builder) {
            Ok(tensor.view)
        } else {
            Err(GraphError { place: place.to_owned(), problem: "a tensor belongs to another builder".to_owned() })
        }
    }

    fn attempt<T>(&self, fallback: T, step: impl FnOnce(&mut Draft) -> Result<T, GraphError>) -> T {
        let draft = &mut *self.draft.borrow_mut();
        if draft.error.is_some() {
            return fallback;
        }
        step(draft).unwrap_or_else(|error| {
            draft.error = Some(error);
            fallback
        })
    }
}

/// A value in a graph under construction. `+` and `*` work element by element.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(crate) builder: &'g Builder,
    pub(crate) view: View,
}

impl<'g> Tensor<'g> {
    /// The number of columns.
    pub fn cols(self) -> u32 {
        self.view.cols
    }

    /// A view of `cols` columns from column `first`. It copies nothing.
    #[must_use]
    pub fn columns(self, first: u32, cols: u32) -> Self {
        let view = self.builder.attempt(BROKEN, |draft| {
            if first.saturating_add(cols) <= self.view.cols {
                return Ok(self.view.columns(first, cols));
            }
            let problem = format!("{cols} columns from column {first} pass the end of its {}", self.view.cols);
            Err(GraphError { place: draft.graph[self.view.tensor].name.clone(), problem })
        });
        Self { view, ..self }
    }

    /// The rows that `indices` names; see [`Op::GetRows`].
    #[must_use]
    pub fn rows(self, indices: Self) -> Self {
        self.builder.apply(Op::GetRows { first: 0 }, &[self, indices])
    }

    /// The columns that one row of `indices` names; see [`Op::GetColumns`].
    #[must_use]
    pub fn get_columns(self, indices: Self) -> Self {
        self.builder.apply(Op::GetColumns, &[self, indices])
    }

    /// `right` beside this tensor.
    #[must_use]
    pub fn concat(self, right: Self) -> Self {
        self.builder.apply(Op::Concat, &[self, right])
    }

    /// `self · matrixᵀ`.
    #[must_use]
    pub fn matmul(self, matrix: Self) -> Self {
        self.builder.apply(Op::MatMul, &[self, matrix])
    }

    /// See [`Op::RmsNorm`].
    #[must_use]
    pub fn rms_norm(self, weight: Self, eps: f32) -> Self {
        self.builder.apply(Op::RmsNorm { eps }, &[self, weight])
    }

    /// See [`Op::LayerNorm`].
    #[must_use]
    pub fn layer_norm(self, weight: Self, bias: Self, eps: f32) -> Self {
        self.builder.apply(Op::LayerNorm { eps }, &[self, weight, bias])
    }

    /// See [`UnaryOp::Silu`].
    #[must_use]
    pub fn silu(self) -> Self {
        self.builder.apply(Op::Unary(UnaryOp::Silu), &[self])
    }

    /// See [`UnaryOp::Relu`].
    #[must_use]
    pub fn relu(self) -> Self {
        self.builder.apply(Op::Unary(UnaryOp::Relu), &[self])
    }

    /// Applies `function` to each element.
    #[must_use]
    pub fn activate(self, function: Activation) -> Self {
        match function {
            Activation::Silu => self.silu(),
            Activation::Relu => self.relu(),
            _ => self.builder.apply(Op::Activate(function), &[self]),
        }
    }

    /// Each element times `factor`.
    #[must_use]
    pub fn scale(self, factor: f32) -> Self {
        let factors = Blob::new(vec![factor; self.cols() as usize]);
        self * self.builder.weight(&factor.to_string(), DType::F32, 1, self.cols(), factors)
    }

    /// Each row times its element of a column of `factors`.
    #[must_use]
    pub fn scale_rows(self, factors: Self) -> Self {
        self.builder.apply(Op::ScaleRows, &[self, factors])
    }

    /// The `count` experts that these logits choose for each row; see [`Op::Route`].
    #[must_use]
    pub fn route(self, count: u32) -> Self {
        self.builder.apply(Op::Route { count }, &[self])
    }

    /// Sends each row through the experts that it has [chosen](Self::route); see [`Mixture`].
    #[must_use]
    pub fn experts(self, experts: Experts<'g>, logits: Self, choices: Self) -> Self {
        let Experts { gate, up, down, scales, activation, weighting } = experts;
        let (held, scaled) = (logits.cols(), scales.is_some());
        let mixture = Mixture { activation, weighting, first: 0, held, scaled, norm: None, residual: false };
        let inputs = Vec::from_iter([self, logits, choices, gate, up, down].into_iter().chain(scales));
        self.builder.apply(Op::Experts(mixture), &inputs)
    }

    /// The cosines and sines for these positions; see [`Op::RopeTable`].
    #[must_use]
    pub fn rope_table(self, frequencies: Self) -> Self {
        self.builder.apply(Op::RopeTable, &[self, frequencies])
    }

    /// Rotates each head by a [`rope_table`](Self::rope_table).
    #[must_use]
    pub fn rope(self, table: Self, pairing: Pairing) -> Self {
        self.partial_rope(table, pairing, table.cols())
    }

    /// Rotates the first columns of each head of `head_dim`, as many as the table has.
    #[must_use]
    pub fn partial_rope(self, table: Self, pairing: Pairing, head_dim: u32) -> Self {
        self.builder.apply(Op::Rope { pairing, head_dim }, &[self, table])
    }
}

impl Add for Tensor<'_> {
    type Output = Self;

    fn add(self, right: Self) -> Self {
        self.builder.apply(Op::Binary(BinaryOp::Add), &[self, right])
    }
}

impl Mul for Tensor<'_> {
    type Output = Self;

    fn mul(self, right: Self) -> Self {
        self.builder.apply(Op::Binary(BinaryOp::Mul), &[self, right])
    }
}

/// All the experts of a layer; see [`Mixture`].
#[derive(Clone, Copy)]
pub struct Experts<'g> {
    /// `[experts * hidden, width]`.
    pub gate: Tensor<'g>,
    /// `[experts * hidden, width]`.
    pub up: Tensor<'g>,
    /// `[experts * width, hidden]`.
    pub down: Tensor<'g>,
    /// `[1, experts]`: a factor for each expert's weight.
    pub scales: Option<Tensor<'g>>,
    /// Applied to the gate.
    pub activation: Activation,
    /// What the softmax is taken over.
    pub weighting: Weighting,
}
