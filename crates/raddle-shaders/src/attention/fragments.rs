//! Attention's tiles on cooperative matrices, shaped by the width of a head and the number of tokens.

use super::Attention;
use super::tiles::Tile;
use crate::features::Fragments;
use crate::launch::Lowered;
use crate::shader::wgsl;

/// How the subgroups of `attention_fragments.wgsl` share a tile.
#[derive(Clone, Copy)]
struct Arrangement {
    /// The most fragments across a head that leave it enough registers.
    widest: u32,
    bands: u32,
    stack: u32,
    key_parts: u32,
    head_parts: u32,
    /// The fragments of keys in a step.
    step: u32,
}

const fn arrange(widest: u32, [bands, stack]: [u32; 2], [key_parts, head_parts]: [u32; 2], step: u32) -> Arrangement {
    Arrangement { widest, bands, stack, key_parts, head_parts, step }
}

// In each list, the first that fits is taken. The order is that of their speed on an H200.

/// For queries that fit one such tile. These wait on memory.
const SMALL: [Arrangement; 2] = [arrange(16, [1, 1], [1, 4], 2), arrange(8, [2, 1], [1, 2], 2)];

/// For so many queries that these tiles fill the device. They stage each key for twice as many.
const LARGE: [Arrangement; 2] = [arrange(4, [4, 2], [1, 1], 2), arrange(8, [4, 2], [2, 1], 2)];

const MEDIUM: [Arrangement; 8] = [
    arrange(4, [4, 1], [1, 1], 2),
    arrange(8, [2, 2], [2, 1], 2),
    arrange(8, [4, 1], [1, 1], 2),
    arrange(16, [4, 1], [2, 1], 2),
    arrange(16, [4, 1], [1, 2], 1),
    arrange(16, [4, 1], [1, 1], 1),
    arrange(32, [2, 1], [1, 4], 1),
    arrange(64, [1, 1], [1, 8], 1),
];

/// The subgroups that a compute unit has registers for.
const UNIT_SUBGROUPS: u32 = 8;

impl Attention<'_> {
    pub(super) fn on_fragments(&self) -> Option<Lowered> {
        let (features, paging) = (self.pool.target.features, self.pool.roles.paging);
        let fragments = features.fragments()?;
        paging.head_dim.is_multiple_of(fragments.side).then_some(())?;
        let (queries, rows) = (self.tokens * self.group_heads, |it: &Arrangement| it.bands * it.stack * fragments.side);
        let small = SMALL.iter().filter(|it| queries <= rows(it));
        let fills = |it: &&Arrangement| {
            let subgroups = u64::from(queries / rows(it) * paging.kv_heads) * u64::from(it.bands * it.key_parts);
            8 * subgroups >= 7 * u64::from(features.cores() * UNIT_SUBGROUPS)
        };
        let large = LARGE.iter().find(|it| paging.head_dim <= it.widest * fragments.side).filter(fills);
        small.chain(large).chain(&MEDIUM).find_map(|&arrangement| self.arranged(fragments, arrangement))
    }

    /// `None` if the arrangement does not suit the head or the device.
    fn arranged(&self, fragments: Fragments, arrangement: Arrangement) -> Option<Lowered> {
        let Arrangement { widest, bands, stack, key_parts, head_parts, step } = arrangement;
        let (Fragments { side, lanes }, head_dim) = (fragments, self.pool.roles.paging.head_dim);
        let (width, slices, step) = (head_dim / side, key_parts * head_parts, step * side);
        let (threads, queries) = (bands * slices * lanes, bands * stack * side);
        let (team, rounds) = (threads / queries, queries.div_ceil(2 * step));
        // The GPUs that also have wider subgroups keep each operand twice, and so have no registers for a stack.
        let has_one_size = self.pool.target.features.subgroups.is_some_and(|sizes| sizes.max == lanes);
        let has_registers = width <= widest && (stack == 1 || has_one_size);
        let divides = width.is_multiple_of(slices) && width.is_multiple_of(head_parts * rounds);
        (has_registers && divides && (1..=lanes).contains(&team)).then_some(())?;

        let keys_and_values = (2 * step * (2 * head_dim + 16)).max(queries * (2 * head_dim / rounds + 16));
        let scores_and_shares = queries * ((4 * head_parts + 2) * step + 32);
        let tile = Tile {
            main: wgsl!("attention_fragments"),
            threads,
            queries,
            step,
            iterations: 1,
            shared_bytes: keys_and_values + scores_and_shares,
            occupancy: (UNIT_SUBGROUPS / (bands * slices)).max(1),
        };
        self.launch_tiles(tile, |draft| {
            draft.fragments(fragments).team(team).set("HEAD_FRAGMENTS", width).set("STACK", stack);
            draft.set("SLICES", slices).set("KEY_PARTS", key_parts).set("HEAD_PARTS", head_parts);
            draft.set("OWN_QUADS", (step / 4).div_ceil(team)).set("ROUNDS", rounds);
        })
    }
}
