//! Matmuls for few tokens, which stream the weights from memory straight to dot products.

use raddle_ir::Mode;

use super::{MatMul, Routing};
use crate::draft::MAX_ITERATIONS;
use crate::features::Features;
use crate::launch::{Launch, Lowered};
use crate::layout::{GROUP_ROWS, UNIT};
use crate::shader::wgsl;

/// The most tokens in a tile, with integers and with floats: a thread's registers hold the sums and two decoded units.
const MAX_INTEGER_TOKENS: u32 = 16;
const MAX_FLOAT_TOKENS: u32 = 8;

/// A compute unit loads and stages so many units in about the time of a launch.
const LAUNCH_UNITS: u32 = 512;

pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let tile = Tile::choose(matmul)?;
    let multiply = tile.multiply()?;
    if !tile.prepared {
        return Some(multiply.into());
    }
    let scratch_bytes = matmul.scratch(u64::from(matmul.tokens) * u64::from(matmul.units * matmul.staged()))?;
    Some(Lowered { scratch_bytes, launches: vec![tile.quantize()?, multiply] })
}

/// How the rows are spread over the compute units, given how many `tiles` a number of row lanes makes. A taller tile
/// stages the activations less often, but every compute unit needs its share.
#[derive(Clone, Copy)]
struct Spread {
    prepared: bool,
    row_lanes: u32,
    /// The most in a workgroup.
    threads: u32,
    /// The most units that a thread loads from a row at once.
    run: u32,
}

impl Spread {
    fn of_one(matmul: &MatMul<'_>, run: u32, tiles: impl Fn(u32) -> u32) -> Self {
        let cores = matmul.target.features.cores();
        // A tile that gathers must stage and weigh all of its token's slots.
        if let Routing::Gather(_) = matmul.routing
            && let Some(row_lanes) = [64, 32].into_iter().find(|&row_lanes| 2 * tiles(row_lanes) >= 3 * cores)
        {
            return Self { prepared: false, row_lanes, threads: 512, run };
        }
        let row_lanes = match tiles(32).div_ceil(cores) {
            rounds @ ..=2 if 6 * tiles(32) >= 5 * rounds * cores => 32,
            9.. if matmul.sides() == 1 => 32,
            _ if tiles(16) >= cores / 3 => 16,
            _ => GROUP_ROWS,
        };
        // A compute unit runs 1,024 threads at once. Its tiles share them, unless that leaves each a long way to go.
        let threads = match tiles(row_lanes).div_ceil(cores) {
            ..=1 => 1024,
            3..=4 if matmul.units > 256 => 1024,
            3..=4 if matmul.bits() < 8 => 256,
            _ => 512,
        };
        let spread = Self { prepared: false, row_lanes, threads, run };
        spread.fitted(matmul, tiles).unwrap_or(spread)
    }

    /// Tiles that are just tall enough for all of them to run from the start, where that is quicker.
    fn fitted(self, matmul: &MatMul<'_>, tiles: impl Fn(u32) -> u32) -> Option<Self> {
        let features = matmul.target.features;
        let least_for = |each: u32| (2..=14).map(|n| n * GROUP_ROWS).find(|&n| tiles(n) <= each * features.cores());
        let takes_steps = matmul.units / self.run * self.row_lanes > self.threads;
        let fitted = match (matmul.routing, matmul.sides()) {
            // With 33 to 40 rows for each compute unit, tiles of 16 would give some of them 48.
            (Routing::Dense, 1) => {
                Self { row_lanes: least_for(1).filter(|&least| least == 40)?, threads: 1024, ..self }
            }
            // A loop over long runs of both sides would leave no registers for a second workgroup. One over short runs
            // takes 72 for a thread, with which two of this size fit.
            (Routing::Dense, _) if self.run == 4 && takes_steps => {
                Self { row_lanes: least_for(2)?, threads: 448, run: 2, ..self }
            }
            _ => return None,
        };
        (fewest_threads(features, fitted.row_lanes, 1) <= features.threads(fitted.threads)).then_some(fitted)
    }

    fn of_several(matmul: &MatMul<'_>, tokens: u32, run: u32, tiles: impl Fn(u32) -> u32) -> Self {
        let (cores, tallest) = (matmul.target.features.cores(), if matmul.tokens > tokens { 64 } else { 32 });
        let tallest_with = |least: [u32; 2]| {
            let found = [tallest, 16].into_iter().zip(least).find(|&(row_lanes, least)| tiles(row_lanes) >= least);
            found.map_or(GROUP_ROWS, |(row_lanes, _)| row_lanes)
        };
        let tall = tallest_with([cores, cores * 7 / 8]);
        let inputs = matmul.units.saturating_mul(tokens * (1 + u32::from(matmul.roles.norm.is_some())));
        let prepared = matmul.takes_integers() && tiles(tall).div_ceil(cores).saturating_mul(inputs) > LAUNCH_UNITS;
        // Where an earlier launch has done most of the staging, many small tiles spread best.
        let row_lanes = if prepared { tallest_with([6 * cores; 2]) } else { tall };
        let share = 768 / tiles(row_lanes).div_ceil(cores);
        Self { prepared, row_lanes, threads: 1 << share.clamp(128, 512).ilog2(), run }
    }
}

/// A workgroup has whole slices, whole subgroups, and as many threads for each of its `tokens`, a power of two.
fn fewest_threads(features: &Features, row_lanes: u32, tokens: u32) -> u32 {
    row_lanes * (tokens.max(features.lanes().unwrap_or(1)) >> row_lanes.trailing_zeros()).max(1)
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
        // Where the rows alone would leave compute units idle, the tokens are shared out too.
        let token_tiles = (features.compute_units.unwrap_or(1) / matmul.row_tiles(32)).max(1);
        let tokens = matmul.tokens.div_ceil(token_tiles).min(most_tokens).next_power_of_two();
        // Two rows to a thread halve the reads of workgroup memory, and a gate needs one of each side.
        let thread_rows = tokens.min(2).max(matmul.sides());
        let tiles = |row_lanes: u32| matmul.tiles(row_lanes * thread_rows, tokens);

        // As many loads under way as the registers that the sums leave will hold.
        let run = match (tokens, matmul.bits(), matmul.sides()) {
            (..=2, ..=4, _) | (1, ..=6, 1) | (4, ..=4, 2) if integers => 4,
            (1, ..=16, _) => 2,
            (_, ..=4, _) | (4, ..=6, _) if integers => 2,
            _ => 1,
        };
        let run = run.min(1 << matmul.row_units().trailing_zeros());
        let Spread { prepared, row_lanes, threads: wanted, run } = match tokens {
            1 => Spread::of_one(matmul, run, tiles),
            _ => Spread::of_several(matmul, tokens, run, tiles),
        };

        let (runs, fewest) = (matmul.units / run, fewest_threads(features, row_lanes, tokens));
        let limits = std::iter::successors(Some(features.threads(wanted)), |most| Some(most / 2));
        limits.take_while(|&most| most >= fewest).find_map(|most| {
            // As few steps as can be, and none of them short.
            let steps = runs.div_ceil(most / fewest * fewest / row_lanes);
            let threads = (runs.div_ceil(steps) * row_lanes).next_multiple_of(fewest);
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
    fn sharers(&self) -> u32 {
        match self.matmul.target.features.lanes() {
            None => 1,
            Some(_) if self.prepared || 4 * self.tokens * self.panel_units() <= self.threads => 4,
            Some(_) => 2,
        }
    }

    /// How often the slices can be halved within a subgroup.
    fn folds(&self) -> u32 {
        let lanes = self.matmul.target.features.lanes().unwrap_or(1);
        if lanes.is_multiple_of(self.row_lanes) { (lanes / self.row_lanes).ilog2() } else { 0 }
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

    fn quantize(&self) -> Option<Launch> {
        let MatMul { target, units, roles, .. } = self.matmul;
        let mut draft = target.draft(wgsl!("quantize"), target.features.threads(64));
        self.matmul.add_prologue(&mut draft);
        self.matmul.add_sources(&mut draft);
        self.matmul.add_staging(&mut draft, self.sharers());
        draft.scratch("staged", "vec4<u32>", Mode::Write).set("UNIT", UNIT).set("UNITS", *units);
        draft.for_each(roles.x, units * self.sharers())
    }

    fn multiply(&self) -> Option<Launch> {
        let &Self { matmul, threads, tokens, row_lanes, thread_rows, .. } = self;
        let mut draft = matmul.target.draft(wgsl!("matmul_stream"), threads);

        self.matmul.add_prologue(&mut draft);
        matmul.add_sources(&mut draft);
        let items = if self.prepared {
            draft.scratch("staged", "vec4<u32>", Mode::Read);
            self.staged_vectors()
        } else {
            matmul.add_staging(&mut draft, self.sharers());
            tokens * self.panel_units() * self.sharers()
        };
        draft.set("PREPARED", self.prepared).set("FILLS", items.div_ceil(threads));
        draft.set("PANELS", self.panels()).set("PANEL_STEPS", self.panel_steps);
        draft.set("PANEL_VECTORS", self.panel_vectors()).set("SQUARE_LANES", self.square_lanes());
        draft.set("SQUARE_UNITS", self.panel_units().div_ceil(self.square_lanes()));

        matmul.add_weights(&mut draft, self.run)?;
        draft.set("WHOLE_TILES", false);
        matmul.add_dots(&mut draft);
        draft.set("ROW_LANES", row_lanes).set("THREAD_ROWS", thread_rows).set("BATCH", tokens.min(4));

        if self.folds() > 0 {
            draft.subgroups();
        }
        draft.set("FOLDS", self.folds()).set("SUM_VECTORS", self.sum_vectors());
        draft.set("OUTPUT_ROUNDS", (tokens * thread_rows / matmul.sides() * row_lanes).div_ceil(threads));
        matmul.add_projection(&mut draft, row_lanes * thread_rows, tokens);
        draft.output("out", matmul.out).set("RESULTS", 1).set("GATE_RUN", row_lanes);
        draft.launch(matmul.tiles(row_lanes * thread_rows, tokens))
    }
}
