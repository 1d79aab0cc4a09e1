//! Chooses the tile of a matmul for many tokens.

use super::tiles::{Engine, Tile};
use super::{MatMul, Routing};
use crate::draft::MAX_ITERATIONS;
use crate::elements;
use crate::features::Fragments;
use crate::layout::UNIT;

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

/// With up to so many weights for each compute unit and fragment of tokens, a launch's fixed cost outweighs its work.
const LITTLE_WEIGHTS: u64 = 256 << 10;

/// Of the numbers of tokens that all the `matmuls` have tiles for, the one that covers `tokens` most quickly.
pub(super) fn batch_tokens(matmuls: &[&MatMul<'_>], tokens: u32) -> Option<u32> {
    let is_shared = |&size: &u32| matmuls.iter().all(|matmul| Tile::all(matmul).any(|tile| tile.tokens() == size));
    let sizes = Tile::all(matmuls.first()?).map(|tile| tile.tokens()).filter(is_shared);
    sizes.min_by_key(|&size| u64::from(tokens.div_ceil(size)) * u64::from(size + DECODING_TOKENS))
}

/// Likewise for the slots of one expert, which slices also take half a fragment at a time.
pub(super) fn batch_slots(matmuls: &[&MatMul<'_>], slots: u32) -> Option<u32> {
    let half = |matmul: &&MatMul<'_>| {
        let fragments = matmul.lane_fragments().filter(|fragments| 2 * slots <= fragments.side)?;
        Some(Tile::of_slices(matmul, fragments, slots)?.tokens())
    };
    matmuls.iter().map(half).reduce(Option::and).flatten().or_else(|| batch_tokens(matmuls, slots))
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
    pub(super) fn choose(matmul: &'a MatMul<'a>) -> Option<Self> {
        let (tokens, most_splits) = match matmul.routing {
            Routing::Grouped(_, sorted) => (sorted.tokens, 1),
            _ => (batch_tokens(&[matmul], matmul.tokens)?, MAX_SPLITS),
        };
        let has_scratch = |tile: &Self| matmul.scratch(tile.scratch_vectors()).is_some();
        if let Some(tile) = Self::of_lanes(matmul, tokens, most_splits).filter(Self::suits).filter(has_scratch) {
            return Some(tile);
        }
        let split = |tile: Self| (1..=most_splits.min(tile.loads())).map(move |splits| Self { splits, ..tile });
        let tiles = Self::all(matmul).filter(|tile| tile.tokens() == tokens).flat_map(split);
        let tiles =
            tiles.filter(|tile| tile.splits <= MAX_BUSY_SPLITS || tile.groups() <= matmul.target.features.cores());
        tiles.filter(has_scratch).min_by_key(Self::cost)
    }

    /// A tile whose weights stay in registers, where one is quicker than all others for batches of `tokens`.
    fn of_lanes(matmul: &'a MatMul<'a>, tokens: u32, most_splits: u32) -> Option<Self> {
        let fragments = matmul.lane_fragments()?;
        let (engine, token_parts) = (Engine::Direct(fragments), tokens / fragments.side);
        let tile = Self { matmul, engine, row_workers: 4, token_workers: 1, row_parts: 2, token_parts, splits: 1 };
        let cores = matmul.target.features.cores();
        let is_dense = matches!(matmul.routing, Routing::Dense);
        let passes = u64::from(matmul.tokens.div_ceil(fragments.side));
        let is_little_work = passes <= 4 && matmul.weights() * passes <= LITTLE_WEIGHTS * u64::from(cores);
        match token_parts {
            ..=1 if !is_dense => Self::of_slices(matmul, fragments, tokens),
            _ if is_dense && (passes == 1 || is_little_work) => Self::of_slices(matmul, fragments, matmul.tokens),
            // Two loads of floats would leave no registers for the sums.
            _ if matmul.bits() > 8 => None,
            // A compute unit runs two of these at once.
            ..=4 => {
                let most_splits = most_splits.min(MAX_BUSY_SPLITS).min(tile.loads());
                Some(Self { splits: (2 * cores / tile.groups()).clamp(1, most_splits), ..tile })
            }
            // It runs only one of these, so they must come out even.
            8 if is_dense => {
                let tile = Self { row_workers: 8, ..tile };
                let tile = Self { splits: (cores / tile.groups()).clamp(1, tile.loads().min(2)), ..tile };
                (tile.groups().checked_next_multiple_of(cores)? - tile.groups() <= tile.groups() / 9).then_some(tile)
            }
            _ => None,
        }
    }

    pub(super) fn suits(&self) -> bool {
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
            Engine::Direct(Fragments { side, .. }) => {
                let stages = 2 * self.tokens() * (step * UNIT + 16);
                let spilled = self.row_workers * side * side * 4;
                (matmul.units <= MAX_HALF_UNITS, stages + spilled + elements::THREAD_BYTES * self.threads())
            }
            Engine::Slices(fragments, slices) => (matmul.units <= MAX_HALF_UNITS, self.slice_bytes(fragments, slices)),
            Engine::Dots => {
                let vectors = self.rows() * self.weight_vectors() + self.tokens() * matmul.staged();
                let whole_subgroups = self.threads() >= matmul.target.features.lanes().unwrap_or(1);
                // The devices that tell their compute units, NVIDIA's and AMD's, have 256 registers for a thread.
                let fits_registers = self.token_parts <= 4 || matmul.target.features.compute_units.is_some();
                (whole_subgroups && fits_registers && matmul.units <= MAX_ITERATIONS / 10, 16 * step * vectors)
            }
        };
        let slots = if matches!(matmul.routing, Routing::Dense) { 0 } else { 4 * self.tokens() };
        is_practical
            && self.threads() <= matmul.target.features.max_invocations
            && shared_bytes + slots <= matmul.shared_bytes()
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
}
