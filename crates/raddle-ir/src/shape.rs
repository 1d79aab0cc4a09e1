//! The shape rule of every op.

use raddle_quant::DType;

use crate::mixture::{Mixture, MixtureInputs};
use crate::op::{Activation, AttentionOutput, Op, Paging, Projection};
use crate::tensor::{Rows, TensorType};

type Checked<T> = Result<T, String>;

impl Op {
    /// The type of the result for these inputs, `None` if the op has no result, or what is wrong with the inputs.
    pub(crate) fn result_type(&self, inputs: &[TensorType]) -> Checked<Option<TensorType>> {
        let (rows, cols) = match self {
            Self::GetRows { .. } => {
                let [table, indices] = arity(inputs)?;
                ensure(table.dtype != DType::U32, || format!("the table must hold numbers, but is {table}"))?;
                expect("the indices", indices, DType::U32, indices.rows, 1)?;
                (indices.rows, table.cols)
            }
            Self::SetRows => {
                let [state, values, indices] = arity(inputs)?;
                float("the state", state)?;
                expect("the values", values, DType::F32, values.rows, state.cols)?;
                expect("the indices", indices, DType::U32, values.rows, 1)?;
                return Ok(None);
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
                let rows = if b.rows == Rows::Fixed(1) { b.rows } else { a.rows };
                expect("the right side", b, DType::F32, rows, a.cols)?;
                float("the left side", a)?
            }
            Self::RmsNorm { .. } => {
                let [x, weight] = arity(inputs)?;
                expect("the weight", weight, DType::F32, Rows::Fixed(1), weight.cols)?;
                divides("the weight's width", weight.cols, x.cols)?;
                float("the input", x)?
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
            Self::RopeTable => {
                let [positions, frequencies] = arity(inputs)?;
                expect("the positions", positions, DType::U32, positions.rows, 1)?;
                expect("the frequencies", frequencies, DType::F32, Rows::Fixed(1), frequencies.cols)?;
                (positions.rows, sum([frequencies.cols; 2])?)
            }
            Self::Rope(_) => {
                let [x, table] = arity(inputs)?;
                expect("the table", table, DType::F32, x.rows, table.cols)?;
                divides("a pair", 2, table.cols)?;
                divides("the table's width", table.cols, x.cols)?;
                float("the input", x)?
            }
            Self::KvWrite(paging) => {
                let [pool, keys, values, pages, sequences, positions] = arity(inputs)?;
                paged(paging, keys.rows, [pool, pages, sequences, positions])?;
                expect("the keys", keys, DType::F32, keys.rows, paging.token_cols())?;
                expect("the values", values, DType::F32, keys.rows, paging.token_cols())?;
                return Ok(None);
            }
            Self::Attention { paging, output, .. } => {
                let [queries, pool, pages, sequences, positions] = arity(inputs)?;
                paged(paging, queries.rows, [pool, pages, sequences, positions])?;
                divides("the width of the KV heads", paging.token_cols(), queries.cols)?;
                let (rows, cols) = float("the queries", queries)?;
                match output {
                    AttentionOutput::Whole => (rows, cols),
                    AttentionOutput::Partial => (rows, sum([cols, cols / paging.head_dim])?),
                }
            }
            Self::AttentionMerge { head_dim } => {
                let [a, b] = arity(inputs)?;
                expect("the second part", b, DType::F32, a.rows, a.cols)?;
                ensure(*head_dim > 0, || "a head cannot be empty".into())?;
                divides("a head and its log-sum-exp", head_dim.saturating_add(1), a.cols)?;
                float("the first part", a)?
            }
        };
        Ok(Some(TensorType { dtype: DType::F32, rows, cols }))
    }
}

fn project(projection: &Projection<&TensorType>) -> Checked<(Rows, u32)> {
    let (rows, width) = float("the input", projection.x)?;
    if let Some((weight, _)) = projection.norm {
        expect("the norm's weight", weight, DType::F32, Rows::Fixed(1), width)?;
    }
    projection.gate.map_or(Ok(()), activation)?;
    let mut heights = Vec::new();
    for segment in &projection.segments {
        let matrix = segment.matrix;
        let (Rows::Fixed(height), true) = (matrix.rows, matrix.dtype != DType::U32 && matrix.cols == width) else {
            return Err(format!("the matrix must have fixed rows of {width} numbers, but is {matrix}"));
        };
        segment.bias.map_or(Ok(()), |bias| expect("the bias", bias, DType::F32, Rows::Fixed(1), height))?;
        heights.push(height);
    }
    match (&heights[..], projection.residual, projection.gate) {
        (&[height], Some(residual), _) => expect("the residual", residual, DType::F32, rows, height).map(|()| height),
        (&[gate, up], _, Some(_)) if gate == up => Ok(up),
        ([_, ..], None, None) => sum(heights),
        _ => Err(format!("matrices of {heights:?} rows do not suit the epilogue")),
    }
    .map(|cols| (rows, cols))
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

fn paged(paging: &Paging, tokens: Rows, [pool, pages, sequences, positions]: [&TensorType; 4]) -> Checked<()> {
    expect("the pool", pool, DType::F16, pool.rows, paging.page_cols())?;
    expect("the page table", pages, DType::U32, pages.rows, pages.cols)?;
    expect("the sequences", sequences, DType::U32, tokens, 1)?;
    expect("the positions", positions, DType::U32, tokens, 1)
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
