//! Attention with a token to each workgroup.

use raddle_ir::{DType, Mode};

use super::{Attention, MAX_SPLITS, Pool};
use crate::draft::MAX_ITERATIONS;
use crate::launch::Lowered;
use crate::shader::wgsl;

/// The most query heads in a workgroup. One that waits on memory gains from leaving registers for more workgroups.
/// With many tokens, or codes to decode, it is bound by arithmetic, and gains from decoding each key for more heads.
pub(super) const BATCH_HEADS_OF_MEMORY: u32 = 2;
const BATCH_HEADS_OF_ARITHMETIC: u32 = 5;

/// A split takes no more steps than this if more splits are allowed, so that one long sequence among short or absent
/// ones does not keep a single workgroup busy alone.
const LONG_SPLIT_STEPS: u32 = 128;

/// A merge costs as much as this many steps of a workgroup.
const MERGE_STEPS: u32 = 3;

impl Attention<'_> {
    pub(super) fn streamed(&self) -> Option<Lowered> {
        let Pool { target, roles } = self.pool;
        let (features, team) = (target.features, self.pool.team());
        let waits_on_memory = self.has_few_tokens() && roles.paging.dtype == DType::F16;
        let most_heads = if waits_on_memory { BATCH_HEADS_OF_MEMORY } else { BATCH_HEADS_OF_ARITHMETIC };
        let batches = self.group_heads.div_ceil(most_heads);
        let batch_heads = self.group_heads.div_ceil(batches);
        let groups = self.tokens * roles.paging.kv_heads * batches;
        // Where workgroups far outnumber the compute units, small ones fill the gaps that each other's waits leave.
        let most_threads = if waits_on_memory && groups <= 2 * features.cores() { 256 } else { 128 };
        // Few tokens need more positions under way in each workgroup; many would spend too long merging the teams.
        let teams = if self.has_few_tokens() { 32 } else { 8 };
        // For each head a thread's sums and its team's softmax; and the exchanges of a team without subgroups.
        let room = features.shared_bytes / (batch_heads * (32 + 8u32.div_ceil(team)) + 16);
        let threads = features.threads((teams * team).min(most_threads).max(team).min(1 << room.max(1).ilog2()));
        if threads < team || threads > room {
            return None;
        }

        let splits = self.splits_of_steps(groups, self.context.div_ceil(threads / team * 4))?;

        let stores = roles.stored.is_some() && self.tokens == 1;
        let mut draft =
            self.draft(wgsl!("attention_stream"), threads, if stores { Mode::Write } else { Mode::Read })?;
        draft.team(team).include(wgsl!("head_teams"));
        draft.set("BATCHES", batches).set("BATCH_HEADS", batch_heads);
        self.launch(draft, groups, splits, 0)
    }

    /// How many workgroups take the `steps` of a context in turn, where each split has `groups` of them.
    pub(super) fn splits_of_steps(&self, groups: u32, steps: u32) -> Option<u32> {
        // Two workgroups for each compute unit keep its memory busy.
        let long = if self.has_few_tokens() { steps.div_ceil(LONG_SPLIT_STEPS).min(4) } else { 1 };
        let wanted = long.max(2 * self.pool.target.features.cores() / groups);
        let splits = if steps <= MERGE_STEPS { 1 } else { wanted.clamp(1, steps.min(MAX_SPLITS)) };
        Some(splits.max(steps.div_ceil(MAX_ITERATIONS))).filter(|&splits| splits <= MAX_SPLITS)
    }
}
