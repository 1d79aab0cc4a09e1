//! Mixtures of experts, which the GPU backends decline.

use raddle_ir::Mixture;

use crate::draft::Target;
use crate::launch::Lowered;

pub(crate) fn lower(_target: Target<'_>, _mixture: &Mixture) -> Option<Lowered> {
    None
}
