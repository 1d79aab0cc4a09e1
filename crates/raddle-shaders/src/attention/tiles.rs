//! Attention with a tile of queries to each workgroup, on cooperative matrices or on plain floats.

use raddle_ir::Mode;

use super::{Attention, MAX_SPLITS, Pool};
use crate::draft::{Draft, MAX_ITERATIONS};
use crate::launch::Lowered;
use crate::shader::{Part, wgsl};

/// The most fragments across a head: a subgroup keeps a query and a sum in registers for each.
const MAX_HEAD_FRAGMENTS: u32 = 16;

/// The most octets of a head that a thread without fragments keeps the sums of, for four queries.
const MAX_OWN_OCTETS: u32 = 4;

/// The most workgroups among which the sequences of a tile are shared out.
const MAX_TURNS: u32 = 8;

/// Fewer positions than this do not pay for loading a tile's queries and storing its results. The tokens
/// before this position are finished by their first split, so a long context costs a short prompt next to nothing.
const SHORTEST_SPLIT: u32 = 512;

/// On matrix units, this many tokens for each sequence gain more from sharing its keys than they lose to a tile.
const SHARING_TOKENS: u32 = 8;

/// What a kernel makes of a tile.
#[derive(Clone, Copy)]
struct Tile {
    main: Part,
    threads: u32,
    queries: u32,
    /// The positions in a step, which divide a page.
    step: u32,
    /// The iterations of a step's loops, itself included.
    iterations: u32,
    shared_bytes: u32,
    /// How many workgroups keep a compute unit busy.
    occupancy: u32,
}

impl Attention<'_> {
    /// `None` if the device or the shape suits neither kernel.
    pub(super) fn tiled(&self) -> Option<Lowered> {
        if !self.pool.roles.paging.head_dim.is_multiple_of(8) {
            return None;
        }
        if self.has_few_tokens() {
            return (self.tokens / self.sequences >= SHARING_TOKENS).then(|| self.on_fragments())?;
        }
        self.on_fragments().or_else(|| [8, 4].into_iter().find_map(|bands| self.on_floats(bands)))
    }

    fn on_fragments(&self) -> Option<Lowered> {
        let (fragments, head_dim) = (self.pool.target.features.fragments()?, self.pool.roles.paging.head_dim);
        let head_fragments = head_dim / fragments.side;
        (head_dim.is_multiple_of(fragments.side) && head_fragments <= MAX_HEAD_FRAGMENTS).then_some(())?;
        let (step, subgroups) = (2 * fragments.side, 4);
        let (threads, queries) = (subgroups * fragments.lanes, subgroups * fragments.side);
        // Keys and values, scores and shares.
        let shared_bytes = 2 * step * (2 * head_dim + 16) + queries * (6 * step + 32);
        let tile = Tile {
            main: wgsl!("attention_fragments"),
            threads,
            queries,
            step,
            iterations: 1,
            shared_bytes,
            occupancy: 2,
        };
        self.launch_tiles(tile, |draft| {
            draft.fragments(fragments).team(threads / queries).set("HEAD_FRAGMENTS", head_fragments);
        })
    }

    fn on_floats(&self, bands: u32) -> Option<Lowered> {
        let octets = self.pool.roles.paging.head_dim / 8;
        let (across, step) = match octets {
            ..=16 => (8, 32),
            17..=32 => (16, 32),
            _ => (16, 16),
        };
        let own_octets = Some(octets.div_ceil(across)).filter(|&own| own <= MAX_OWN_OCTETS)?;
        let tile = Tile {
            main: wgsl!("attention_floats"),
            threads: bands * across,
            queries: bands * 4,
            step,
            iterations: 3 + octets + step / 2,
            // Queries, keys or values, shares and notes.
            shared_bytes: 16 * (bands * (4 * octets + 1) + step * (octets | 1) + bands * (step + 1 + across)),
            occupancy: 4,
        };
        self.launch_tiles(tile, |draft| {
            draft.set("ACROSS", across).set("OWN_KEYS", step / across).set("OWN_OCTETS", own_octets);
        })
    }

    fn launch_tiles(&self, tile: Tile, specialise: impl FnOnce(&mut Draft<'_>)) -> Option<Lowered> {
        let (Pool { target, roles }, Tile { threads, queries, step, .. }) = (self.pool, tile);
        let tile_tokens = queries.min((queries - 1) / self.group_heads + 2);
        let (tiles, turns) =
            ((self.tokens * self.group_heads).div_ceil(queries), self.sequences.min(tile_tokens).min(MAX_TURNS));
        let groups = tiles * roles.paging.kv_heads;
        let most_splits = (self.context / SHORTEST_SPLIT).clamp(1, MAX_SPLITS);
        let splits = (tile.occupancy * target.features.cores() / groups).clamp(1, most_splits);

        let passes = self.sequences.div_ceil(turns).min(tile_tokens);
        let iterations = (self.context / step / splits).saturating_mul(passes * tile.iterations);
        let fits = threads <= target.features.max_invocations
            && tile.shared_bytes + 24 * tile_tokens + 64 <= target.features.shared_bytes;
        (fits && (target.features.long_loops || iterations <= MAX_ITERATIONS)).then_some(())?;

        let mut draft = self.draft(tile.main, threads, Mode::Read)?;
        draft.include(wgsl!("attention_tiles")).set("QUERIES", queries).set("TILE_TOKENS", tile_tokens);
        draft.set("STEP", step).set("LOADS", (step * roles.paging.head_dim / 8).div_ceil(threads));
        draft.set("TILES", tiles).set("TURNS", turns);
        specialise(&mut draft);
        self.launch(draft, groups * turns, splits, SHORTEST_SPLIT)
    }
}
