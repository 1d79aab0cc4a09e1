//! Attention with a token to each workgroup, on cooperative matrices.

use raddle_ir::{DType, Mode};

use super::stream::BATCH_HEADS_OF_MEMORY;
use super::{Attention, FEW_TOKENS, Pool};
use crate::features::Fragments;
use crate::launch::Lowered;
use crate::shader::wgsl;

/// A wider head leaves too few registers for a block of keys and one of values.
const WIDEST_HEAD: u32 = 128;

/// On an H200, larger workgroups and smaller ones are both slower.
const SUBGROUPS: u32 = 4;

impl Attention<'_> {
    /// `None` if the device or the shape does not suit the kernel, or if streaming reads each key once as it lies.
    pub(super) fn in_blocks(&self) -> Option<Lowered> {
        let Pool { target, roles } = self.pool;
        let (features, team, paging) = (target.features, self.pool.team(), roles.paging);
        let (fragments @ Fragments { side, lanes }, head_dim) = (features.fragments()?, paging.head_dim);
        let pays = self.group_heads > BATCH_HEADS_OF_MEMORY || paging.dtype != DType::F16;
        let suits = head_dim <= WIDEST_HEAD && head_dim.is_multiple_of(side) && (team..=side * team).contains(&lanes);
        (self.has_few_tokens() && pays && suits).then_some(())?;

        // In the softmax, a lane has a quad of one head's scores.
        let batches = self.group_heads.div_ceil(4 * lanes / side);
        let batch_heads = self.group_heads.div_ceil(batches);
        let (rows, width) = (batch_heads.next_power_of_two(), head_dim / side);
        let parts = (side / rows).min(1 << width.trailing_zeros());

        let (halves, shares) = (side * (2 * head_dim + 16), side * (2 * side + 16));
        let subgroup_bytes = halves + side * (4 * head_dim / parts + 16) + shares + 16 * rows;
        let room = features.shared_bytes.checked_sub(halves + shares + 16)? / subgroup_bytes;
        let subgroups = Some(SUBGROUPS.min(room).min(features.max_invocations / lanes)).filter(|&count| count > 0)?;
        let (threads, step, groups) = (subgroups * lanes, subgroups * side, self.tokens * paging.kv_heads * batches);
        let splits = self.splits_of_steps(groups, self.context.div_ceil(step))?;

        let stores = roles.stored.is_some() && self.tokens <= FEW_TOKENS.min(lanes).min(step);
        let mut draft =
            self.draft(wgsl!("attention_blocks"), threads, if stores { Mode::Write } else { Mode::Read })?;
        draft.fragments(fragments).team(team).include(wgsl!("head_teams")).set("SUBGROUPS", subgroups);
        draft.set("BATCHES", batches).set("BATCH_HEADS", batch_heads).set("BATCH_ROWS", rows);
        draft.set("PARTS", parts).set("PART_FRAGMENTS", width / parts).set("LOADS", side * team / lanes);
        draft.set("QUERY_ROUNDS", (rows * team).div_ceil(threads));
        draft.set("TOKEN_ROUNDS", (self.tokens * team).div_ceil(threads));
        self.launch(draft, groups, splits, 0)
    }
}
