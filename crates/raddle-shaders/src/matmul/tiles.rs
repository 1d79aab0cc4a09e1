//! Matmuls for many tokens, in tiles that go through workgroup memory to matrix units or to dot products.
//!
//! The scratch holds the staged activations, then a vector for each token's scale, then any partial sums.

use raddle_ir::Mode;

use super::{MatMul, Routing};
use crate::draft::{Draft, MAX_ITERATIONS};
use crate::features::Fragments;
use crate::launch::{Launch, Lowered};
use crate::layout::UNIT;
use crate::shader::{Part, wgsl};

/// The widest row that `to_halves` keeps in registers without spilling much.
const MAX_HALF_UNITS: u32 = 2048;

/// The most partial sums for one result, and the most that pay once every compute unit has a workgroup.
const MAX_SPLITS: u32 = 16;
const MAX_BUSY_SPLITS: u32 = 8;

/// Decoding a tile's weights takes as long as multiplying them by so many tokens.
const DECODING_TOKENS: u32 = 64;

/// From the largest tile down: subgroups along the rows and the tokens, then each one's fragments along both.
const FRAGMENT_SHAPES: [[u32; 4]; 7] =
    [[2, 2, 4, 4], [2, 2, 3, 4], [2, 2, 4, 3], [4, 1, 2, 4], [4, 1, 2, 3], [4, 1, 2, 2], [4, 1, 2, 1]];

/// Likewise: threads along the rows and the tokens, then each one's quads of rows and its tokens.
const DOT_SHAPES: [[u32; 4]; 6] =
    [[16, 8, 2, 8], [16, 16, 2, 4], [16, 8, 2, 4], [8, 8, 2, 4], [16, 8, 2, 2], [8, 8, 2, 2]];

/// `None` if no tile suits the device, or the scratch is too large.
pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let tile = Tile::choose(matmul)?;
    let scratch_bytes = matmul.scratch(tile.scratch_vectors())?;
    let mut launches = vec![tile.convert()?, tile.multiply()?];
    if tile.splits > 1 {
        launches.push(tile.reduce()?);
    }
    Some(Lowered { scratch_bytes, launches })
}

/// Of the numbers of tokens that all the `matmuls` have tiles for, the one that covers `tokens` most quickly.
pub(super) fn batch_tokens(matmuls: &[&MatMul<'_>], tokens: u32) -> Option<u32> {
    let is_shared = |&size: &u32| matmuls.iter().all(|matmul| Tile::all(matmul).any(|tile| tile.tokens() == size));
    let sizes = Tile::all(matmuls.first()?).map(|tile| tile.tokens()).filter(is_shared);
    sizes.min_by_key(|&size| u64::from(tokens.div_ceil(size)) * u64::from(size + DECODING_TOKENS))
}

/// What multiplies a tile.
#[derive(Clone, Copy)]
enum Engine {
    Fragments(Fragments),
    Dots,
}

/// A workgroup of `tiles.wgsl`. A *worker* is a subgroup for fragments and a thread for dots.
#[derive(Clone, Copy)]
struct Tile<'a> {
    matmul: &'a MatMul<'a>,
    engine: Engine,
    row_workers: u32,
    token_workers: u32,
    /// A worker's fragments, or its quads of rows and its tokens.
    row_parts: u32,
    token_parts: u32,
    splits: u32,
}

impl<'a> Tile<'a> {
    /// The tiles that the device can run, from the most tokens down.
    fn all(matmul: &'a MatMul<'a>) -> impl Iterator<Item = Self> {
        let of = move |engine, shapes: &'static [[u32; 4]]| {
            let tile = move |&[row_workers, token_workers, row_parts, token_parts]: &[u32; 4]| Self {
                matmul,
                engine,
                row_workers,
                token_workers,
                row_parts,
                token_parts,
                splits: 1,
            };
            shapes.iter().map(tile).filter(Self::suits)
        };
        let fragments = matmul.fragments().map(|fragments| of(Engine::Fragments(fragments), &FRAGMENT_SHAPES));
        fragments.filter(|tiles| tiles.clone().next().is_some()).unwrap_or(of(Engine::Dots, &DOT_SHAPES))
    }

    /// Of the tiles with the right number of tokens, the one that costs least.
    fn choose(matmul: &'a MatMul<'a>) -> Option<Self> {
        let (tokens, most_splits) = match matmul.routing {
            Routing::Grouped(_, sorted) => (sorted.tokens, 1),
            _ => (batch_tokens(&[matmul], matmul.tokens)?, MAX_SPLITS),
        };
        let split = |tile: Self| (1..=most_splits.min(tile.loads())).map(move |splits| Self { splits, ..tile });
        let tiles = Self::all(matmul).filter(|tile| tile.tokens() == tokens).flat_map(split);
        let tiles =
            tiles.filter(|tile| tile.splits <= MAX_BUSY_SPLITS || tile.groups() <= matmul.target.features.cores());
        tiles.filter(|tile| matmul.scratch(tile.scratch_vectors()).is_some()).min_by_key(Self::cost)
    }

    fn suits(&self) -> bool {
        let (matmul, step) = (self.matmul, self.step_units());
        let (is_practical, shared_bytes) = match self.engine {
            Engine::Fragments(Fragments { side, lanes }) => {
                // A lane's registers hold about 128 sums. lavapipe, whose matrices are the small ones, compiles each
                // fragment to a long run of code.
                let most_parts = if side < 16 { 2 } else { 128 * lanes / (side * side) };
                let spilled = self.row_workers * self.token_workers * side * side * 4;
                let is_practical = self.row_parts * self.token_parts <= most_parts && matmul.units <= MAX_HALF_UNITS;
                (is_practical, (self.rows() + self.tokens()) * (step * UNIT * 2 + 16) + spilled)
            }
            Engine::Dots => {
                let vectors = self.rows() * self.weight_vectors() + self.tokens() * matmul.staged();
                let whole_subgroups = self.threads() >= matmul.target.features.lanes().unwrap_or(1);
                // The devices that tell their compute units, NVIDIA's and AMD's, have 256 registers for a thread.
                let fits_registers = self.token_parts <= 4 || matmul.target.features.compute_units.is_some();
                (whole_subgroups && fits_registers && matmul.units <= MAX_ITERATIONS / 10, 16 * step * vectors)
            }
        };
        is_practical
            && self.threads() <= matmul.target.features.max_invocations
            && shared_bytes + 4 * self.tokens() <= matmul.shared_bytes()
            && self.row_parts.is_multiple_of(matmul.sides())
    }

    /// The time that the busiest compute unit takes, on a scale that compares tiles of the same tokens.
    fn cost(&self) -> u64 {
        let (cores, groups) = (u64::from(self.matmul.target.features.cores()), u64::from(self.groups()));
        // It runs several workgroups at once, and each empty place in its last round still costs two fifths of one.
        let size = (self.rows() * self.tokens() / 1024).max(1);
        let (own, resident) = (groups.div_ceil(cores), u64::from((32 / size).clamp(1, 8)));
        let fifths = 5 * own + 2 * (own.next_multiple_of(resident) - own);
        // Dot products take four times as long for a step.
        let slowness = if matches!(self.engine, Engine::Dots) { 4 } else { 1 };
        let steps = u64::from(self.loads().div_ceil(self.splits) * self.load_steps() * slowness);
        // Partial sums are stored and read again, by one more launch.
        let reduction = if self.splits > 1 { 15 + 5 * groups * u64::from(1 + size / 4) / cores } else { 0 };
        (fifths * steps + reduction) * u64::from(self.rows() + self.tokens() / 2)
    }

    /// A worker's threads, and the rows and tokens of each of its parts.
    fn grain(&self) -> [u32; 3] {
        match self.engine {
            Engine::Fragments(Fragments { side, lanes }) => [lanes, side, side],
            Engine::Dots => [1, 4, 1],
        }
    }

    fn threads(&self) -> u32 {
        self.row_workers * self.token_workers * self.grain()[0]
    }

    fn rows(&self) -> u32 {
        self.row_workers * self.row_parts * self.grain()[1]
    }

    fn tokens(&self) -> u32 {
        self.token_workers * self.token_parts * self.grain()[2]
    }

    fn groups(&self) -> u32 {
        self.matmul.tiles(self.rows(), self.tokens()).saturating_mul(self.splits)
    }

    /// Units in a step: a padded row is a whole number of steps.
    fn step_units(&self) -> u32 {
        if matches!(self.engine, Engine::Dots) && !self.matmul.takes_integers() { 1 } else { 2 }
    }

    /// Steps in a load: two where that hides it better, and a thread has a whole row to itself.
    fn load_steps(&self) -> u32 {
        let matmul = self.matmul;
        let has_registers = self.row_parts * self.token_parts <= 12 && matmul.bits() <= 8;
        // A gate's many tiles find their weights in no cache unless many batches share them.
        let waits_long = matmul.sides() == 2 && matmul.bits() <= 4 && matmul.token_tiles(self.tokens()) <= 4;
        // Dot products and small matrices take long enough to hide a load.
        let is_quick = matches!(self.engine, Engine::Fragments(Fragments { side: 16, .. }));
        let has_whole_rows = self.rows() * self.step_units() > self.threads() && matmul.units.is_multiple_of(4);
        if is_quick && has_whole_rows && (has_registers || waits_long) { 2 } else { 1 }
    }

    fn loads(&self) -> u32 {
        self.matmul.units / (self.step_units() * self.load_steps())
    }

    /// Vectors in a unit of weights that is decoded for dots.
    fn weight_vectors(&self) -> u32 {
        if self.matmul.takes_integers() { UNIT / 16 + 1 } else { UNIT / 4 }
    }

    /// Vectors in a staged unit of activations.
    fn unit_vectors(&self) -> u32 {
        if matches!(self.engine, Engine::Dots) { self.matmul.staged() } else { UNIT / 8 }
    }

    /// The vectors that the activations take of the scratch, without and with their scales.
    fn staged_vectors(&self) -> [u64; 2] {
        let rows = u64::from(self.matmul.target.rows(self.matmul.roles.x));
        let vectors = rows * u64::from(self.matmul.units) * u64::from(self.unit_vectors());
        [vectors, (vectors + rows).next_multiple_of(8)]
    }

    fn scratch_vectors(&self) -> u64 {
        let partials = u64::from(self.groups()) * u64::from(self.rows() * self.tokens() / 4);
        self.staged_vectors()[1] + if self.splits > 1 { partials } else { 0 }
    }

    fn draft(&self, main: Part, threads: u32) -> Draft<'a> {
        let &MatMul { target, free, units, .. } = self.matmul;
        let [scales, partials] = self.staged_vectors().map(|vectors| free + vectors as u32);
        let mut draft = target.draft(main, threads);
        draft.set("TOKENS_AT", free).set("SCALES_AT", scales).set("PARTIALS_AT", partials);
        draft.set("TOKEN_VECTORS", units * self.unit_vectors()).set("CROSSED", self.matmul.formats().next().is_some());
        draft
    }

    fn convert(&self) -> Option<Launch> {
        let &MatMul { target, units, ref roles, .. } = self.matmul;
        let (main, items) = match self.engine {
            Engine::Fragments(_) => (wgsl!("to_halves"), units * self.unit_vectors() / 2),
            Engine::Dots => (wgsl!("to_units"), units),
        };
        let threads = target.features.threads(items.next_power_of_two().min(512));
        let mut draft = self.draft(main, threads);
        self.matmul.add_prologue(&mut draft);
        draft.team(threads).scratch("staged", "vec4<u32>", Mode::Write);
        match self.engine {
            Engine::Fragments(_) => draft.halves().set("ROUNDS", (2 * items).div_ceil(threads)),
            Engine::Dots => {
                self.matmul.add_sources(&mut draft);
                self.matmul.add_staging(&mut draft, 1);
                draft.set("UNIT", UNIT).set("UNITS", units)
            }
        };
        draft.launch(target.rows(roles.x))
    }

    /// A shader that has the epilogue.
    fn finishing(&self, main: Part, threads: u32) -> Draft<'a> {
        let mut draft = self.draft(main, threads);
        draft.include(wgsl!("partials")).shape("x", self.matmul.roles.x).set("SPLITS", self.splits);
        self.matmul.add_projection(&mut draft, self.rows(), self.tokens());
        draft.output_in_quads(self.matmul.out, self.matmul.heights()).set("RESULTS", 4);
        let gate_run = match self.engine {
            Engine::Fragments(Fragments { side, .. }) => self.row_parts / self.matmul.sides() * side,
            Engine::Dots => self.rows() / 2,
        };
        draft.set("GATE_RUN", gate_run);
        draft
    }

    fn multiply(&self) -> Option<Launch> {
        let (matmul, threads, step) = (self.matmul, self.threads(), self.step_units());
        let result_parts = self.row_parts / matmul.sides();
        let mut draft;
        match self.engine {
            Engine::Fragments(fragments) => {
                draft = self.finishing(wgsl!("matmul_fragments"), threads);
                draft.fragments(fragments).set("TOKEN_FRAGMENTS", self.token_parts);
                draft.set("ROW_FRAGMENTS", self.row_parts).set("RESULT_FRAGMENTS", result_parts);
            }
            Engine::Dots => {
                draft = self.finishing(wgsl!("matmul_dots"), threads);
                matmul.add_dots(&mut draft);
                draft.set("INTEGER", matmul.takes_integers()).set("STAGED", matmul.staged());
                draft.set("WEIGHT_VECTORS", self.weight_vectors()).set("THREAD_TOKENS", self.token_parts);
                draft.set("RESULT_QUADS", result_parts);
            }
        }
        // The units of a run share their loads of scales, unless that would leave threads idle.
        let load = step * self.load_steps();
        let run = if self.rows() * step > threads { load } else { 1 };
        matmul.add_weights(&mut draft, run)?;
        draft.include(wgsl!("tiles")).scratch("staged", "vec4<u32>", Mode::Read).set("STEP_UNITS", step);
        draft.set("LOAD_STEPS", self.load_steps()).set("RUN_LOADS", (self.rows() * load / run).div_ceil(threads));
        draft.set("VECTOR_LOADS", (self.tokens() * step * self.unit_vectors()).div_ceil(threads));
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
