//! The tile of `matmul_slices.wgsl`, for up to a fragment of tokens: its choice, and what its shader is told.

use super::tiles::{Engine, Tile};
use super::{MatMul, Routing};
use crate::draft::Draft;
use crate::elements;
use crate::features::Fragments;
use crate::shader::wgsl;

/// The subgroups that a compute unit runs at once, with 128 registers for each thread.
const RESIDENT_SUBGROUPS: u32 = 16;

impl<'a> Tile<'a> {
    /// Slices for batches of half a fragment of tokens or a whole one, whichever first holds `tokens`.
    pub(super) fn of_slices(matmul: &'a MatMul<'a>, fragments: Fragments, tokens: u32) -> Option<Self> {
        let (cores, side) = (matmul.target.features.cores(), fragments.side);
        let (engine, token_parts) = (Engine::Slices(fragments, 1), tokens.min(side).div_ceil(side / 2));
        let least = Self { matmul, engine, row_workers: 1, token_workers: 1, row_parts: 0, token_parts, splits: 1 };
        // From two fragments of rows down to one. Loading a tile's tokens costs about as much as eight rows more.
        let tiles = (side / 8..=side / 4).rev().map(|row_parts| Self { row_parts, ..least }).filter(Self::suits);
        let tile = tiles.min_by_key(|tile| u64::from(tile.groups().div_ceil(cores)) * u64::from(tile.row_parts + 1))?;
        let is_dense = matches!(matmul.routing, Routing::Dense);
        let most = match tile.groups().div_ceil(cores) {
            own @ ..=4 => RESIDENT_SUBGROUPS / own,
            // Floats wait only on memory, which is busiest if all tiles run from the start.
            own @ ..=8 if is_dense && !matmul.has_codes() => RESIDENT_SUBGROUPS / own,
            _ if is_dense => 4,
            _ => (tile.loads() / 8).clamp(2, 4),
        };
        // As few slices as take no more rounds.
        let with = |most| Engine::Slices(fragments, tile.loads().div_ceil(tile.loads().div_ceil(most)));
        (1..=most).rev().map(|most| Self { engine: with(most), ..tile }).find(Self::suits)
    }

    /// Whether its shader converts `x` itself. Decoding codes leaves no time for that.
    pub(super) fn takes_raw_tokens(&self) -> bool {
        let is_dense = matches!(self.matmul.routing, Routing::Dense);
        matches!(self.engine, Engine::Slices(..)) && self.token_parts == 1 && is_dense && !self.matmul.has_codes()
    }

    /// The workgroup memory for the sums, the squares of raw tokens, and the making of matrices.
    pub(super) fn slice_bytes(&self, Fragments { side, .. }: Fragments, slices: u32) -> u32 {
        let pitch = 4 * self.rows().next_multiple_of(side) + 16;
        slices * (side * pitch + 4 * self.tokens()) + elements::THREAD_BYTES * self.threads()
    }

    pub(super) fn add_slices(&self, draft: &mut Draft<'_>, slices: u32) {
        let matmul = self.matmul;
        draft.include(if self.takes_raw_tokens() { wgsl!("raw_tokens") } else { wgsl!("staged_tokens") });
        draft.set("SLICES", slices).set("ROUNDS", self.loads().div_ceil(slices));
        draft.set("OUTPUT_ROUNDS", (self.rows() / matmul.sides() / 4 * self.tokens()).div_ceil(self.threads()));
        // A second load needs registers, which wide codes and the loops of several segments use up. The many short
        // tiles of experts hide each other's loads.
        let has_registers = matmul.bits() <= 6 && matmul.roles.segments.len() == matmul.sides() as usize;
        draft.set("AHEAD", has_registers && matches!(matmul.routing, Routing::Dense));
    }
}
