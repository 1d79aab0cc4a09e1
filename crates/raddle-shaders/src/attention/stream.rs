//! Attention with a token to each workgroup.

use raddle_ir::Mode;

use super::{Attention, MAX_SPLITS, Pool};
use crate::draft::MAX_ITERATIONS;
use crate::launch::Lowered;
use crate::shader::wgsl;

/// The most query heads in a workgroup. Few tokens wait on memory, and gain from leaving registers for more
/// workgroups. Many are bound by arithmetic, and gain from decoding each key for as many heads as fit.
const BATCH_HEADS_OF_FEW: u32 = 3;
const BATCH_HEADS_OF_MANY: u32 = 5;

/// A split takes no more steps than this if more splits are allowed, so that one long sequence among short or absent
/// ones does not keep a single workgroup busy alone.
const LONG_SPLIT_STEPS: u32 = 128;

/// A merge costs as much as this many steps of a workgroup.
const MERGE_STEPS: u32 = 3;

impl Attention<'_> {
    pub(super) fn streamed(&self) -> Option<Lowered> {
        let Pool { target, roles } = self.pool;
        let (features, team) = (target.features, self.pool.team());
        let most_heads = if self.has_few_tokens() { BATCH_HEADS_OF_FEW } else { BATCH_HEADS_OF_MANY };
        let batches = self.group_heads.div_ceil(most_heads);
        let batch_heads = self.group_heads.div_ceil(batches);
        // Few tokens need more positions under way in each workgroup; many would spend too long merging the teams.
        let teams = if self.has_few_tokens() { 32 } else { 8 };
        // For each head a thread's sums and its team's softmax; and the exchanges of a team without subgroups.
        let room = features.shared_bytes / (batch_heads * (32 + 8u32.div_ceil(team)) + 16);
        let threads = features.threads((teams * team).min(256).max(team).min(1 << room.max(1).ilog2()));
        if threads < team || threads > room {
            return None;
        }

        let steps = self.context.div_ceil(threads / team * 4);
        let groups = self.tokens * roles.paging.kv_heads * batches;
        // Two workgroups for each compute unit keep its memory busy.
        let long = if self.has_few_tokens() { steps.div_ceil(LONG_SPLIT_STEPS).min(4) } else { 1 };
        let wanted = long.max(2 * features.cores() / groups);
        let splits = if steps <= MERGE_STEPS { 1 } else { wanted.clamp(1, steps.min(MAX_SPLITS)) };
        let splits = Some(splits.max(steps.div_ceil(MAX_ITERATIONS))).filter(|&splits| splits <= MAX_SPLITS)?;

        let stores = roles.stored.is_some() && self.tokens == 1;
        let mut draft =
            self.draft(wgsl!("attention_stream"), threads, if stores { Mode::Write } else { Mode::Read })?;
        draft.team(team).include(wgsl!("head_teams"));
        draft.set("BATCHES", batches).set("BATCH_HEADS", batch_heads);
        self.launch(draft, groups, splits, 0)
    }
}
