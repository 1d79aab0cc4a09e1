//! Attention with a tile of queries to each workgroup: how the work is shared out, and the tiles on plain floats.

use raddle_ir::Mode;

use super::{Attention, MAX_SPLITS, Pool};
use crate::draft::{Draft, MAX_ITERATIONS};
use crate::launch::Lowered;
use crate::shader::{Part, wgsl};

/// The most octets of a head that a thread without fragments keeps the sums of, for four queries.
const MAX_OWN_OCTETS: u32 = 4;

/// The most workgroups among which the sequences of a tile are shared out.
const MAX_TURNS: u32 = 8;

/// Fewer positions than this do not pay for loading a tile's queries and storing its results. The tokens
/// before this position are finished by their first split, so a long context costs a short prompt next to nothing.
const SHORTEST_SPLIT: u32 = 512;

/// Splits beyond those that fill the device can even out its last wave. Each costs scratch, and about this much time.
const MAX_EXTRA_SPLITS: u32 = 3;
const SPLIT_COST_PERCENT: u32 = 5;

/// The same for up to so many tokens, which have little to load and store, and would leave most of a device idle.
const SHORTEST_SPLIT_OF_SHORT_STEP: u32 = 128;
const SHORT_STEP_TOKENS: u32 = 64;

/// On matrix units, this many tokens for each sequence gain more from sharing its keys than they lose to a tile.
const SHARING_TOKENS: u32 = 4;

/// What a kernel makes of a tile.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub main: Part,
    pub threads: u32,
    pub queries: u32,
    /// The positions in a step, which divide a page.
    pub step: u32,
    /// The iterations of a step's loops, itself included.
    pub iterations: u32,
    pub shared_bytes: u32,
    /// How many workgroups keep a compute unit busy.
    pub occupancy: u32,
}

/// The splits with which `groups` equal workgroups finish soonest, where there are `places` for them at a time.
fn splits_for(groups: u32, places: u32, most: u32) -> u32 {
    let fewest = (places / groups).clamp(1, most);
    let time = |splits: u32| {
        let waves = u64::from(groups * splits).div_ceil(places.into());
        waves * 1000 / u64::from(splits) * u64::from(100 + SPLIT_COST_PERCENT * (splits - fewest))
    };
    (fewest..=most.min(fewest + MAX_EXTRA_SPLITS)).min_by_key(|&splits| time(splits)).unwrap_or(fewest)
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

    pub(super) fn launch_tiles(&self, tile: Tile, specialise: impl FnOnce(&mut Draft<'_>)) -> Option<Lowered> {
        let (Pool { target, roles }, Tile { threads, queries, step, .. }) = (self.pool, tile);
        let tile_tokens = queries.min((queries - 1) / self.group_heads + 2);
        let (tiles, turns) =
            ((self.tokens * self.group_heads).div_ceil(queries), self.sequences.min(tile_tokens).min(MAX_TURNS));
        let groups = tiles * roles.paging.kv_heads;
        let shortest = if self.tokens <= SHORT_STEP_TOKENS { SHORTEST_SPLIT_OF_SHORT_STEP } else { SHORTEST_SPLIT };
        let most_splits = (self.context / shortest).clamp(1, MAX_SPLITS);
        let splits = splits_for(groups, tile.occupancy * target.features.cores(), most_splits);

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
        self.launch(draft, groups * turns, splits, shortest)
    }
}
