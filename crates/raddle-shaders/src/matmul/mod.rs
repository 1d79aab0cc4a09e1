//! Plain and fused matmuls: what their two kernels share.
//!
//! The numbers that steer tiling were measured on an H100, and scale with a device's compute units.

mod dots;
mod fragments;

use raddle_ir::{DType, Projection};

use crate::draft::{Draft, Target};
use crate::launch::Lowered;
use crate::layout;
use crate::shader::{Name, wgsl};

pub(crate) fn lower(target: Target<'_>) -> Option<Lowered> {
    let roles = target.kernel.op.projection(0..target.kernel.inputs)?;
    let matmul = MatMul { target, tokens: target.rows(roles.x), units: layout::units(target.cols(roles.x)), roles };
    fragments::lower(&matmul).or_else(|| dots::lower(&matmul))
}

struct MatMul<'a> {
    target: Target<'a>,
    /// Operand positions.
    roles: Projection<usize>,
    /// The most tokens.
    tokens: u32,
    /// Units in a padded row.
    units: u32,
}

impl MatMul<'_> {
    fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.roles.segments.iter().map(|segment| self.target.kernel.operands[segment.matrix].ty.dtype)
    }

    /// The rows of each segment.
    fn heights(&self) -> impl Iterator<Item = u32> {
        self.roles.segments.iter().map(|segment| self.target.rows(segment.matrix))
    }

    /// Bits in the widest segment's elements.
    fn bits(&self) -> u32 {
        self.dtypes().map(layout::bits).fold(0, u32::max)
    }

    /// Whether the device has integer dot products and every segment has codes for them.
    fn takes_integers(&self) -> bool {
        self.target.features.int8_dot && self.dtypes().all(|dtype| dtype.block_format().is_some())
    }

    /// How many products make one result.
    fn sides(&self) -> u32 {
        if self.roles.gate.is_some() { 2 } else { 1 }
    }

    /// How many tiles of `rows` cover the segments.
    fn row_tiles(&self, rows: u32) -> u32 {
        // The sides of a gate share their tiles.
        self.heights().step_by(self.sides() as usize).map(|height| height.div_ceil(rows / self.sides())).sum()
    }

    /// How many tiles of `rows` by `tokens` cover the whole.
    fn tiles(&self, rows: u32, tokens: u32) -> u32 {
        self.row_tiles(rows).saturating_mul(self.tokens.div_ceil(tokens))
    }

    /// Adds `x` and the norm.
    fn add_prologue(&self, draft: &mut Draft<'_>) {
        draft.include(wgsl!("prologue")).input("x", self.roles.x).set("NORMED", self.roles.norm.is_some());
        if let Some((weight, eps)) = self.roles.norm {
            draft.input("norm", weight).set("EPS", eps);
        }
    }

    /// Adds the matrices, and `fetch()` for runs of `run` units.
    fn add_weights(&self, draft: &mut Draft<'_>, run: u32) -> Option<()> {
        let name = |index| Name("matrix", Some(index));
        let segments = self.roles.segments.iter().enumerate();
        draft.matrices(segments.map(|(index, segment)| (name(index), segment.matrix)))?;
        for (index, _) in self.dtypes().enumerate().filter(|&(_, dtype)| Some(dtype) != self.dtypes().next()) {
            draft.describe(name(index), "ODD_TYPE", true);
        }
        draft.include(wgsl!("segments")).set("RUN", run);
        Some(())
    }

    /// Adds the tiling of the segments and the epilogue, all but the result.
    fn add_projection(&self, draft: &mut Draft<'_>, tile_rows: u32, tile_tokens: u32) {
        let (mut first_tile, mut first_col) = (0, 0);
        for (index, (segment, height)) in self.roles.segments.iter().zip(self.heights()).enumerate() {
            let name = Name("segment", Some(index));
            draft.shape(name, segment.matrix).describe(name, "SEGMENT", index as u32);
            draft.describe(name, "FIRST_TILE", first_tile).describe(name, "FIRST_COL", first_col);
            if let Some(bias) = segment.bias {
                let name = Name("bias", Some(index));
                draft.input(name, bias).describe(name, "BIAS", index as u32).describe(name, "ADDEND", true);
            }
            first_tile += height.div_ceil(tile_rows);
            first_col += height;
        }
        if let Some(activation) = self.roles.gate {
            draft.activation(activation);
        }
        if let Some(residual) = self.roles.residual {
            draft.input("residual", residual).describe("residual", "ADDEND", true);
        }
        draft.include(wgsl!("projection")).set("UNITS", self.units);
        draft.set("GATED", self.roles.gate.is_some()).set("RESIDUAL", self.roles.residual.is_some());
        draft.set("TILE_ROWS", tile_rows).set("TILES", self.row_tiles(tile_rows));
        draft.set("TILE_TOKENS", tile_tokens).set("TOKEN_TILES", self.tokens.div_ceil(tile_tokens));
    }
}
