//! Plain and fused matmuls.

use raddle_ir::{DType, Mode, Projection, Rows};
use raddle_quant::Scaling;

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::{Launch, Lowered};
use crate::layout::{self, UNIT};
use crate::shader::{Name, wgsl};
use crate::tiling::{Arithmetic, DotTile, FragmentTile, Problem};

pub(crate) fn lower(target: Target<'_>) -> Option<Lowered> {
    let roles = target.kernel.op.projection(0..target.kernel.inputs)?;
    let matmul = MatMul { target, tokens: target.rows(roles.x), units: layout::units(target.cols(roles.x)), roles };
    let problem = matmul.problem();
    match FragmentTile::choose(target.features, &problem) {
        Some(tile) => matmul.on_fragments(&tile),
        None => matmul.by_dots(&DotTile::choose(target.features, &problem)?),
    }
}

struct MatMul<'a> {
    target: Target<'a>,
    /// Operand positions.
    roles: Projection<usize>,
    tokens: u32,
    units: u32,
}

impl MatMul<'_> {
    fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.roles.segments.iter().map(|segment| self.target.kernel.operands[segment.matrix].ty.dtype)
    }

    fn has_scaling(&self, scaling: Scaling) -> bool {
        self.dtypes().any(|dtype| dtype.block_format().is_some_and(|format| format.scaling == scaling))
    }

    fn problem(&self) -> Problem {
        Problem {
            tokens: self.tokens,
            rows: self.roles.segments.iter().map(|segment| self.target.rows(segment.matrix)).sum(),
            units: self.units,
            bits: self.dtypes().map(layout::bits).max().unwrap_or(32),
            gated: self.roles.gate.is_some(),
        }
    }

    /// Adds what reads `x` and applies the norm.
    fn prologue(&self, draft: &mut Draft<'_>) {
        draft.include(wgsl!("prologue")).input("x", self.roles.x).set("NORMED", self.roles.norm.is_some());
        if let Some((weight, eps)) = self.roles.norm {
            draft.input("norm", weight).set("EPS", eps);
        }
    }

    /// Adds the matrices and the epilogue, and launches a workgroup for each tile.
    fn launch_tiles(&self, mut draft: Draft<'_>, tile_rows: u32, tile_tokens: u32) -> Option<Launch> {
        let Self { target, roles, .. } = self;
        let matrix = |index| Name("matrix", Some(index));
        draft.matrices(roles.segments.iter().enumerate().map(|(index, segment)| (matrix(index), segment.matrix)))?;
        let (mut tiles, mut first_col) = (0, 0);
        for (index, (segment, dtype)) in roles.segments.iter().zip(self.dtypes()).enumerate() {
            let Rows::Fixed(rows) = target.kernel.operands[segment.matrix].ty.rows else { return None };
            draft.describe(matrix(index), "FIRST_TILE", tiles).describe(matrix(index), "FIRST_COL", first_col);
            if Some(dtype) != self.dtypes().next() {
                draft.describe(matrix(index), "ODD_TYPE", true);
            }
            if let Some(bias) = segment.bias {
                let name = Name("bias", Some(index));
                draft.input(name, bias).describe(name, "BIAS", index as u32);
            }
            tiles += rows.div_ceil(tile_rows);
            first_col += rows;
        }
        if let Some(activation) = roles.gate {
            tiles = first_col.div_ceil(tile_rows);
            draft.activation(activation);
        }
        if let Some(residual) = roles.residual {
            draft.input("residual", residual);
        }
        let token_tiles = self.tokens.div_ceil(tile_tokens);
        draft.include(wgsl!("projection")).result().set("UNITS", self.units);
        draft.set("GATED", roles.gate.is_some()).set("RESIDUAL", roles.residual.is_some());
        draft.set("TILE_ROWS", tile_rows).set("TOKEN_TILES", token_tiles);
        draft.launch(tiles.checked_mul(token_tiles)?)
    }

    /// Adds `stage()`, and returns the size of its team.
    fn staging(&self, draft: &mut Draft<'_>, arithmetic: Arithmetic) -> u32 {
        let team = if self.target.features.lanes().is_some() { 2 } else { 1 };
        draft.include(wgsl!("stage")).team(team).set("SHARE_VECTORS", (arithmetic.staged_vectors() - 1) / team);
        team
    }

    fn arithmetic(draft: &mut Draft<'_>, arithmetic: Arithmetic) {
        draft.set("INTEGER", arithmetic == Arithmetic::Integer).set("STAGED", arithmetic.staged_vectors());
    }

    fn by_dots(&self, tile: &DotTile) -> Option<Lowered> {
        let staged = tile.arithmetic.staged_vectors();
        let steps = self.units.div_ceil(tile.step_units());
        if steps.checked_mul(tile.step_iterations())? > MAX_ITERATIONS {
            return None;
        }

        let mut lowered = Lowered { scratch_bytes: 0, launches: Vec::new() };
        let mut draft = self.target.draft(wgsl!("matmul_dot"), tile.threads);
        self.prologue(&mut draft);
        Self::arithmetic(&mut draft, tile.arithmetic);
        if tile.prepared {
            lowered.scratch_bytes = Target::scratch(u64::from(self.tokens) * u64::from(self.units * staged))?;
            lowered.launches.push(self.quantize(tile.arithmetic)?);
            draft.scratch("staged", "vec4<u32>", Mode::Read);
            draft.set("COPIES", tile.staged_vectors().div_ceil(tile.threads));
        } else {
            self.staging(&mut draft, tile.arithmetic);
        }
        if tile.folds > 0 {
            draft.subgroups();
        }
        draft.set("PREPARED", tile.prepared).set("TOKENS", tile.tokens).set("BATCH", tile.tokens.min(4));
        draft.set("ROW_LANES", tile.row_lanes).set("THREAD_ROWS", tile.thread_rows).set("GATE_RUN", tile.row_lanes);
        draft.set("RUN", tile.run).set("STEPS", steps).set("PANEL_STEPS", tile.panel_steps).set("FOLDS", tile.folds);
        draft.set("PANEL_VECTORS", tile.panel_vectors()).set("SUM_VECTORS", tile.sum_vectors());
        draft.set("SQUARE_LANES", tile.square_lanes()).set("SPLIT_SCALES", self.has_scaling(Scaling::Groups));
        draft.set("OFFSETS", self.has_scaling(Scaling::GroupsWithMins));
        lowered.launches.push(self.launch_tiles(draft, tile.row_lanes * tile.thread_rows, tile.tokens)?);
        Some(lowered)
    }

    fn quantize(&self, arithmetic: Arithmetic) -> Option<Launch> {
        let mut draft = self.target.draft(wgsl!("quantize"), self.target.features.threads(64));
        self.prologue(&mut draft);
        Self::arithmetic(&mut draft, arithmetic);
        let team = self.staging(&mut draft, arithmetic);
        draft.scratch("staged", "vec4<u32>", Mode::Write).set("UNIT", UNIT).set("UNITS", self.units);
        draft.for_each(self.roles.x, self.units * team)
    }

    fn on_fragments(&self, tile: &FragmentTile) -> Option<Lowered> {
        let octets = self.units * UNIT / 8;
        let threads = self.target.features.threads((octets / 2).next_power_of_two().min(512));
        let mut convert = self.target.draft(wgsl!("to_halves"), threads);
        self.prologue(&mut convert);
        convert.halves().team(threads).scratch("halves", "vec4<u32>", Mode::Write);
        convert.set("UNITS", self.units).set("ROUNDS", octets.div_ceil(threads));

        let (side, threads) = (tile.fragments.side, tile.threads());
        let result_fragments = tile.row_fragments / if self.roles.gate.is_some() { 2 } else { 1 };
        let mut draft = self.target.draft(wgsl!("matmul_fragments"), threads);
        draft.fragments(tile.fragments).shape("x", self.roles.x).scratch("halves", "vec4<u32>", Mode::Read);
        draft.set("TILE_TOKENS", tile.tokens()).set("TOKEN_FRAGMENTS", tile.token_fragments);
        draft.set("ROW_FRAGMENTS", tile.row_fragments).set("RESULT_FRAGMENTS", result_fragments);
        draft.set("GATE_RUN", result_fragments * side).set("RUN", 1).set("BUFFERS", tile.buffers);
        draft.set("STEP_UNITS", tile.step_units).set("STEPS", self.units / tile.step_units);
        draft.set("UNIT_LOADS", (tile.rows() * tile.step_units).div_ceil(threads));
        draft.set("OCTET_LOADS", (tile.tokens() * tile.step_units * UNIT / 8).div_ceil(threads));
        Some(Lowered {
            scratch_bytes: Target::scratch(u64::from(self.tokens) * u64::from(octets + 1))?,
            launches: vec![convert.launch(self.tokens)?, self.launch_tiles(draft, tile.rows(), tile.tokens())?],
        })
    }
}
