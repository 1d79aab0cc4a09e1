//! The closed set of operations, and what each one means.

use crate::mixture::Mixture;

/// Tokens in a page of a KV pool. Position `p` of a sequence is slot `p % PAGE_TOKENS` of its page `p / PAGE_TOKENS`.
pub const PAGE_TOKENS: u32 = 64;

/// The log-sum-exp of a partial attention that met no key. It is finite because shaders may not rely on infinities.
pub const NO_KEYS: f32 = -1e30;

/// An operation. Each variant lists its operands in order: the inputs, then after `->` the result, if it has one.
///
/// Operands are `F32` unless stated. Indices (`indices`, `sequences`, `positions`) are `U32` columns with a row for
/// each row that they steer.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `table, indices -> out`: row `r` is the decoded row `indices[r] - first` of the table, which may have any
    /// weight type, or zeros where the table has no such row.
    GetRows {
        /// The index of the table's first row: nonzero where the table is a part of a larger one.
        first: u32,
    },
    /// `state, values, indices`: replaces row `indices[r]` of the state with row `r` of the values, in place. An index
    /// past the end is skipped. Where an index repeats, each element comes from one of the candidates.
    SetRows,
    /// `parts... -> out`: the parts side by side.
    Concat,
    /// `x -> out`, element by element.
    Unary(UnaryOp),
    /// `x -> out`, element by element, for the functions that are no [`UnaryOp`].
    Activate(Activation),
    /// `a, b -> out`, element by element. A `b` of one fixed row applies to every row of `a`.
    Binary(BinaryOp),
    /// `x, weight -> out`: `x / sqrt(mean(x²) + eps) * weight` over each group of columns as wide as the one-row
    /// weight: the whole row for a layer's norm, a head for a QK norm.
    RmsNorm {
        /// Added to the mean square.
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
    /// `x, table -> out`: rotates each head of `x`, as wide as the table. Pair `i`, `(a, b)`, becomes
    /// `(a·cosᵢ - b·sinᵢ, b·cosᵢ + a·sinᵢ)`.
    Rope(Pairing),
    /// `pool, keys, values, pages, sequences, positions`: stores each row of keys and values in place, rounded to
    /// `F16` and clamped to its finite range. See [`Paging`] for where. A token with no page in the pool is skipped.
    KvWrite(Paging),
    /// `queries, pool, pages, sequences, positions -> out`: causal attention of each row over positions
    /// `0..=position` of its sequence, leaving out those with no page in the pool. Query head `h` uses KV head
    /// `h / (heads / kv_heads)`. A row that meets no key gives zeros. Slots that no row attends to may hold anything,
    /// NaN included.
    Attention {
        /// The pool's shape.
        paging: Paging,
        /// Multiplies each `query · key` before the softmax.
        scale: f32,
        /// Whether the result can be merged with others.
        output: AttentionOutput,
    },
    /// `a, b -> out`: the [`AttentionOutput::Partial`] result over the keys of two such results.
    AttentionMerge {
        /// The width of a head.
        head_dim: u32,
    },
}

impl Op {
    /// A short lower-case name, without the attributes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::GetRows { .. } => "get_rows",
            Self::SetRows => "set_rows",
            Self::Concat => "concat",
            Self::Unary(function) => Activation::from(*function).name(),
            Self::Activate(function) => function.name(),
            Self::Binary(BinaryOp::Add) => "add",
            Self::Binary(BinaryOp::Mul) => "mul",
            Self::RmsNorm { .. } => "rms_norm",
            Self::MatMul => "matmul",
            Self::FusedMatMul(_) => "fused_matmul",
            Self::Route { .. } => "route",
            Self::Experts(Mixture { norm: None, residual: false, .. }) => "experts",
            Self::Experts(_) => "fused_experts",
            Self::RopeTable => "rope_table",
            Self::Rope(_) => "rope",
            Self::KvWrite(_) => "kv_write",
            Self::Attention { .. } => "attention",
            Self::AttentionMerge { .. } => "attention_merge",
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

    /// Sorts the inputs of a plain or fused matmul by their roles, so that one kernel can serve both. `inputs` may
    /// be anything that is listed in operand order; items past the inputs are ignored.
    ///
    /// Returns `None` for other ops, and if there are too few inputs.
    pub fn projection<T>(&self, inputs: impl IntoIterator<Item = T>) -> Option<Projection<T>> {
        let (norm, segments, epilogue) = match self {
            Self::MatMul => (None, &[SegmentKind::Plain][..], Epilogue::None),
            Self::FusedMatMul(fusion) => (fusion.norm, &fusion.segments[..], fusion.epilogue),
            _ => return None,
        };
        let mut inputs = inputs.into_iter();
        let x = inputs.next()?;
        let norm = match norm {
            Some(eps) => Some((inputs.next()?, eps)),
            None => None,
        };
        let mut segment = |kind: &SegmentKind| {
            let matrix = inputs.next()?;
            let bias = if *kind == SegmentKind::Biased { Some(inputs.next()?) } else { None };
            Some(Segment { matrix, bias })
        };
        let segments = segments.iter().map(&mut segment).collect::<Option<_>>()?;
        let residual = if epilogue == Epilogue::Residual { Some(inputs.next()?) } else { None };
        let gate = if let Epilogue::Gate(activation) = epilogue { Some(activation) } else { None };
        Some(Projection { x, norm, segments, residual, gate })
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
    /// Columns `i` and `i + head_dim / 2`.
    Halves,
}

/// The shape of a KV pool: an `F16` state with one page in each row.
///
/// A page holds the keys and values of [`PAGE_TOKENS`] positions, in an order that only the pool's backend knows.
/// Token `r` belongs to row `sequences[r]` of the `U32` table `pages`, and position `p` of that sequence is in row
/// `pages[sequences[r]][p / PAGE_TOKENS] - first_page` of the pool. Where any of these lookups misses, the position
/// has no page in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// Key and value heads.
    pub kv_heads: u32,
    /// The width of every head.
    pub head_dim: u32,
    /// The number of the pool's first page: nonzero where the pool is a slab of a larger one.
    pub first_page: u32,
}

impl Paging {
    /// The width of a token's keys, and of its values.
    pub fn token_cols(&self) -> u32 {
        self.kv_heads.saturating_mul(self.head_dim)
    }

    /// Elements in a page.
    pub fn page_cols(&self) -> u32 {
        self.token_cols().saturating_mul(2 * PAGE_TOKENS)
    }
}

/// What an attention gives for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionOutput {
    /// The heads.
    Whole,
    /// The heads, then for each head the natural log of the sum of `exp(score)`, or [`NO_KEYS`].
    Partial,
}

/// The form of an [`Op::FusedMatMul`], whose operands are
///
/// ```text
/// x, [norm weight], (matrix, [bias])..., [residual] -> out
/// ```
///
/// [`Op::projection`] names them.
#[derive(Clone, Debug, PartialEq)]
pub struct Fusion {
    /// The `eps` of an [`Op::RmsNorm`] over whole rows that is applied to `x` first.
    pub norm: Option<f32>,
    /// One for each matrix. Their types may differ.
    pub segments: Vec<SegmentKind>,
    /// What becomes of the segments' results.
    pub epilogue: Epilogue,
}

/// Whether a matrix of a [`Fusion`] is followed by a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SegmentKind {
    /// `x · matrixᵀ`.
    Plain,
    /// `x · matrixᵀ + bias`, with a bias of one row.
    Biased,
}

/// The last stage of a [`Fusion`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// The segments side by side.
    None,
    /// The only segment plus the residual.
    Residual,
    /// `activation(first) * second`, of exactly two segments with as many rows each.
    Gate(Activation),
}

/// The inputs of a plain or fused matmul, by role.
#[derive(Clone, Debug)]
pub struct Projection<T> {
    /// The activations.
    pub x: T,
    /// The weight and `eps` of the norm that comes first.
    pub norm: Option<(T, f32)>,
    /// The matrices; at least one.
    pub segments: Vec<Segment<T>>,
    /// What [`Epilogue::Residual`] adds.
    pub residual: Option<T>,
    /// The activation of an [`Epilogue::Gate`].
    pub gate: Option<Activation>,
}

/// A matrix of a [`Projection`].
#[derive(Clone, Debug)]
pub struct Segment<T> {
    /// The matrix, with a row for each column of the result.
    pub matrix: T,
    /// Added to each row of the result.
    pub bias: Option<T>,
}
