//! Writing to a KV pool and attending to it.

use raddle_ir::{AttentionOutput, Mode, NO_KEYS, PAGE_TOKENS, Paging};

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::{Launch, Lowered};
use crate::shader::{Part, wgsl};

/// Up to this many tokens, tiles of queries would leave most of a device idle.
const FEW_TOKENS: u32 = 16;

/// Up to this many tokens, a step that may have a sequence for each is taken to, so its tokens share no keys.
const FEW_SEQUENCES: u32 = 64;

/// The most query heads in a streaming workgroup. Few tokens wait on memory, and gain from leaving registers for more
/// workgroups. Many are bound by arithmetic, and gain from decoding each key for as many heads as fit.
const BATCH_HEADS_OF_FEW: u32 = 3;
const BATCH_HEADS_OF_MANY: u32 = 5;

/// A split takes no more steps than this if more splits are allowed, so that one long sequence among short or absent
/// ones does not keep a single workgroup busy alone.
const LONG_SPLIT_STEPS: u32 = 128;

/// The most fragments across a head: a subgroup keeps a query and a sum in registers for each.
const MAX_HEAD_FRAGMENTS: u32 = 16;

/// The most partial results that a thread of the merge keeps in registers.
const MAX_SPLITS: u32 = 64;

/// A merge costs as much as this many steps of a workgroup.
const MERGE_STEPS: u32 = 3;

/// The positions of an attention's operands.
const QUERIES: usize = 0;
const POOL: usize = 1;
const PAGES: usize = 2;

/// Adds `pool.wgsl` and the page table at `pages`, which the sequences and the positions follow. `None` for heads of
/// odd width, in which two tokens would write the same word.
fn paged(draft: &mut Draft<'_>, paging: &Paging, pages: usize) -> Option<()> {
    draft.include(wgsl!("pool")).operand("pages", pages, "u32");
    draft.operand("sequences", pages + 1, "u32").operand("positions", pages + 2, "u32");
    draft.set("PAGE_TOKENS", PAGE_TOKENS).set("FIRST_PAGE", paging.first_page);
    draft.set("KV_HEADS", paging.kv_heads).set("HEAD_DIM", paging.head_dim);
    paging.head_dim.is_multiple_of(2).then_some(())
}

pub(crate) fn kv_write(target: Target<'_>, paging: &Paging) -> Option<Lowered> {
    let mut draft = target.draft(wgsl!("kv_write"), target.features.threads(128));
    draft.operand("pool", 0, "u32").input("keys", 1).input("values", 2);
    paged(&mut draft, paging, 3)?;
    draft.for_each(1, paging.token_cols() / 2).map(Lowered::from)
}

pub(crate) fn lower(target: Target<'_>, paging: &Paging, scale: f32, output: AttentionOutput) -> Option<Lowered> {
    let attention = Attention {
        target,
        paging,
        scale,
        output,
        tokens: target.rows(QUERIES),
        group_heads: target.cols(QUERIES) / paging.token_cols(),
        // Half the range, so that a position can run some steps past the end.
        context: target.cols(PAGES).checked_mul(2 * PAGE_TOKENS)? / 2,
    };
    attention.on_fragments().map(Lowered::from).or_else(|| attention.streamed())
}

pub(crate) fn merge_operands(target: Target<'_>, head_dim: u32) -> Option<Lowered> {
    let mut draft = target.draft(wgsl!("attention_merge"), target.features.threads(128));
    draft.input("a", 0).input("b", 1).set("OF_SPLITS", false).set("PARTS", 2);
    merge(draft, target.cols(0) / (head_dim + 1), head_dim, AttentionOutput::Partial).map(Lowered::from)
}

fn merge(mut draft: Draft<'_>, heads: u32, head_dim: u32, output: AttentionOutput) -> Option<Launch> {
    draft.result().set("HEADS", heads).set("HEAD_DIM", head_dim);
    draft.set("NO_KEYS", NO_KEYS).set("PARTIAL", output == AttentionOutput::Partial);
    draft.for_each(0, heads * head_dim)
}

struct Attention<'a> {
    target: Target<'a>,
    paging: &'a Paging,
    scale: f32,
    output: AttentionOutput,
    tokens: u32,
    /// Query heads to each KV head.
    group_heads: u32,
    /// The most positions in a sequence.
    context: u32,
}

impl Attention<'_> {
    fn draft(&self, main: Part, threads: u32, output: AttentionOutput) -> Option<Draft<'_>> {
        let mut draft = self.target.draft(main, threads);
        draft.include(wgsl!("attention")).input("queries", QUERIES).operand("pool", POOL, "vec4<u32>");
        draft.set("GROUP_HEADS", self.group_heads).set("WHOLE_OCTETS", self.paging.head_dim.is_multiple_of(8));
        draft.set("SCALE", self.scale).set("NO_KEYS", NO_KEYS).set("PARTIAL", output == AttentionOutput::Partial);
        paged(&mut draft, self.paging, PAGES)?;
        Some(draft)
    }

    fn has_few_tokens(&self) -> bool {
        self.tokens <= self.target.rows(PAGES).clamp(FEW_TOKENS, FEW_SEQUENCES)
    }

    fn result(&self, draft: &mut Draft<'_>) {
        match self.output {
            AttentionOutput::Whole => draft.result_in_quads([self.paging.head_dim].into_iter()),
            AttentionOutput::Partial => draft.result(),
        };
    }

    /// `None` if the device or the shape does not suit `attention_fragments.wgsl`.
    fn on_fragments(&self) -> Option<Launch> {
        let (features, &Paging { kv_heads, head_dim, .. }) = (self.target.features, self.paging);
        let fragments = features.fragments()?;
        let (step, subgroups) = (2 * fragments.side, 4);
        let (threads, queries) = (subgroups * fragments.lanes, subgroups * fragments.side);
        let tile_tokens = queries.min((queries - 1) / self.group_heads + 2);
        let turns = self.target.rows(PAGES).min(tile_tokens).min(8);
        // Keys and values, scores, shares, and what is known of the tokens.
        let shared_bytes = 2 * step * (2 * head_dim + 16) + queries * (6 * step + 32) + 12 * tile_tokens + 64;
        let iterations = (self.context / step).saturating_mul(self.target.rows(PAGES).min(tile_tokens).div_ceil(turns));
        let head_fragments = head_dim / fragments.side;
        let suits =
            !self.has_few_tokens() && head_dim.is_multiple_of(fragments.side) && head_fragments <= MAX_HEAD_FRAGMENTS;
        let fits = threads <= features.max_invocations && shared_bytes <= features.shared_bytes;
        if !suits || !fits || iterations > MAX_ITERATIONS {
            return None;
        }

        let tiles = (self.tokens * self.group_heads).div_ceil(queries);
        let mut draft = self.draft(wgsl!("attention_fragments"), threads, self.output)?;
        self.result(&mut draft);
        draft.fragments(fragments).team(threads / queries).set("HEAD_FRAGMENTS", head_fragments);
        draft.set("STEP", step).set("LOADS", (step * head_dim / 8).div_ceil(threads));
        draft.set("TILE_TOKENS", tile_tokens).set("TILES", tiles).set("TURNS", turns);
        draft.launch(tiles * kv_heads * turns)
    }

    fn streamed(&self) -> Option<Lowered> {
        let (features, &Paging { kv_heads, head_dim, .. }) = (self.target.features, self.paging);
        let most_heads = if self.has_few_tokens() { BATCH_HEADS_OF_FEW } else { BATCH_HEADS_OF_MANY };
        let batches = self.group_heads.div_ceil(most_heads);
        let batch_heads = self.group_heads.div_ceil(batches);
        let team = head_dim.div_ceil(8).next_power_of_two();
        // Few tokens need more positions under way in each workgroup; many would spend too long merging the teams.
        let teams = if self.has_few_tokens() { 32 } else { 8 };
        // For each head a thread's sums and its team's softmax; and the exchanges of a team without subgroups.
        let room = features.shared_bytes / (batch_heads * (32 + 8u32.div_ceil(team)) + 16);
        let threads = features.threads((teams * team).min(256).max(team).min(1 << room.max(1).ilog2()));
        if threads < team || threads > room {
            return None;
        }

        let steps = self.context.div_ceil(threads / team * 4);
        let groups = self.tokens * kv_heads * batches;
        // Two workgroups for each compute unit keep its memory busy.
        let long = if self.has_few_tokens() { steps.div_ceil(LONG_SPLIT_STEPS).min(4) } else { 1 };
        let wanted = long.max(2 * features.cores() / groups);
        let splits = if steps <= MERGE_STEPS { 1 } else { wanted.clamp(1, steps.min(MAX_SPLITS)) };
        let splits = Some(splits.max(steps.div_ceil(MAX_ITERATIONS))).filter(|&splits| splits <= MAX_SPLITS)?;

        let output = if splits == 1 { self.output } else { AttentionOutput::Partial };
        let mut draft = self.draft(wgsl!("attention_stream"), threads, output)?;
        draft.team(team).set("BATCHES", batches).set("BATCH_HEADS", batch_heads).set("SPLITS", splits);
        if splits == 1 {
            self.result(&mut draft);
            return draft.launch(groups).map(Lowered::from);
        }
        let heads = kv_heads * self.group_heads;
        let partial_cols = heads * (head_dim + 1);
        draft.scratch("out", "f32", Mode::Write).describe("out", "OUTPUT", true).describe("out", "ALIGNED", false);
        draft.describe("out", "COLS", partial_cols);
        let mut merging = self.target.draft(wgsl!("attention_merge"), features.threads(64));
        merging.scratch("splits", "f32", Mode::Read).set("OF_SPLITS", true).set("PARTS", splits);
        Some(Lowered {
            scratch_bytes: Target::scratch((u64::from(self.tokens * splits) * u64::from(partial_cols)).div_ceil(4))?,
            launches: vec![draft.launch(groups * splits)?, merge(merging, heads, head_dim, self.output)?],
        })
    }
}
