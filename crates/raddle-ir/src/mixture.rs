//! The form of a mixture of experts.

use crate::op::Activation;

/// The form of an [`Op::Experts`](crate::Op::Experts), whose operands are
///
/// ```text
/// x, logits, choices, gate, up, down, [scales], [norm weight], [residual] -> out
/// ```
///
/// `logits` has a column for each expert of the layer, and each row of the `U32` `choices` names some of them. A row
/// of the result is the sum, over its choices `e`, of
///
/// ```text
/// softmax(logits)[e] * scales[e] * (activation(x · gateₑᵀ) * (x · upₑᵀ)) · downₑᵀ
/// ```
///
/// Each matrix has any weight type, and stacks those of the experts `first..first + held` by rows. A choice of another
/// expert adds nothing, and one that is past the logits is left out of the softmax too. A choice that repeats counts
/// each time. A backend may round what it multiplies as in an [`Op::MatMul`](crate::Op::MatMul).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    /// Applied to the gate.
    pub activation: Activation,
    /// What the softmax is taken over.
    pub weighting: Weighting,
    /// The first expert in the matrices: nonzero where they are parts of larger ones.
    pub first: u32,
    /// How many experts the matrices hold.
    pub held: u32,
    /// Whether there are `scales`: one row, as wide as the logits.
    pub scaled: bool,
    /// The `eps` of an [`Op::RmsNorm`](crate::Op::RmsNorm) over whole rows that is applied to `x` first. Like the
    /// residual, the scheduler offers it, and a backend may decline.
    pub norm: Option<f32>,
    /// Whether a residual is added to the finished sum.
    pub residual: bool,
}

/// Which logits share the softmax of a [`Mixture`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weighting {
    /// Those of the chosen experts, whose weights then sum to one.
    Chosen,
    /// All.
    All,
}

/// The inputs of a [`Mixture`], by role.
#[derive(Clone, Debug)]
pub struct MixtureInputs<T> {
    /// `[tokens, width]`.
    pub x: T,
    /// `[tokens, experts]`.
    pub logits: T,
    /// `[tokens, chosen]`.
    pub choices: T,
    /// `[held * hidden, width]`.
    pub gate: T,
    /// `[held * hidden, width]`.
    pub up: T,
    /// `[held * width, hidden]`.
    pub down: T,
    /// `[1, experts]`.
    pub scales: Option<T>,
    /// The weight and `eps` of the norm that comes first.
    pub norm: Option<(T, f32)>,
    /// `[tokens, width]`.
    pub residual: Option<T>,
}

impl Mixture {
    /// The position of the choices among the operands.
    pub(crate) const CHOICES: usize = 2;

    /// The positions of the gate, up and down matrices among the operands.
    pub const MATRICES: [usize; 3] = [3, 4, 5];

    /// Sorts anything that is listed in operand order by role. Items past the inputs are ignored; too few give `None`.
    pub fn roles<T>(&self, inputs: impl IntoIterator<Item = T>) -> Option<MixtureInputs<T>> {
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next();
        Some(MixtureInputs {
            x: next()?,
            logits: next()?,
            choices: next()?,
            gate: next()?,
            up: next()?,
            down: next()?,
            scales: if self.scaled { Some(next()?) } else { None },
            norm: if let Some(eps) = self.norm { Some((next()?, eps)) } else { None },
            residual: if self.residual { Some(next()?) } else { None },
        })
    }
}
