//! How a matmul is cut into workgroups, from its shape and the device's properties.

use crate::features::{Features, Fragments};
use crate::layout::{GROUP_ROWS, UNIT};

/// Up to this many tokens, reading the weights takes longer than dot products with them, or not much less.
const FEW_TOKENS: u32 = 16;

/// The widest row that `to_halves` keeps in registers without spilling much.
const MAX_FRAGMENT_UNITS: u32 = 2048;

/// What decides a matmul's tiling.
pub(crate) struct Problem {
    /// The most tokens.
    pub tokens: u32,
    /// The rows of all segments.
    pub rows: u32,
    /// Units in a padded row.
    pub units: u32,
    /// Bits in the widest segment's elements. Block formats have at most 8.
    pub bits: u32,
    pub gated: bool,
}

/// What dot products multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// Codes by activations rounded to 8 bits.
    Integer,
    Float,
}

impl Arithmetic {
    /// The size of a staged unit of activations, with its summary.
    pub fn staged_vectors(self) -> u32 {
        match self {
            Self::Integer => UNIT / 16 + 1,
            Self::Float => UNIT / 4 + 1,
        }
    }
}

/// A workgroup of `matmul_dot.wgsl`, which explains the fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DotTile {
    pub arithmetic: Arithmetic,
    /// An earlier launch stages the activations.
    pub prepared: bool,
    pub threads: u32,
    pub tokens: u32,
    pub row_lanes: u32,
    pub thread_rows: u32,
    pub run: u32,
    pub panel_steps: u32,
    /// Halvings of the slices within a subgroup.
    pub folds: u32,
}

impl DotTile {
    pub fn choose(features: &Features, problem: &Problem) -> Option<Self> {
        let arithmetic = if features.int8_dot && problem.bits <= 8 { Arithmetic::Integer } else { Arithmetic::Float };
        let most_tokens = if arithmetic == Arithmetic::Integer { FEW_TOKENS } else { FEW_TOKENS / 2 };
        let tokens = problem.tokens.next_power_of_two().min(most_tokens);
        // Two rows to a thread halve the reads of workgroup memory, and a gate needs both of its own.
        let thread_rows = if tokens > 1 || problem.gated { 2 } else { 1 };

        // A taller tile stages the activations less often, but there must be a tile for nearly every compute unit.
        let tiles = |rows: u32| problem.rows.div_ceil(rows).saturating_mul(problem.tokens.div_ceil(tokens));
        let tallest = if problem.tokens > tokens { 64 } else { 32 };
        let mut row_lanes = tallest;
        while row_lanes > GROUP_ROWS && tiles(row_lanes * thread_rows) < features.units() * 7 / 8 {
            row_lanes /= 2;
        }

        // About 64 bytes of weights in flight for each thread.
        let deepest = (16 / problem.bits.next_power_of_two() / thread_rows).max(1);
        let run = if arithmetic == Arithmetic::Float && tokens > 1 { 1 } else { deepest };
        let run = run.min(1 << problem.units.trailing_zeros());

        // Few tiles need many slices to keep the device busy.
        let busy = (features.units() * 512).div_ceil(tiles(row_lanes * thread_rows));
        let useful = row_lanes * (problem.units / run).next_power_of_two();
        let mut threads = features.threads(busy.next_power_of_two().clamp(128, 512).min(useful));
        let prepared = arithmetic == Arithmetic::Integer && tokens > 2;
        let lanes = features.lanes().unwrap_or(1);
        while threads >= row_lanes.max(lanes).max(tokens) {
            let folds = (lanes / row_lanes).max(1).ilog2();
            let tile =
                Self { arithmetic, prepared, threads, tokens, row_lanes, thread_rows, run, panel_steps: 1, folds };
            if let Some(tile) = tile.with_widest_panel(features, problem) {
                return Some(tile);
            }
            threads /= 2;
        }
        None
    }

    fn with_widest_panel(self, features: &Features, problem: &Problem) -> Option<Self> {
        let steps = problem.units.div_ceil(self.step_units());
        // Copies go through registers, and a small panel leaves room for more workgroups.
        let room = (features.shared_bytes - 4 * self.tokens * self.square_lanes()) / 16;
        let wanted = if self.tokens > 1 { room.min(6 * self.threads) } else { room };
        let widest = (wanted / self.staged_vectors()).max(1);
        let tile = Self { panel_steps: steps.div_ceil(steps.div_ceil(widest)), ..self };
        (tile.panel_vectors() <= room).then_some(tile)
    }

    pub fn step_units(&self) -> u32 {
        self.threads / self.row_lanes * self.run
    }

    /// The size of a panel of activations.
    pub fn staged_vectors(&self) -> u32 {
        self.tokens * self.panel_steps * self.step_units() * self.arithmetic.staged_vectors()
    }

    /// The size of a thread's sums.
    pub fn sum_vectors(&self) -> u32 {
        (self.tokens * self.thread_rows).div_ceil(4)
    }

    /// The size of the workgroup memory that holds first the activations and then the sums.
    pub fn panel_vectors(&self) -> u32 {
        self.staged_vectors().max((self.threads >> self.folds) * self.sum_vectors())
    }

    /// How many threads add up each token's squares.
    pub fn square_lanes(&self) -> u32 {
        (self.threads / self.tokens).min(16)
    }

    /// A bound on the loop iterations of a thread in one step: its own, the staging and the squares.
    pub fn step_iterations(&self) -> u32 {
        let staging = (2 * self.tokens * self.step_units()).div_ceil(self.threads);
        3 + staging + self.step_units().div_ceil(self.square_lanes())
    }
}

/// A workgroup of `matmul_fragments.wgsl`, which explains the fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FragmentTile {
    pub fragments: Fragments,
    pub row_subgroups: u32,
    pub token_subgroups: u32,
    pub row_fragments: u32,
    pub token_fragments: u32,
    pub step_units: u32,
    pub buffers: u32,
}

impl FragmentTile {
    /// `None` if dot products are the better way, or the only one. `F32` weights would lose precision as halves.
    pub fn choose(features: &Features, problem: &Problem) -> Option<Self> {
        let fragments = features.fragments()?;
        if problem.tokens <= FEW_TOKENS || problem.bits > 16 || problem.units > MAX_FRAGMENT_UNITS {
            return None;
        }
        // From the largest tile down: subgroups along rows and tokens, then each one's fragments along both.
        const SHAPES: [[u32; 4]; 4] = [[2, 4, 4, 2], [2, 2, 4, 2], [2, 2, 2, 2], [2, 2, 2, 1]];
        let tiles = SHAPES.map(|[row_subgroups, token_subgroups, row_fragments, token_fragments]| Self {
            fragments,
            row_subgroups,
            token_subgroups,
            row_fragments,
            token_fragments,
            step_units: 2,
            buffers: 1,
        });
        let mut fitting = tiles
            .into_iter()
            .filter(|tile| tile.threads() <= features.max_invocations && tile.shared_bytes() <= features.shared_bytes);
        let fills = |tile: &Self| {
            let groups = problem.rows.div_ceil(tile.rows()).saturating_mul(problem.tokens.div_ceil(tile.tokens()));
            tile.tokens() < 2 * problem.tokens && groups >= features.units() * 7 / 8
        };
        fitting.clone().find(fills).or_else(|| fitting.next_back())
    }

    pub fn threads(&self) -> u32 {
        self.row_subgroups * self.token_subgroups * self.fragments.lanes
    }

    pub fn rows(&self) -> u32 {
        self.row_subgroups * self.row_fragments * self.fragments.side
    }

    pub fn tokens(&self) -> u32 {
        self.token_subgroups * self.token_fragments * self.fragments.side
    }

    fn shared_bytes(&self) -> u32 {
        let spilled = self.row_subgroups * self.token_subgroups * self.fragments.side.pow(2) * 4;
        self.buffers * (self.rows() + self.tokens()) * (self.step_units * UNIT * 2 + 16) + spilled
    }
}
