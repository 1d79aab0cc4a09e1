//! Matmuls for many tokens, in tiles for matrix units or for dot products.
//!
//! The scratch holds the staged activations, then a vector for each token's scale, then any partial sums.

use raddle_ir::Mode;

use super::{MatMul, Routing};
use crate::draft::Draft;
use crate::features::Fragments;
use crate::launch::{Launch, Lowered};
use crate::layout::UNIT;
use crate::shader::{Part, wgsl};

/// `None` if no tile suits the device, or the scratch is too large.
pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let tile = Tile::choose(matmul)?;
    if tile.takes_raw_tokens() {
        return Some(tile.multiply()?.into());
    }
    let scratch_bytes = matmul.scratch(tile.scratch_vectors())?;
    let mut launches = vec![tile.convert()?, tile.multiply()?];
    if tile.splits > 1 {
        launches.push(tile.reduce()?);
    }
    Some(Lowered { scratch_bytes, launches })
}

/// What multiplies a tile.
#[derive(Clone, Copy)]
pub(super) enum Engine {
    /// Matrix units, which get both factors through workgroup memory.
    Fragments(Fragments),
    /// Matrix units, which get only the activations that way.
    Direct(Fragments),
    /// Matrix units, which get neither that way. So many subgroups share out each sum.
    Slices(Fragments, u32),
    /// Dot products, through workgroup memory.
    Dots,
}

impl Engine {
    fn fragments(self) -> Option<Fragments> {
        match self {
            Self::Fragments(fragments) | Self::Direct(fragments) | Self::Slices(fragments, _) => Some(fragments),
            Self::Dots => None,
        }
    }

    /// Whether each lane decodes its own elements of the weights.
    fn is_by_lanes(self) -> bool {
        matches!(self, Self::Direct(_) | Self::Slices(..))
    }
}

/// A workgroup of `batches.wgsl`. A *worker* is a subgroup for fragments and a thread for dots.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub matmul: &'a MatMul<'a>,
    pub engine: Engine,
    pub row_workers: u32,
    pub token_workers: u32,
    /// How many times a worker has the rows and the tokens of its [`grain`](Self::grain).
    pub row_parts: u32,
    pub token_parts: u32,
    pub splits: u32,
}

impl<'a> Tile<'a> {
    /// A worker's threads, and the rows and tokens of each of its parts.
    fn grain(&self) -> [u32; 3] {
        match self.engine {
            Engine::Fragments(Fragments { side, lanes }) | Engine::Direct(Fragments { side, lanes }) => {
                [lanes, side, side]
            }
            Engine::Slices(Fragments { side, lanes }, _) => [lanes, 8, side / 2],
            Engine::Dots => [1, 4, 1],
        }
    }

    pub fn threads(&self) -> u32 {
        let slices = if let Engine::Slices(_, slices) = self.engine { slices } else { 1 };
        slices * self.row_workers * self.token_workers * self.grain()[0]
    }

    pub fn rows(&self) -> u32 {
        self.row_workers * self.row_parts * self.grain()[1]
    }

    pub fn tokens(&self) -> u32 {
        self.token_workers * self.token_parts * self.grain()[2]
    }

    pub fn groups(&self) -> u32 {
        self.matmul.tiles(self.rows(), self.tokens()).saturating_mul(self.splits)
    }

    /// Units in a step: a padded row is a whole number of steps.
    pub fn step_units(&self) -> u32 {
        match self.engine {
            Engine::Direct(fragments) | Engine::Slices(fragments, _) => fragments.lanes / 8,
            Engine::Dots if !self.matmul.takes_integers() => 1,
            Engine::Fragments(_) | Engine::Dots => 2,
        }
    }

    /// After how many vectors a tile's tokens take turns in the scratch, or zero if each is staged in one piece.
    fn block_vectors(&self) -> u32 {
        match (self.engine, self.matmul.routing) {
            (Engine::Direct(_), Routing::Dense) => self.step_units() * self.unit_vectors() / 2,
            (Engine::Slices(..), Routing::Dense) => self.step_units(),
            _ => 0,
        }
    }

    /// Steps in a load: two where that hides it better, and a thread has a whole row to itself.
    pub fn load_steps(&self) -> u32 {
        let matmul = self.matmul;
        let has_registers = self.row_parts * self.token_parts <= 12 && matmul.bits() <= 8;
        // A gate's many tiles find their weights in no cache unless many batches share them.
        let waits_long = matmul.sides() == 2 && matmul.bits() <= 4 && matmul.token_tiles(self.tokens()) <= 4;
        // Dot products and small matrices take long enough to hide a load.
        let is_quick = matches!(self.engine, Engine::Fragments(Fragments { side: 16, .. }));
        let has_whole_rows = self.rows() * self.step_units() > self.threads() && matmul.units.is_multiple_of(4);
        if is_quick && has_whole_rows && (has_registers || waits_long) { 2 } else { 1 }
    }

    pub fn loads(&self) -> u32 {
        self.matmul.units / (self.step_units() * self.load_steps())
    }

    /// Vectors in a unit of weights that is decoded for dots.
    pub fn weight_vectors(&self) -> u32 {
        if self.matmul.takes_integers() { UNIT / 16 + 1 } else { UNIT / 4 }
    }

    /// Vectors in a staged unit of activations.
    fn unit_vectors(&self) -> u32 {
        if matches!(self.engine, Engine::Dots) { self.matmul.staged() } else { UNIT / 8 }
    }

    /// Vectors in a step of all the tile's activations.
    fn step_vectors(&self) -> u32 {
        self.tokens() * self.step_units() * self.unit_vectors()
    }

    /// The vectors that the activations take of the scratch, without and with their scales.
    fn staged_vectors(&self) -> [u64; 2] {
        let rows = u64::from(self.matmul.target.rows(self.matmul.roles.x));
        let padded = rows.next_multiple_of(if self.block_vectors() > 0 { self.tokens().into() } else { 1 });
        let vectors = padded * u64::from(self.matmul.units) * u64::from(self.unit_vectors());
        [vectors, (vectors + rows).next_multiple_of(8)]
    }

    pub fn scratch_vectors(&self) -> u64 {
        let partials = u64::from(self.groups()) * u64::from(self.rows() * self.tokens() / 4);
        self.staged_vectors()[1] + if self.splits > 1 { partials } else { 0 }
    }

    fn draft(&self, main: Part, threads: u32) -> Draft<'a> {
        let &MatMul { target, free, units, .. } = self.matmul;
        let [scales, partials] = self.staged_vectors().map(|vectors| free + vectors as u32);
        let mut draft = target.draft(main, threads);
        draft.set("TOKENS_AT", free).set("SCALES_AT", scales).set("PARTIALS_AT", partials);
        draft.set("TOKEN_VECTORS", units * self.unit_vectors()).set("CROSSED", self.matmul.has_codes());
        draft.set("BLOCK_VECTORS", self.block_vectors());
        draft
    }

    fn convert(&self) -> Option<Launch> {
        let &MatMul { target, units, ref roles, .. } = self.matmul;
        let (main, items) = match self.engine {
            Engine::Dots => (wgsl!("to_units"), units),
            _ => (wgsl!("to_halves"), units * self.unit_vectors() / 2),
        };
        let threads = target.features.threads(items.next_power_of_two().min(512));
        let mut draft = self.draft(main, threads);
        self.matmul.add_prologue(&mut draft);
        draft.team(threads).scratch("staged", "vec4<u32>", Mode::Write);
        if let Engine::Dots = self.engine {
            self.matmul.add_sources(&mut draft);
            self.matmul.add_staging(&mut draft, 1);
            draft.set("UNIT", UNIT).set("UNITS", units);
        } else {
            let is_interleaved = matches!(self.engine, Engine::Direct(_)) && self.step_units() > 1;
            draft.halves().set("ROUNDS", items.div_ceil(threads)).set("INTERLEAVED", is_interleaved);
            let takers = if let Engine::Slices(..) = self.engine { self.step_units() } else { 1 };
            draft.set("TILE_TOKENS", self.tokens()).set("TAKERS", takers);
        }
        draft.launch(target.rows(roles.x))
    }

    /// A shader that has the epilogue.
    fn finishing(&self, main: Part, threads: u32) -> Draft<'a> {
        let mut draft = self.draft(main, threads);
        if self.takes_raw_tokens() {
            self.matmul.add_prologue(&mut draft);
        } else {
            draft.shape("x", self.matmul.roles.x);
        }
        draft.include(wgsl!("partials")).set("SPLITS", self.splits);
        self.matmul.add_projection(&mut draft, self.rows(), self.tokens());
        draft.output_in_quads(self.matmul.out, self.matmul.heights()).set("RESULTS", 4);
        let gate_run = match self.engine {
            Engine::Dots => self.rows() / 2,
            _ => self.rows() / self.row_workers / self.matmul.sides(),
        };
        draft.set("GATE_RUN", gate_run);
        draft
    }

    /// The shader that multiplies, with what is particular to the engine.
    fn multiplying(&self) -> Draft<'a> {
        let (matmul, threads) = (self.matmul, self.threads());
        let result_parts = self.row_parts / matmul.sides();
        let mut draft;
        match self.engine {
            Engine::Fragments(fragments) => {
                draft = self.finishing(wgsl!("matmul_fragments"), threads);
                draft.fragments(fragments).include(wgsl!("fragment_sums"));
            }
            Engine::Direct(fragments) => {
                draft = self.finishing(wgsl!("matmul_direct"), threads);
                draft.elements(fragments).include(wgsl!("fragment_sums"));
                draft.set("VECTOR_LOADS", self.step_vectors().div_ceil(2 * threads));
            }
            Engine::Slices(fragments, slices) => {
                draft = self.finishing(wgsl!("matmul_slices"), threads);
                self.add_slices(draft.elements(fragments), slices);
            }
            Engine::Dots => {
                draft = self.finishing(wgsl!("matmul_dots"), threads);
                matmul.add_dots(&mut draft);
                draft.set("INTEGER", matmul.takes_integers()).set("STAGED", matmul.staged());
                draft.set("WEIGHT_VECTORS", self.weight_vectors()).set("THREAD_TOKENS", self.token_parts);
                draft.set("RESULT_QUADS", result_parts);
            }
        }
        if let Some(Fragments { side, .. }) = self.engine.fragments() {
            draft.include(wgsl!("halves")).set("DEPTHS", self.step_units() * UNIT / side);
            draft
                .set("TOKEN_FRAGMENTS", self.token_parts)
                .set("ROW_FRAGMENTS", (self.rows() / self.row_workers).div_ceil(side));
            draft.set("RESULT_FRAGMENTS", result_parts);
        }
        draft
    }

    fn multiply(&self) -> Option<Launch> {
        let (matmul, threads, step) = (self.matmul, self.threads(), self.step_units());
        let (mut draft, load) = (self.multiplying(), step * self.load_steps());
        if self.engine.is_by_lanes() {
            matmul.add_weights(&mut draft, 1)?;
            let is_whole = matmul.heights().all(|height| height.is_multiple_of(self.rows() / matmul.sides()));
            draft.include(wgsl!("lane_weights")).set("WHOLE_TILES", is_whole);
            draft.set("OWN_ROWS", self.rows() / self.row_workers / 8);
        } else {
            // The units of a run share their loads of scales, unless that would leave threads idle.
            let run = if self.rows() * step > threads { load } else { 1 };
            matmul.add_weights(&mut draft, run)?;
            draft.include(wgsl!("tiles")).set("WHOLE_TILES", false).set("STEP_UNITS", step);
            draft.set("LOAD_STEPS", self.load_steps()).set("RUN_LOADS", (self.rows() * load / run).div_ceil(threads));
            draft.set("VECTOR_LOADS", self.step_vectors().div_ceil(threads));
        }
        draft.include(wgsl!("batches")).set("LOAD_UNITS", load).set("RAW", self.takes_raw_tokens());
        if !self.takes_raw_tokens() {
            draft.scratch("staged", "vec4<u32>", Mode::Read);
        }
        if self.splits > 1 {
            draft.scratch("partials", "vec4<f32>", Mode::Write);
        }
        if let Routing::Grouped(_, sorted) = matmul.routing {
            sorted.add(&mut draft);
        }
        draft.set("GROUPED", matches!(matmul.routing, Routing::Grouped(..)));
        draft.launch(self.groups())
    }

    fn reduce(&self) -> Option<Launch> {
        let mut draft = self.finishing(wgsl!("matmul_reduce"), self.matmul.target.features.threads(256));
        draft.scratch("partials", "vec4<f32>", Mode::Read);
        draft.for_each(self.matmul.out, self.matmul.row_tiles(self.rows()) * (self.rows() / self.matmul.sides() / 4))
    }
}
