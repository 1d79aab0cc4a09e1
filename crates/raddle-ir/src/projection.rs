//! The form of a fused matmul, and the roles of a matmul's inputs.

use crate::op::{Activation, Op};

/// The form of an [`Op::FusedMatMul`], whose operands are
///
/// ```text
/// x, [norm weight], (matrix, [bias])..., [residual or factor] -> out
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
    /// The activation of the only segment.
    Activate(Activation),
    /// The same times a factor for each element.
    Modulate(Activation),
}

impl Epilogue {
    /// The function that the first segment goes through.
    pub fn activation(self) -> Option<Activation> {
        match self {
            Self::None | Self::Residual => None,
            Self::Gate(activation) | Self::Activate(activation) | Self::Modulate(activation) => Some(activation),
        }
    }

    /// Whether two segments make one result.
    pub fn is_gate(self) -> bool {
        matches!(self, Self::Gate(_))
    }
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
    /// What becomes of their products.
    pub epilogue: Epilogue,
    /// What [`Epilogue::Residual`] adds.
    pub residual: Option<T>,
    /// What [`Epilogue::Modulate`] multiplies by.
    pub factor: Option<T>,
}

/// A matrix of a [`Projection`].
#[derive(Clone, Debug)]
pub struct Segment<T> {
    /// The matrix, with a row for each column of the result.
    pub matrix: T,
    /// Added to each row of the result.
    pub bias: Option<T>,
}

impl Op {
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
        let factor = if matches!(epilogue, Epilogue::Modulate(_)) { Some(inputs.next()?) } else { None };
        Some(Projection { x, norm, segments, epilogue, residual, factor })
    }
}
