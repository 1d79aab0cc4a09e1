//! The closed set of operations, and what each one means.

use crate::mixture::Mixture;
use crate::paging::{AttentionFusion, AttentionOutput, Paging};
use crate::projection::Fusion;
use crate::recurrence::DeltaRule;

/// An operation. Each variant lists its operands in order: the inputs, then after `->` the result, if it has one.
///
/// Operands are `F32` unless stated. Indices (`indices`, `sequences`, `slots`, `positions`) are `U32` columns with a
/// row for each row that they steer.
///
/// A *recurrent* op takes its tokens in order. Each advances row `slots[r]` of a state in place, starting from zeros
/// if its position is 0. A token whose slot is past the end gives zeros. Only the state's backend knows the order
/// within a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `table, indices -> out`: row `r` is the decoded row `indices[r] - first` of the table, which may have any
    /// weight type, or zeros where the table has no such row. The rows of a `U32` table stay `U32`.
    GetRows {
        /// The index of the table's first row: nonzero where the table is a part of a larger one.
        first: u32,
    },
    /// `state, values, indices`: replaces row `indices[r]` of the state with row `r` of the values, in place. An index
    /// past the end is skipped. Where an index repeats, each element comes from one of the candidates.
    SetRows,
    /// `x, columns -> out`: for one `U32` row of columns, column `c` is column `columns[c]` of `x`, or zeros where `x`
    /// has no such column.
    GetColumns,
    /// `parts... -> out`: the parts side by side.
    Concat,
    /// `x -> out`, element by element.
    Unary(UnaryOp),
    /// `x -> out`, element by element, for the functions that are no [`UnaryOp`].
    Activate(Activation),
    /// `a, b -> out`, element by element. A `b` of one fixed row applies to every row of `a`.
    Binary(BinaryOp),
    /// `x, factors -> out`: each row times its element of a column of factors.
    ScaleRows,
    /// `x, weight -> out`: `x / sqrt(mean(x²) + eps) * weight` over each group of columns as wide as the one-row
    /// weight: the whole row for a layer's norm, a head for a QK norm.
    RmsNorm {
        /// Added to the mean square.
        eps: f32,
    },
    /// `x, weight, others... -> out`: an [`Op::RmsNorm`], and then an [`Op::Binary`] with each of the others in turn. The
    /// scheduler makes these, and offers them to backends.
    FusedNorm {
        /// Added to the mean square.
        eps: f32,
        /// One for each of the others.
        then: Vec<BinaryOp>,
    },
    /// `x, weight, bias -> out`: `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over each row.
    LayerNorm {
        /// Added to the variance.
        eps: f32,
    },
    /// `x, matrix -> out`: `x · matrixᵀ`. The matrix has any weight type and fixed rows. Against a block format, a
    /// backend may round `x` to 8 bits, in groups of up to a block's length.
    MatMul,
    /// Matmuls of one input together with what surrounds them; see [`Fusion`] for the operands. The scheduler makes
    /// these, and offers them to backends.
    FusedMatMul(Fusion),
    /// `logits -> choices`: the `U32` numbers of each row's largest columns, the largest first. Ties go to the lowest
    /// column, and NaN is less than any number.
    Route {
        /// How many to choose.
        count: u32,
    },
    /// The weighted sum of the gated feed-forwards that each row has chosen; see [`Mixture`] for the operands.
    Experts(Mixture),
    /// `positions, frequencies -> table`: for a one-row tensor of `n` frequencies, the `n` cosines and then the `n`
    /// sines of the `F32` products `position * frequency`.
    RopeTable,
    /// `x, table -> out`: rotates the first columns of each head of `x`, as many as the table has, and copies the
    /// rest. Pair `i`, `(a, b)`, becomes `(a·cosᵢ - b·sinᵢ, b·cosᵢ + a·sinᵢ)`.
    Rope {
        /// Which columns form a pair.
        pairing: Pairing,
        /// The width of a head.
        head_dim: u32,
    },
    /// `pool, keys, values, pages, sequences, positions`: stores each row of keys and values in place. See
    /// [`Paging`] for where and how. A token with no page in the pool is skipped.
    KvWrite(Paging),
    /// `queries, pool, pages, sequences, positions -> out`: causal attention of each row over positions
    /// `0..=position` of its sequence, leaving out those before its window and those with no page in the pool. Query
    /// head `h` uses KV head `h / (heads / kv_heads)`. A row that meets no key gives zeros. The slots before and after
    /// all that a sequence's rows attend to may hold anything, NaN included.
    Attention {
        /// The pool's shape.
        paging: Paging,
        /// Multiplies each `query · key` before the softmax.
        scale: f32,
        /// Whether the result can be merged with others.
        output: AttentionOutput,
    },
    /// An [`Op::Attention`] and any [`Op::KvWrite`] just before it, together with the norms and rotations before them;
    /// see [`AttentionFusion`] for the operands. The scheduler makes these, and offers them to backends.
    FusedAttention(AttentionFusion),
    /// `a, b -> out`: the [`AttentionOutput::Partial`] result over the keys of two such results.
    AttentionMerge {
        /// The width of a head.
        head_dim: u32,
    },
    /// `state, x, taps, slots, positions -> out`, recurrent: each column is the sum of its last `n` values, this
    /// token's included, times its `n` rows of taps, the oldest first. A row of the state is as large as `n - 1` rows
    /// of `x`.
    CausalConv {
        /// Applied to the sums.
        activation: Option<Activation>,
    },
    /// The recurrent linear attention of a gated DeltaNet; see [`DeltaRule`] for the operands.
    DeltaRule(DeltaRule),
    /// `logits, draws -> tokens`: for each row, the column that its row of draws picks, as a number, or
    /// [`NO_TOKEN`](crate::NO_TOKEN). See [`Draw`](crate::Draw). A row has at most 2²⁴ logits.
    ///
    /// With `penalties, marks, table` after them, each row first gets its [`Penalty`](crate::Penalty). The penalties and
    /// the [marks](crate::Mark) are `U32`, and the table is like that of a [`Recall`](Self::Recall).
    Sample,
    /// `ids, table -> out`: the `U32` ids, but with the whole part of row `r` of the one-column table for the id
    /// [`RECALLED`](crate::RECALLED)` + r`, or `u32::MAX` where that row is missing or negative.
    Recall,
    /// `x, wanted -> out`: row `r` of `x` where the `U32` `wanted[r]` is not 0. The other rows may hold anything, which
    /// spares an output the way to the host in the runs that do not need it.
    KeepRows,
}

impl Op {
    /// A short lower-case name, without the attributes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::GetRows { .. } => "get_rows",
            Self::SetRows => "set_rows",
            Self::GetColumns => "get_columns",
            Self::Concat => "concat",
            Self::Unary(function) => Activation::from(*function).name(),
            Self::Activate(function) => function.name(),
            Self::Binary(BinaryOp::Add) => "add",
            Self::Binary(BinaryOp::Mul) => "mul",
            Self::ScaleRows => "scale_rows",
            Self::RmsNorm { .. } => "rms_norm",
            Self::FusedNorm { .. } => "fused_norm",
            Self::LayerNorm { .. } => "layer_norm",
            Self::MatMul => "matmul",
            Self::FusedMatMul(_) => "fused_matmul",
            Self::Route { .. } => "route",
            Self::Experts(Mixture { norm: None, residual: false, .. }) => "experts",
            Self::Experts(_) => "fused_experts",
            Self::RopeTable => "rope_table",
            Self::Rope { .. } => "rope",
            Self::KvWrite(_) => "kv_write",
            Self::Attention { .. } => "attention",
            Self::FusedAttention(_) => "fused_attention",
            Self::AttentionMerge { .. } => "attention_merge",
            Self::Sample => "sample",
            Self::Recall => "recall",
            Self::KeepRows => "keep_rows",
            Self::CausalConv { .. } => "causal_conv",
            Self::DeltaRule(_) => "delta_rule",
        }
    }

    /// The function that the op applies to each element, if it does only that.
    pub fn activation(&self) -> Option<Activation> {
        match *self {
            Self::Unary(function) => Some(function.into()),
            Self::Activate(function) => Some(function),
            _ => None,
        }
    }

    /// The positions of the inputs that the op multiplies by.
    pub fn matrices(&self) -> Vec<usize> {
        match self.projection(0..) {
            Some(roles) => roles.segments.iter().map(|segment| segment.matrix).collect(),
            None if matches!(self, Self::Experts(_)) => Mixture::MATRICES.into(),
            None => Vec::new(),
        }
    }
}

/// The two simplest [`Activation`]s, which a backend can offer without the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `max(x, 0)`.
    Relu,
}

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)`.
    Relu,
    /// `x * (1 + erf(x / √2)) / 2`.
    Gelu,
    /// `x * (1 + tanh(√(2/π) * (x + 0.044715 x³))) / 2`.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `cap * tanh(x / cap)`, for a positive cap.
    SoftCap(f32),
}

impl Activation {
    fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Sigmoid => "sigmoid",
            Self::SoftCap(_) => "soft_cap",
        }
    }
}

impl From<UnaryOp> for Activation {
    fn from(function: UnaryOp) -> Self {
        match function {
            UnaryOp::Silu => Self::Silu,
            UnaryOp::Relu => Self::Relu,
        }
    }
}

/// A function of two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    /// `a + b`.
    Add,
    /// `a * b`.
    Mul,
}

/// Which two columns of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Columns `2i` and `2i + 1`.
    Neighbours,
    /// Columns `i` and `i + n`, for a table of `n` frequencies.
    Halves,
}
