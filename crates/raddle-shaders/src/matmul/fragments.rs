//! Matmuls on cooperative matrices.
//!
//! The scratch holds the activations as halves, then a vector for each token's scale, then any partial sums.

use raddle_ir::Mode;

use super::MatMul;
use crate::draft::{Draft, Target};
use crate::features::Fragments;
use crate::launch::{Launch, Lowered};
use crate::layout::UNIT;
use crate::shader::{Part, wgsl};

/// Up to this many tokens, integer dot products are quicker, and float ones.
const INTEGER_DOT_TOKENS: u32 = 8;
const FLOAT_DOT_TOKENS: u32 = 2;

/// The widest row that `to_halves` keeps in registers without spilling much.
const MAX_UNITS: u32 = 2048;

/// Units in a step. Rows are padded to a whole number of these.
const STEP_UNITS: u32 = 2;

/// The most partial sums for one result.
const MAX_SPLITS: u32 = 16;

/// From the largest tile down: subgroups along the rows and the tokens, then each one's fragments along both.
const SHAPES: [[u32; 4]; 5] = [[2, 2, 4, 4], [2, 2, 3, 4], [4, 1, 2, 4], [4, 1, 2, 2], [4, 1, 2, 1]];

/// `None` if dot products are the better way, or the only one. `F32` weights would lose precision as halves.
pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let dot_tokens = if matmul.takes_integers() { INTEGER_DOT_TOKENS } else { FLOAT_DOT_TOKENS };
    if matmul.tokens <= dot_tokens || matmul.bits() > 16 || matmul.units > MAX_UNITS {
        return None;
    }
    let tile = Tile::choose(matmul)?;
    let (mut vectors, mut launches) = (tile.partials(), vec![tile.convert()?, tile.multiply()?]);
    if tile.splits > 1 {
        vectors += u64::from(tile.groups()) * u64::from(tile.rows() * tile.tokens() / 4);
        launches.push(tile.reduce()?);
    }
    Some(Lowered { scratch_bytes: Target::scratch(vectors)?, launches })
}

/// A workgroup of `matmul_fragments.wgsl`, which explains the fields.
#[derive(Clone, Copy)]
struct Tile<'a> {
    matmul: &'a MatMul<'a>,
    fragments: Fragments,
    row_subgroups: u32,
    token_subgroups: u32,
    row_fragments: u32,
    token_fragments: u32,
    splits: u32,
}

impl<'a> Tile<'a> {
    /// Of the tiles with the most tokens that suit, the one that costs least.
    fn choose(matmul: &'a MatMul<'a>) -> Option<Self> {
        let fragments = matmul.target.features.fragments()?;
        let tiles = SHAPES.into_iter().map(|[row_subgroups, token_subgroups, row_fragments, token_fragments]| Self {
            matmul,
            fragments,
            row_subgroups,
            token_subgroups,
            row_fragments,
            token_fragments,
            splits: 1,
        });
        let tiles = tiles.filter(Self::suits);
        let tokens = tiles.clone().next()?.tokens();
        let split = |tile| (1..=MAX_SPLITS.min(matmul.units / STEP_UNITS)).map(move |splits| Self { splits, ..tile });
        tiles.filter(|tile| tile.tokens() == tokens).flat_map(split).min_by_key(Self::cost)
    }

    fn suits(&self) -> bool {
        let (features, Fragments { side, lanes }) = (self.matmul.target.features, self.fragments);
        // A lane's registers hold about 128 sums. lavapipe, whose matrices are the small ones, compiles each fragment
        // to a long run of code.
        let most_sums = if side < 16 { 2 } else { 128 * lanes / (side * side) };
        let spilled = self.row_subgroups * self.token_subgroups * side * side * 4;
        let shared_bytes = (self.rows() + self.tokens()) * (STEP_UNITS * UNIT * 2 + 16) + spilled;
        self.threads() <= features.max_invocations
            && shared_bytes <= features.shared_bytes
            && self.sums() <= most_sums
            && self.tokens() < 2 * self.matmul.tokens.max(side)
            && self.row_fragments.is_multiple_of(self.matmul.sides())
    }

    /// The time that the busiest compute unit takes, on a scale that compares tiles of the same tokens.
    fn cost(&self) -> u64 {
        let (cores, groups) = (u64::from(self.matmul.target.features.cores()), u64::from(self.groups()));
        // It runs several workgroups at once, and each empty place in its last round still costs two fifths of one.
        let (own, resident) = (groups.div_ceil(cores), u64::from((32 / self.sums()).min(8)));
        let fifths = 5 * own + 2 * (own.next_multiple_of(resident) - own);
        let steps = u64::from((self.matmul.units / STEP_UNITS).div_ceil(self.splits));
        // Partial sums are stored and read again, by one more launch.
        let reduction = if self.splits > 1 { 15 + 5 * groups * u64::from(1 + self.sums() / 4) / cores } else { 0 };
        (fifths * steps + reduction) * u64::from(self.rows() + self.tokens() / 2)
    }

    fn threads(&self) -> u32 {
        self.row_subgroups * self.token_subgroups * self.fragments.lanes
    }

    fn rows(&self) -> u32 {
        self.row_subgroups * self.row_fragments * self.fragments.side
    }

    fn tokens(&self) -> u32 {
        self.token_subgroups * self.token_fragments * self.fragments.side
    }

    /// A subgroup's fragments of sums.
    fn sums(&self) -> u32 {
        self.row_fragments * self.token_fragments
    }

    fn groups(&self) -> u32 {
        self.matmul.tiles(self.rows(), self.tokens()).saturating_mul(self.splits)
    }

    /// Vectors in a row of halves.
    fn octets(&self) -> u32 {
        self.matmul.units * UNIT / 8
    }

    /// The vector of the scratch at which the partial sums start.
    fn partials(&self) -> u64 {
        (u64::from(self.matmul.tokens) * u64::from(self.octets() + 1)).next_multiple_of(8)
    }

    fn convert(&self) -> Option<Launch> {
        let MatMul { target, tokens, .. } = *self.matmul;
        let threads = target.features.threads((self.octets() / 2).next_power_of_two().min(512));
        let mut draft = target.draft(wgsl!("to_halves"), threads);
        self.matmul.add_prologue(&mut draft);
        draft.halves().team(threads).scratch("halves", "vec4<u32>", Mode::Write);
        draft.set("OCTETS", self.octets()).set("ROUNDS", self.octets().div_ceil(threads));
        draft.launch(tokens)
    }

    fn draft(&self, main: Part, threads: u32) -> Option<Draft<'a>> {
        let mut draft = self.matmul.target.draft(main, threads);
        draft.shape("x", self.matmul.roles.x).set("OCTETS", self.octets());
        draft.set("SPLITS", self.splits).set("PARTIALS", u32::try_from(self.partials()).ok()?);
        self.matmul.add_projection(&mut draft, self.rows(), self.tokens());
        draft.result_in_quads(self.matmul.heights()).set("RESULTS", 4);
        draft.set("GATE_RUN", self.row_fragments / self.matmul.sides() * self.fragments.side);
        Some(draft)
    }

    fn multiply(&self) -> Option<Launch> {
        let mut draft = self.draft(wgsl!("matmul_fragments"), self.threads())?;
        self.matmul.add_weights(&mut draft, 1)?;
        draft.fragments(self.fragments).scratch("halves", "vec4<u32>", Mode::Read);
        if self.splits > 1 {
            draft.scratch("partials", "vec4<f32>", Mode::Write);
        }
        draft.set("TOKEN_FRAGMENTS", self.token_fragments).set("ROW_FRAGMENTS", self.row_fragments);
        draft.set("RESULT_FRAGMENTS", self.row_fragments / self.matmul.sides()).set("STEP_UNITS", STEP_UNITS);
        draft.set("UNIT_LOADS", (self.rows() * STEP_UNITS).div_ceil(self.threads()));
        draft.set("OCTET_LOADS", (self.tokens() * STEP_UNITS * UNIT / 8).div_ceil(self.threads()));
        draft.launch(self.groups())
    }

    fn reduce(&self) -> Option<Launch> {
        let mut draft = self.draft(wgsl!("matmul_reduce"), self.matmul.target.features.threads(256))?;
        draft.scratch("partials", "vec4<f32>", Mode::Read);
        draft
            .for_each(self.matmul.roles.x, self.matmul.row_tiles(self.rows()) * (self.rows() / self.matmul.sides() / 4))
    }
}
