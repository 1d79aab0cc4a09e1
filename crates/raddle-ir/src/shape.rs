//! The shape rule of every op.

use raddle_quant::DType;

use crate::draw::Draw;
use crate::mixture::{Mixture, MixtureInputs};
use crate::op::{Activation, Op};
use crate::paging::{AttentionOutput, Heads, Paged};
use crate::penalty::{Mark, Penalty};
use crate::projection::{Epilogue, Projection};
use crate::recurrence::DeltaRule;
use crate::tensor::{Rows, TensorType};

type Checked<T> = Result<T, String>;

impl Op {
    /// The type of the result for these inputs, `None` if the op has no result, or what is wrong with the inputs.
    pub(crate) fn result_type(&self, inputs: &[TensorType]) -> Checked<Option<TensorType>> {
        let (rows, cols) = match self {
            Self::GetRows { .. } => {
                let [table, indices] = arity(inputs)?;
                expect("the indices", indices, DType::U32, indices.rows, 1)?;
                if table.dtype == DType::U32 {
                    return Ok(Some(TensorType { rows: indices.rows, ..*table }));
                }
                (indices.rows, table.cols)
            }
            Self::SetRows => {
                let [state, values, indices] = arity(inputs)?;
                float("the state", state)?;
                expect("the values", values, DType::F32, values.rows, state.cols)?;
                expect("the indices", indices, DType::U32, values.rows, 1)?;
                return Ok(None);
            }
            Self::GetColumns => {
                let [x, columns] = arity(inputs)?;
                expect("the columns", columns, DType::U32, Rows::Fixed(1), columns.cols)?;
                (float("the input", x)?.0, columns.cols)
            }
            Self::Concat => {
                let rows = inputs.first().ok_or("it needs at least one part")?.rows;
                inputs.iter().try_for_each(|part| expect("each part", part, DType::F32, rows, part.cols))?;
                (rows, sum(inputs.iter().map(|part| part.cols))?)
            }
            Self::Unary(_) | Self::Activate(_) => {
                self.activation().map_or(Ok(()), activation)?;
                let [x] = arity(inputs)?;
                float("the input", x)?
            }
            Self::Binary(_) => {
                let [a, b] = arity(inputs)?;
                combine(a, b)?
            }
            Self::ScaleRows => {
                let [x, factors] = arity(inputs)?;
                expect("the factors", factors, DType::F32, x.rows, 1)?;
                float("the input", x)?
            }
            Self::LayerNorm { .. } => {
                let [x, weight, bias] = arity(inputs)?;
                expect("the weight", weight, DType::F32, Rows::Fixed(1), x.cols)?;
                expect("the bias", bias, DType::F32, Rows::Fixed(1), x.cols)?;
                float("the input", x)?
            }
            Self::RmsNorm { .. } => {
                let [x, weight] = arity(inputs)?;
                normalise(x, weight)?
            }
            Self::FusedNorm { then, .. } => {
                let (own, others) = inputs.split_at(inputs.len().saturating_sub(then.len()));
                let [x, weight] = arity(own)?;
                others.iter().try_for_each(|other| combine(x, other).map(drop))?;
                normalise(x, weight)?
            }
            Self::MatMul | Self::FusedMatMul(_) => {
                let mut rest = inputs.iter();
                let projection = self.projection(&mut rest).filter(|_| rest.next().is_none());
                project(&projection.ok_or_else(|| format!("it cannot take {} inputs", inputs.len()))?)?
            }
            Self::Route { count } => {
                let [logits] = arity(inputs)?;
                let (rows, experts) = float("the logits", logits)?;
                ensure((1..=experts).contains(count), || format!("it cannot choose {count} of {experts} experts"))?;
                return Ok(Some(TensorType { dtype: DType::U32, rows, cols: *count }));
            }
            Self::Experts(mixture) => {
                let mut rest = inputs.iter();
                let roles = mixture.roles(&mut rest).filter(|_| rest.next().is_none());
                mix(mixture, &roles.ok_or_else(|| format!("it cannot take {} inputs", inputs.len()))?)?
            }
            Self::Sample => {
                let (plain, penalizing) = inputs.split_at(if inputs.len() == 5 { 2 } else { inputs.len() });
                let [logits, draws] = arity(plain)?;
                let (rows, vocab) = float("the logits", logits)?;
                if let [penalties, marks, table] = penalizing {
                    expect("the penalties", penalties, DType::U32, rows, Penalty::COLS as u32)?;
                    expect("the marks", marks, DType::U32, marks.rows, vocab.div_ceil(Mark::PER_WORD))?;
                    expect("the table", table, DType::F32, table.rows, 1)?;
                }
                expect("the draws", draws, DType::F32, rows, Draw::COLS as u32)?;
                ensure(vocab <= 1 << f32::MANTISSA_DIGITS, || format!("F32 cannot number {vocab} tokens"))?;
                (rows, 1)
            }
            Self::Recall => {
                let [ids, table] = arity(inputs)?;
                expect("the ids", ids, DType::U32, ids.rows, 1)?;
                expect("the table", table, DType::F32, table.rows, 1)?;
                return Ok(Some(*ids));
            }
            Self::KeepRows => {
                let [x, wanted] = arity(inputs)?;
                expect("the wanted rows", wanted, DType::U32, x.rows, 1)?;
                float("the input", x)?
            }
            Self::RopeTable => {
                let [positions, frequencies] = arity(inputs)?;
                expect("the positions", positions, DType::U32, positions.rows, 1)?;
                expect("the frequencies", frequencies, DType::F32, Rows::Fixed(1), frequencies.cols)?;
                (positions.rows, sum([frequencies.cols; 2])?)
            }
            Self::Rope { head_dim, .. } => {
                let [x, table] = arity(inputs)?;
                rotate(x, table, *head_dim)?;
                float("the input", x)?
            }
            Self::KvWrite(_) | Self::Attention { .. } | Self::FusedAttention(_) => {
                let roles = self.paged().filter(|roles| roles.inputs == inputs.len());
                return paged(&roles.ok_or_else(|| format!("it cannot take {} inputs", inputs.len()))?, inputs);
            }
            Self::AttentionMerge { head_dim } => {
                let [a, b] = arity(inputs)?;
                expect("the second part", b, DType::F32, a.rows, a.cols)?;
                ensure(*head_dim > 0, || "a head cannot be empty".into())?;
                divides("a head and its log-sum-exp", head_dim.saturating_add(1), a.cols)?;
                float("the first part", a)?
            }
            Self::CausalConv { activation: function } => {
                let [state, x, taps, slots, positions] = arity(inputs)?;
                function.map_or(Ok(()), activation)?;
                let Rows::Fixed(count @ 2..) = taps.rows else {
                    return Err(format!("the taps must have two or more fixed rows, but are {taps}"));
                };
                expect("the taps", taps, DType::F32, taps.rows, x.cols)?;
                recur(state, product(count - 1, x.cols)?, x.rows, [slots, positions])?;
                float("the input", x)?
            }
            Self::DeltaRule(rule) => delta_rule(rule, arity(inputs)?)?,
        };
        Ok(Some(TensorType { dtype: DType::F32, rows, cols }))
    }
}

fn combine(a: &TensorType, b: &TensorType) -> Checked<(Rows, u32)> {
    let rows = if b.rows == Rows::Fixed(1) { b.rows } else { a.rows };
    expect("the right side", b, DType::F32, rows, a.cols)?;
    float("the left side", a)
}

fn normalise(x: &TensorType, weight: &TensorType) -> Checked<(Rows, u32)> {
    expect("the weight", weight, DType::F32, Rows::Fixed(1), weight.cols)?;
    divides("the weight's width", weight.cols, x.cols)?;
    float("the input", x)
}

fn project(projection: &Projection<&TensorType>) -> Checked<(Rows, u32)> {
    let (rows, width) = float("the input", projection.x)?;
    if let Some((weight, _)) = projection.norm {
        expect("the norm's weight", weight, DType::F32, Rows::Fixed(1), width)?;
    }
    projection.epilogue.activation().map_or(Ok(()), activation)?;
    let mut heights = Vec::new();
    for segment in &projection.segments {
        let matrix = segment.matrix;
        let (Rows::Fixed(height), true) = (matrix.rows, matrix.dtype != DType::U32 && matrix.cols == width) else {
            return Err(format!("the matrix must have fixed rows of {width} numbers, but is {matrix}"));
        };
        segment.bias.map_or(Ok(()), |bias| expect("the bias", bias, DType::F32, Rows::Fixed(1), height))?;
        heights.push(height);
    }
    let cols = match (&heights[..], projection.epilogue) {
        (&[height], Epilogue::Residual | Epilogue::Activate(_) | Epilogue::Modulate(_)) => height,
        (&[gate, up], Epilogue::Gate(_)) if gate == up => up,
        ([_, ..], Epilogue::None) => sum(heights)?,
        _ => return Err(format!("matrices of {heights:?} rows do not suit the epilogue")),
    };
    for (name, operand) in [("the residual", projection.residual), ("the factor", projection.factor)] {
        operand.map_or(Ok(()), |operand| expect(name, operand, DType::F32, rows, cols))?;
    }
    Ok((rows, cols))
}

fn mix(mixture: &Mixture, roles: &MixtureInputs<&TensorType>) -> Checked<(Rows, u32)> {
    let (rows, width) = float("the input", roles.x)?;
    let (&Mixture { first, held, .. }, experts, hidden) = (mixture, roles.logits.cols, roles.down.cols);
    activation(mixture.activation)?;
    expect("the logits", roles.logits, DType::F32, rows, experts)?;
    expect("the choices", roles.choices, DType::U32, rows, roles.choices.cols)?;
    ensure(first.checked_add(held).is_some_and(|end| end <= experts), || {
        format!("{held} experts from number {first} pass the {experts} that have logits")
    })?;
    let matrices =
        [("gate", roles.gate, hidden, width), ("up", roles.up, hidden, width), ("down", roles.down, width, hidden)];
    for (role, matrix, height, cols) in matrices {
        let is_stack = held.checked_mul(height).map(Rows::Fixed) == Some(matrix.rows);
        ensure(is_stack && matrix.cols == cols && matrix.dtype != DType::U32, || {
            format!("the {role} matrix must stack {held} experts of {height} rows of {cols} numbers, but is {matrix}")
        })?;
    }
    roles.scales.map_or(Ok(()), |scales| expect("the scales", scales, DType::F32, Rows::Fixed(1), experts))?;
    roles.norm.map_or(Ok(()), |(weight, _)| expect("the norm's weight", weight, DType::F32, Rows::Fixed(1), width))?;
    roles.residual.map_or(Ok(()), |residual| expect("the residual", residual, DType::F32, rows, width))?;
    Ok((rows, width))
}

fn activation(function: Activation) -> Checked<()> {
    let Activation::SoftCap(cap) = function else { return Ok(()) };
    ensure(cap.is_normal() && cap > 0.0, || format!("a cap must be a positive number, but is {cap}"))
}

fn rotate(x: &TensorType, table: &TensorType, head_dim: u32) -> Checked<()> {
    expect("the table", table, DType::F32, x.rows, table.cols)?;
    divides("a pair", 2, table.cols)?;
    ensure(table.cols <= head_dim, || format!("the table's {} columns pass a head's {head_dim}", table.cols))?;
    divides("the width of a head", head_dim, x.cols)
}

fn paged(roles: &Paged, inputs: &[TensorType]) -> Checked<Option<TensorType>> {
    let (paging, [pages, sequences, positions]) = (roles.paging, [0, 1, 2].map(|index| &inputs[roles.pages + index]));
    let (tokens, head_dim) = (positions.rows, paging.head_dim);
    let is_storable = paging.dtype == DType::F16 || (paging.dtype == DType::Q8_0 && head_dim.is_multiple_of(32));
    ensure(is_storable, || {
        format!("heads of {head_dim} cannot be kept as {}: use F16, or Q8_0 for multiples of 32", paging.dtype)
    })?;
    ensure(paging.window != Some(0), || "a window cannot be empty".into())?;
    expect("the pool", &inputs[roles.pool], paging.dtype, inputs[roles.pool].rows, paging.page_cols())?;
    expect("the page table", pages, DType::U32, pages.rows, pages.cols)?;
    expect("the sequences", sequences, DType::U32, tokens, 1)?;
    expect("the positions", positions, DType::U32, tokens, 1)?;
    let prepare = |role: &str, heads: Heads, cols: u32| {
        expect(role, &inputs[heads.x], DType::F32, tokens, cols)?;
        if let Some((weight, _)) = heads.norm {
            expect("a norm's weight", &inputs[weight], DType::F32, Rows::Fixed(1), head_dim)?;
        }
        heads.rope.map_or(Ok(()), |(table, _)| rotate(&inputs[heads.x], &inputs[table], head_dim))
    };
    if let Some([keys, values]) = roles.stored {
        prepare("the keys", keys, paging.token_cols())?;
        prepare("the values", values, paging.token_cols())?;
    }
    let Some(attending) = roles.attending else { return Ok(None) };
    let cols = inputs[attending.queries.x].cols;
    divides("the width of the KV heads", paging.token_cols(), cols)?;
    prepare("the queries", attending.queries, cols)?;
    let log_sums = if attending.output == AttentionOutput::Partial { cols / head_dim } else { 0 };
    Ok(Some(TensorType::new(DType::F32, tokens, sum([cols, log_sums])?)))
}

fn recur(state: &TensorType, cols: u32, tokens: Rows, [slots, positions]: [&TensorType; 2]) -> Checked<()> {
    expect("the state", state, DType::F32, state.rows, cols)?;
    expect("the slots", slots, DType::U32, tokens, 1)?;
    expect("the positions", positions, DType::U32, tokens, 1)
}

fn delta_rule(rule: &DeltaRule, [state, qkv, a, b, rates, slots, positions]: &[TensorType; 7]) -> Checked<(Rows, u32)> {
    let (tokens, heads) = (qkv.rows, rule.value_heads);
    expect("the input", qkv, DType::F32, tokens, sum([rule.key_cols(), rule.key_cols(), rule.value_cols()])?)?;
    expect("a", a, DType::F32, tokens, heads)?;
    expect("b", b, DType::F32, tokens, heads)?;
    expect("the rates", rates, DType::F32, Rows::Fixed(2), heads)?;
    divides("the number of key heads", rule.key_heads, heads)?;
    recur(state, product(rule.value_cols(), rule.key_dim)?, tokens, [slots, positions])?;
    Ok((tokens, rule.value_cols()))
}

fn arity<const N: usize>(inputs: &[TensorType]) -> Checked<&[TensorType; N]> {
    inputs.try_into().map_err(|_| format!("it takes {N} inputs, not {}", inputs.len()))
}

fn ensure(condition: bool, problem: impl FnOnce() -> String) -> Checked<()> {
    if condition { Ok(()) } else { Err(problem()) }
}

fn expect(role: &str, found: &TensorType, dtype: DType, rows: Rows, cols: u32) -> Checked<()> {
    let expected = TensorType { dtype, rows, cols };
    ensure(*found == expected, || format!("{role} must be {expected}, but is {found}"))
}

fn float(role: &str, found: &TensorType) -> Checked<(Rows, u32)> {
    expect(role, found, DType::F32, found.rows, found.cols).map(|()| (found.rows, found.cols))
}

fn divides(role: &str, part: u32, cols: u32) -> Checked<()> {
    ensure(cols.is_multiple_of(part), || format!("{role} ({part}) must divide {cols} columns"))
}

fn sum(widths: impl IntoIterator<Item = u32>) -> Checked<u32> {
    widths.into_iter().try_fold(0u32, u32::checked_add).ok_or_else(|| "the result has too many columns".into())
}

fn product(count: u32, cols: u32) -> Checked<u32> {
    count.checked_mul(cols).ok_or_else(|| "the state has too many columns".into())
}
