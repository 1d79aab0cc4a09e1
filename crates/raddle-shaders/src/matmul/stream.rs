//! Matmuls for few tokens, which stream the weights from memory straight to dot products.

use raddle_ir::Mode;

use super::{MatMul, Routing};
use crate::draft::{Draft, MAX_ITERATIONS};
use crate::launch::{Launch, Lowered};
use crate::layout::{GROUP_ROWS, UNIT};
use crate::shader::wgsl;

/// The most tokens in a tile, with integers and with floats: a thread's registers hold the sums and two decoded units.
const MAX_INTEGER_TOKENS: u32 = 16;
const MAX_FLOAT_TOKENS: u32 = 8;

pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let tile = Tile::choose(matmul)?;
    let multiply = tile.multiply()?;
    if !tile.prepared {
        return Some(multiply.into());
    }
    let scratch_bytes = matmul.scratch(u64::from(matmul.tokens) * u64::from(matmul.units * matmul.staged()))?;
    Some(Lowered { scratch_bytes, launches: vec![tile.quantize()?, multiply] })
}

/// A workgroup of `matmul_stream.wgsl`, which explains the fields.
#[derive(Clone, Copy)]
struct Tile<'a> {
    matmul: &'a MatMul<'a>,
    /// An earlier launch stages the activations.
    prepared: bool,
    threads: u32,
    tokens: u32,
    row_lanes: u32,
    thread_rows: u32,
    run: u32,
    panel_steps: u32,
}

impl<'a> Tile<'a> {
    fn choose(matmul: &'a MatMul<'a>) -> Option<Self> {
        let (features, integers) = (matmul.target.features, matmul.takes_integers());
        let most_tokens = match matmul.routing {
            Routing::Dense if integers => MAX_INTEGER_TOKENS,
            Routing::Dense => MAX_FLOAT_TOKENS,
            _ => 1,
        };
        let tokens = matmul.tokens.min(most_tokens).next_power_of_two();
        // Two rows to a thread halve the reads of workgroup memory, and a gate needs one of each side.
        let thread_rows = tokens.min(2).max(matmul.sides());

        // A taller tile stages the activations less often, but every compute unit needs a tile. Where an earlier
        // launch has done most of the staging, many small tiles spread best.
        let (cores, tiles) = (features.cores(), |row_lanes: u32| matmul.tiles(row_lanes * thread_rows, tokens));
        let tallest = if matmul.tokens > tokens && tokens > 1 { 64 } else { 32 };
        let prepared = integers && (tokens > 2 || (tokens == 2 && tiles(tallest) > 3 * cores));
        let least = if prepared { [6 * cores; 2] } else { [cores, cores * 7 / 8] };
        let spreading = [tallest, 16].into_iter().zip(least).find(|&(row_lanes, least)| tiles(row_lanes) >= least);
        let row_lanes = spreading.map_or(GROUP_ROWS, |(row_lanes, _)| row_lanes);

        // As many loads under way as the registers that the sums leave will hold.
        let run = match (tokens, matmul.bits()) {
            (1, 4) if integers => 4,
            (1, ..=16) => 2,
            (_, 4) if integers => 2,
            _ => 1,
        };
        let run = run.min(1 << matmul.row_units().trailing_zeros());

        // The tiles of a compute unit share the threads that it runs at once. If there are far too many for that,
        // a single token's staging is best shared by a large workgroup.
        let share = if tokens > 1 { 768 } else { 1024 } / tiles(row_lanes).div_ceil(cores);
        let wanted: u32 = if share < 128 && tokens == 1 { 512 } else { 1 << share.clamp(128, 512).ilog2() };
        let most = features.threads(wanted.min(row_lanes * (matmul.units / run).next_power_of_two()));
        let fewest = row_lanes.max(tokens).max(features.lanes().unwrap_or(1));
        (fewest.ilog2()..=most.ilog2()).rev().find_map(|power| {
            let threads = 1 << power;
            Self { matmul, prepared, threads, tokens, row_lanes, thread_rows, run, panel_steps: 1 }.with_widest_panel()
        })
    }

    /// `None` if not even one step fits the workgroup memory.
    fn with_widest_panel(self) -> Option<Self> {
        let room = self.matmul.shared_bytes().checked_sub(4 * self.tokens * self.square_lanes())? / 16;
        // With several tokens, a wider panel would cost registers to fill.
        let wanted = if self.tokens > 1 { room.min(3 * self.threads) } else { room };
        let panels = self.panels().div_ceil((wanted / self.staged_vectors()).max(1));
        let tile = Self { panel_steps: self.panels().div_ceil(panels), ..self };
        // A step may count in both the loop over panels and the one over steps.
        (tile.panel_vectors() <= room && 2 * self.panels() <= MAX_ITERATIONS).then_some(tile)
    }

    /// How many threads stage one unit.
    fn team(&self) -> u32 {
        if self.matmul.target.features.lanes().is_some() { 2 } else { 1 }
    }

    /// How often the slices can be halved within a subgroup.
    fn folds(&self) -> u32 {
        (self.matmul.target.features.lanes().unwrap_or(1) / self.row_lanes).max(1).ilog2()
    }

    fn panel_units(&self) -> u32 {
        self.panel_steps * self.threads / self.row_lanes * self.run
    }

    fn panels(&self) -> u32 {
        self.matmul.units.div_ceil(self.panel_units())
    }

    /// The size of a panel of activations.
    fn staged_vectors(&self) -> u32 {
        self.tokens * self.panel_units() * self.matmul.staged()
    }

    /// The size of a thread's sums.
    fn sum_vectors(&self) -> u32 {
        (self.tokens * self.thread_rows).div_ceil(4)
    }

    /// The size of the workgroup memory that holds first the activations and then the sums.
    fn panel_vectors(&self) -> u32 {
        self.staged_vectors().max((self.threads >> self.folds()) * self.sum_vectors())
    }

    /// How many threads add up each token's squares.
    fn square_lanes(&self) -> u32 {
        (self.threads / self.tokens).min(16)
    }

    fn add_staging(&self, draft: &mut Draft<'_>) {
        self.matmul.add_staging(draft, self.team());
    }

    fn quantize(&self) -> Option<Launch> {
        let MatMul { target, units, roles, .. } = self.matmul;
        let mut draft = target.draft(wgsl!("quantize"), target.features.threads(64));
        self.matmul.add_prologue(&mut draft);
        self.matmul.add_sources(&mut draft);
        self.add_staging(&mut draft);
        draft.scratch("staged", "vec4<u32>", Mode::Write).set("UNIT", UNIT).set("UNITS", *units);
        draft.for_each(roles.x, units * self.team())
    }

    fn multiply(&self) -> Option<Launch> {
        let &Self { matmul, threads, tokens, row_lanes, thread_rows, .. } = self;
        let mut draft = matmul.target.draft(wgsl!("matmul_stream"), threads);

        self.matmul.add_prologue(&mut draft);
        matmul.add_sources(&mut draft);
        let fills = if self.prepared {
            draft.scratch("staged", "vec4<u32>", Mode::Read);
            self.staged_vectors()
        } else {
            self.add_staging(&mut draft);
            tokens * self.panel_units() * self.team()
        };
        draft.set("PREPARED", self.prepared).set("FILLS", fills.div_ceil(threads));
        draft.set("PANELS", self.panels()).set("PANEL_STEPS", self.panel_steps);
        draft.set("PANEL_VECTORS", self.panel_vectors()).set("SQUARE_LANES", self.square_lanes());
        draft.set("SQUARE_UNITS", self.panel_units().div_ceil(self.square_lanes()));

        matmul.add_weights(&mut draft, self.run)?;
        matmul.add_dots(&mut draft);
        draft.set("ROW_LANES", row_lanes).set("THREAD_ROWS", thread_rows).set("BATCH", tokens.min(4));

        if self.folds() > 0 {
            draft.subgroups();
        }
        draft.set("FOLDS", self.folds()).set("SUM_VECTORS", self.sum_vectors());
        draft.set("OUTPUT_ROUNDS", (self.sum_vectors() * row_lanes).div_ceil(threads));
        draft.set("VECTOR_RESULTS", (tokens * thread_rows).min(4) / matmul.sides());
        matmul.add_projection(&mut draft, row_lanes * thread_rows, tokens);
        draft.output("out", matmul.out).set("RESULTS", 1).set("GATE_RUN", row_lanes);
        draft.launch(matmul.tiles(row_lanes * thread_rows, tokens))
    }
}
