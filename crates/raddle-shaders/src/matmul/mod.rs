//! Plain and fused matmuls, and those of a mixture of experts: what their kernels share.
//!
//! The numbers that steer tiling were measured on an H100 and an H200, and scale with a device's compute units.

pub(crate) mod experts;
mod repack;
mod slices;
mod stream;
mod tiles;
mod tiling;

use raddle_ir::{DType, Projection, Segment};
use raddle_quant::BlockFormat;

use self::experts::{Choices, Sorted};
use crate::draft::{Draft, Site, Target};
use crate::features::Fragments;
use crate::launch::Lowered;
use crate::layout::{self, UNIT};
use crate::shader::{Name, wgsl};
use crate::weights;

pub(crate) fn lower(target: Target<'_>) -> Option<Lowered> {
    let roles = target.kernel.op.projection((0..).map(Site::Operand))?;
    let matmul = MatMul::new(target, roles, Site::Operand(target.kernel.inputs), Routing::Dense);
    if matmul.prefers_streaming() {
        return stream::lower(&matmul).or_else(|| tiles::lower(&matmul));
    }
    repack::lower(&matmul).or_else(|| tiles::lower(&matmul)).or_else(|| stream::lower(&matmul))
}

/// Which of the rows that its matrices stack a matmul's tokens meet. `sources.wgsl` explains the terms.
#[derive(Clone, Copy)]
enum Routing<'a> {
    /// All.
    Dense,
    /// The tokens are slots, each on its own.
    Spread(&'a Choices<'a>),
    /// A token adds up its slots.
    Gather(&'a Choices<'a>),
    /// The tokens are slots, in batches by expert.
    Grouped(&'a Choices<'a>, Sorted),
}

#[derive(Clone)]
struct MatMul<'a> {
    target: Target<'a>,
    roles: Projection<Site>,
    out: Site,
    routing: Routing<'a>,
    /// The most rows of the result.
    tokens: u32,
    /// Units in a token's sums.
    units: u32,
    /// The first vector of the scratch that it may use.
    free: u32,
}

impl<'a> MatMul<'a> {
    fn new(target: Target<'a>, roles: Projection<Site>, out: Site, routing: Routing<'a>) -> Self {
        let rows = if let Routing::Gather(choices) = routing { choices.count() } else { 1 };
        let units = layout::units(target.cols(roles.x)).saturating_mul(rows);
        Self { target, roles, out, routing, tokens: target.rows(out), units, free: 0 }
    }

    /// Streaming is quicker than tiles for few tokens. It is for some more if a compute unit's share of the products
    /// takes less time than the further launches that tiles need.
    fn prefers_streaming(&self) -> bool {
        let has_slices = self.lane_fragments().is_some();
        let (few, some, products) = match (self.fragments().is_some(), self.takes_integers()) {
            // A norm makes streaming take a second launch too.
            (true, true) if has_slices && self.roles.norm.is_some() => (4, 32, 400 << 10),
            (true, true) if has_slices => (4, 32, 512 << 10),
            (true, false) if has_slices => (1, 2, 256 << 10),
            (true, true) => (8, 32, 640 << 10),
            (true, false) => (2, 2, 0),
            (false, true) => (16, 32, 1 << 20),
            (false, false) => (8, 512, 1 << 20),
        };
        let is_small = |cores: u32| self.weights().saturating_mul(self.tokens.into()) <= products * u64::from(cores);
        self.tokens <= few || self.tokens <= some && self.target.features.compute_units.is_some_and(is_small)
    }

    /// The weights that a token meets.
    fn weights(&self) -> u64 {
        self.heights().map(|height| u64::from(height) * u64::from(self.units) * u64::from(UNIT)).sum()
    }

    /// The matrix units, if they suit. `F32` weights would lose precision as halves.
    fn fragments(&self) -> Option<Fragments> {
        self.target.features.fragments().filter(|_| self.bits() <= 16)
    }

    /// The same, if lanes can load their own elements of the matrices: a unit each, of the home layout.
    fn lane_fragments(&self) -> Option<Fragments> {
        let is_at_home = self.roles.segments.iter().all(|segment| self.target.operand(segment.matrix).home.is_some());
        let fragments = self.fragments().and(self.target.features.lane_fragments());
        fragments.filter(|fragments| is_at_home && self.row_units().is_multiple_of(fragments.lanes / 8))
    }

    /// Units in a padded row of a matrix.
    fn row_units(&self) -> u32 {
        layout::units(self.target.cols(self.roles.x))
    }

    /// The experts in each matrix.
    fn experts(&self) -> u32 {
        match self.routing {
            Routing::Dense => 1,
            Routing::Spread(choices) | Routing::Gather(choices) | Routing::Grouped(choices, _) => choices.held(),
        }
    }

    fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.roles.segments.iter().map(|segment| self.target.operand(segment.matrix).ty.dtype)
    }

    fn formats(&self) -> impl Iterator<Item = &'static BlockFormat> {
        self.dtypes().filter_map(DType::block_format)
    }

    /// Whether any segment has a block format.
    fn has_codes(&self) -> bool {
        self.formats().next().is_some()
    }

    /// The rows of each segment, for one expert.
    fn heights(&self) -> impl Iterator<Item = u32> {
        self.roles.segments.iter().map(|segment| self.target.rows(segment.matrix) / self.experts())
    }

    /// Bits in the widest segment's elements.
    fn bits(&self) -> u32 {
        self.dtypes().map(layout::bits).fold(0, u32::max)
    }

    /// Whether the device has integer dot products and every segment has codes for them.
    fn takes_integers(&self) -> bool {
        self.target.features.int8_dot && self.dtypes().all(|dtype| dtype.block_format().is_some())
    }

    /// Vectors in a unit of activations that is staged for dot products, with its summary.
    fn staged(&self) -> u32 {
        1 + if self.takes_integers() { UNIT / 16 } else { UNIT / 4 }
    }

    /// The workgroup memory that reading the matrices leaves.
    fn shared_bytes(&self) -> u32 {
        self.target.features.shared_bytes.saturating_sub(self.dtypes().map(weights::shared_bytes).sum())
    }

    /// The size of the scratch if this matmul takes `vectors` of it.
    fn scratch(&self, vectors: u64) -> Option<u64> {
        Target::scratch(u64::from(self.free) + vectors).filter(|&bytes| bytes <= self.target.features.max_binding_bytes)
    }

    /// How many products make one result.
    fn sides(&self) -> u32 {
        if self.roles.epilogue.is_gate() { 2 } else { 1 }
    }

    /// How many tiles of `rows` cover the segments.
    fn row_tiles(&self, rows: u32) -> u32 {
        // The sides of a gate share their tiles.
        self.heights().step_by(self.sides() as usize).map(|height| height.div_ceil(rows / self.sides())).sum()
    }

    /// How many tiles of `tokens` may be needed to cover the tokens.
    fn token_tiles(&self, tokens: u32) -> u32 {
        if let Routing::Grouped(_, sorted) = self.routing { sorted.batches } else { self.tokens.div_ceil(tokens) }
    }

    /// How many tiles of `rows` by `tokens` cover the whole.
    fn tiles(&self, rows: u32, tokens: u32) -> u32 {
        self.row_tiles(rows).saturating_mul(self.token_tiles(tokens))
    }

    /// Adds `x` and the norm.
    fn add_prologue(&self, draft: &mut Draft<'_>) {
        draft.include(wgsl!("prologue")).input("x", self.roles.x).set("NORMED", self.roles.norm.is_some());
        if let Some((weight, eps)) = self.roles.norm {
            draft.input("norm", weight).set("EPS", eps);
        }
    }

    /// Adds `source()`.
    fn add_sources(&self, draft: &mut Draft<'_>) {
        match self.routing {
            Routing::Dense | Routing::Grouped(..) => {}
            Routing::Spread(choices) => choices.add(draft),
            Routing::Gather(choices) => choices.add_weighted(draft),
        }
        draft.include(wgsl!("sources")).set("SPREAD", matches!(self.routing, Routing::Spread(_)));
        draft.set("GATHER", matches!(self.routing, Routing::Gather(_)));
        draft.set("INTEGER", self.takes_integers()).set("STAGED", self.staged());
    }

    /// Adds `stage()`, with one, two or four threads to a unit.
    fn add_staging(&self, draft: &mut Draft<'_>, sharers: u32) {
        if sharers > 1 {
            draft.subgroups();
        }
        draft
            .include(wgsl!("stage"))
            .set("SHARERS", sharers)
            .set("SHARE_VECTORS", (self.staged() - 1).div_ceil(sharers));
    }

    /// Adds the matrices, and `fetch()` for runs of `run` units.
    fn add_weights(&self, draft: &mut Draft<'_>, run: u32) -> Option<()> {
        let name = |index| Name("matrix", Some(index));
        let segments = || self.roles.segments.iter().enumerate();
        draft.matrices(segments().map(|(index, segment)| (name(index), segment.matrix)))?;
        let kind = |segment: &Segment<Site>| {
            let matrix = self.target.operand(segment.matrix);
            (matrix.ty.dtype, matrix.home.is_some())
        };
        for (index, _) in segments().filter(|(_, segment)| kind(segment) != kind(&self.roles.segments[0])) {
            draft.describe(name(index), "ODD_TYPE", true);
        }
        draft.include(wgsl!("segments")).set("RUN", run).set("EXPERTS", self.experts());
        Some(())
    }

    /// Adds `decode()` for dot products.
    fn add_dots(&self, draft: &mut Draft<'_>) {
        let is_split = |format: &BlockFormat| format.group_len < UNIT as usize;
        draft.include(wgsl!("dots")).set("SPLIT_SCALES", self.formats().any(is_split));
        draft.set("OFFSETS", self.formats().any(weights::has_offsets));
        draft.set("SPLIT_OFFSETS", self.formats().any(|format| is_split(format) && weights::has_offsets(format)));
    }

    /// Adds the tiling of the segments and the epilogue, all but the result.
    fn add_projection(&self, draft: &mut Draft<'_>, tile_rows: u32, tile_tokens: u32) {
        let (mut first_tile, mut first_col) = (0, 0);
        for (index, (segment, height)) in self.roles.segments.iter().zip(self.heights()).enumerate() {
            let name = Name("segment", Some(index));
            draft.describe(name, "SEGMENT", index as u32).describe(name, "HEIGHT", height);
            draft.describe(name, "FIRST_TILE", first_tile).describe(name, "FIRST_COL", first_col);
            if let Some(bias) = segment.bias {
                let name = Name("bias", Some(index));
                draft.input(name, bias).describe(name, "BIAS", index as u32).describe(name, "ADDEND", true);
            }
            first_tile += height.div_ceil(tile_rows);
            first_col += height;
        }
        let Projection { epilogue, factor, .. } = self.roles;
        if let Some(activation) = epilogue.activation() {
            draft.activation(activation);
        }
        if let Some(factor) = factor {
            draft.input("factor", factor).describe("factor", "ADDEND", true);
        }
        draft
            .set("ACTIVATED", epilogue.activation().is_some() && !epilogue.is_gate())
            .set("MODULATED", factor.is_some());
        if let Some(residual) = self.roles.residual {
            draft.input("residual", residual).describe("residual", "ADDEND", true);
        }
        draft.include(wgsl!("projection")).set("UNITS", self.units);
        draft.set("GATED", epilogue.is_gate()).set("RESIDUAL", self.roles.residual.is_some());
        draft.set("TILE_ROWS", tile_rows).set("TILES", self.row_tiles(tile_rows));
        draft.set("TILE_TOKENS", tile_tokens).set("TOKEN_TILES", self.token_tiles(tile_tokens));
    }
}
