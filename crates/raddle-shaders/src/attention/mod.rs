//! Writing to a KV pool and attending to it.
//!
//! A few tokens [`stream`] their keys, or take them in [`blocks`] to cooperative matrices. More share them in
//! [`tiles`], on such matrices where there are any ([`fragments`]). Each may split the context over workgroups, whose
//! results a further launch merges. A token may need what another workgroup stores, so keys and values are stored by an
//! earlier launch, unless they are so few that each workgroup can make those that it needs.

mod blocks;
mod fragments;
mod stream;
mod tiles;

use raddle_ir::{Attending, AttentionOutput, DType, Heads, Mode, NO_KEYS, PAGE_TOKENS, Paged, Pairing, Rows};

use crate::draft::{Draft, Target};
use crate::launch::{Binding, Launch, Lowered};
use crate::shader::{Part, wgsl};

/// Up to this many tokens, tiles of queries would leave most of a device idle.
const FEW_TOKENS: u32 = 16;

/// A page table of a fixed size, as rings have, says nothing about a step. Past this many tokens, it is a prompt's.
const MOST_SINGLE_TOKENS: u32 = 64;

/// The most workgroups that share a context.
const MAX_SPLITS: u32 = 128;

/// The partial results for each thread of a merge, if there are threads enough.
const MERGE_BUNCH: u32 = 4;

/// The most that it loads at once.
const MAX_MERGE_BUNCH: u32 = 16;

pub(crate) fn lower(target: Target<'_>, roles: &Paged) -> Option<Lowered> {
    let pool = Pool { target, roles };
    let Some(attending) = roles.attending else { return pool.store().map(Lowered::from) };
    // Half the range, so that a position can run some steps past the end.
    let positions = target.cols(roles.pages).checked_mul(2 * PAGE_TOKENS)? / 2;
    let attention = Attention {
        pool,
        attending,
        tokens: target.rows(attending.queries.x),
        sequences: target.rows(roles.pages),
        group_heads: target.cols(attending.queries.x) / roles.paging.token_cols(),
        context: roles.paging.window.map_or(positions, |window| window.min(positions)),
    };
    let mut lowered = attention.tiled().or_else(|| attention.in_blocks()).or_else(|| attention.streamed())?;
    let has_stored = lowered.launches[0].bindings.contains(&Binding::Operand(roles.pool, Mode::Write));
    if roles.stored.is_some() && !has_stored {
        lowered.launches.insert(0, pool.store()?);
    }
    Some(lowered)
}

pub(crate) fn merge_operands(target: Target<'_>, head_dim: u32) -> Option<Lowered> {
    let mut draft = target.draft(wgsl!("attention_merge"), target.features.threads(128));
    draft.input("a", 0).input("b", 1).set("OF_SPLITS", false).set("UNSPLIT", 0);
    merge(draft, 2, target.cols(0) / (head_dim + 1), head_dim, AttentionOutput::Partial).map(Lowered::from)
}

/// Binds the result, which is written in quads unless it has log-sum-exps.
fn bind_result(draft: &mut Draft<'_>, head_dim: u32, output: AttentionOutput) {
    match output {
        AttentionOutput::Whole => draft.result_in_quads([head_dim].into_iter()),
        AttentionOutput::Partial => draft.result(),
    };
    draft.set("PARTIAL", output == AttentionOutput::Partial);
}

fn merge(mut draft: Draft<'_>, parts: u32, heads: u32, head_dim: u32, output: AttentionOutput) -> Option<Launch> {
    let target = draft.target();
    // A few tokens need every thread that they can get, and all their loads under way at once.
    let most_threads = if target.rows(0) > FEW_TOKENS { 1 } else { target.features.lanes().unwrap_or(1) };
    let team = parts.div_ceil(MERGE_BUNCH).next_power_of_two().min(most_threads);
    let bunch = parts.div_ceil(team).min(MAX_MERGE_BUNCH);
    bind_result(&mut draft, head_dim, output);
    draft.team(team).set("HEADS", heads).set("HEAD_DIM", head_dim).set("NO_KEYS", NO_KEYS);
    draft.set("PARTS", parts).set("BUNCH", bunch).set("BUNCHES", parts.div_ceil(team * bunch));
    draft.for_each(0, heads * head_dim.div_ceil(4) * team)
}

/// An op on a KV pool.
#[derive(Clone, Copy)]
struct Pool<'a> {
    target: Target<'a>,
    roles: &'a Paged,
}

/// What a shader calls some heads and the weight of their norm.
type Named = (&'static str, &'static str, Heads);

impl<'a> Pool<'a> {
    /// The threads that span a head, an octet to each.
    fn team(&self) -> u32 {
        self.roles.paging.head_dim.div_ceil(8).next_power_of_two()
    }

    fn stored(&self) -> impl Iterator<Item = Named> {
        let named = |[keys, values]: [Heads; 2]| [("keys", "keys_norm", keys), ("values", "values_norm", values)];
        self.roles.stored.map(named).into_iter().flatten()
    }

    /// A shader with `pool.wgsl` and `heads.wgsl`, which has the keys and values if it writes. `None` for heads of odd
    /// width, in which two tokens would write the same word, and for a rotation that does not move whole quads.
    fn draft(&self, main: Part, threads: u32, queries: Option<Heads>, mode: Mode) -> Option<Draft<'a>> {
        let &Paged { paging, pool, pages, .. } = self.roles;
        let (has_codes, has_octets) = (paging.dtype == DType::Q8_0, paging.head_dim.is_multiple_of(8));
        let has_vectors = has_octets && !has_codes;
        let (mut draft, mut rope) = (self.target.draft(main, threads), None);
        let element = if has_vectors { "vec4<u32>" } else { "u32" };
        match mode {
            Mode::Read => draft.read_only("pool", pool, element),
            Mode::Write => draft.operand("pool", pool, element),
        };
        draft.include(wgsl!("pool")).set("STORES", mode == Mode::Write);
        draft.operand("pages", pages, "u32").operand("sequences", pages + 1, "u32").operand(
            "positions",
            pages + 2,
            "u32",
        );
        draft.set("PAGE_TOKENS", PAGE_TOKENS).set("FIRST_PAGE", paging.first_page).set("LIMIT", paging.limit());
        draft.set("KV_HEADS", paging.kv_heads).set("HEAD_DIM", paging.head_dim).set("WHOLE_OCTETS", has_octets);
        draft.set("CODES", has_codes).set("VECTORS", has_vectors).include(wgsl!("heads"));
        let decodes_halves = has_codes && self.target.features.f16;
        draft.set("DECODES_HALVES", decodes_halves);
        if decodes_halves {
            draft.halves();
        }
        let queries = queries.map(|heads| ("queries", "queries_norm", heads));
        for (name, norm_name, heads) in queries.into_iter().chain(self.stored().filter(|_| mode == Mode::Write)) {
            draft.input(name, heads.x).describe(name, "NORMED", heads.norm.is_some());
            draft.describe(name, "ROTATED", heads.rope.is_some());
            if let Some((weight, eps)) = heads.norm {
                draft.input(norm_name, weight).describe(name, "EPS", eps);
            }
            rope = rope.or(heads.rope);
        }
        if let Some((table, pairing)) = rope {
            draft.input("table", table).set("HALVES", pairing == Pairing::Halves);
            self.target.cols(table).is_multiple_of(8).then_some(())?;
        }
        paging.head_dim.is_multiple_of(2).then_some(draft)
    }

    fn store(&self) -> Option<Launch> {
        let (team, [keys, _]) = (self.team(), self.roles.stored?);
        let threads = Some(self.target.features.threads(team.max(128))).filter(|&threads| threads >= team)?;
        let mut draft = self.draft(wgsl!("kv_write"), threads, None, Mode::Write)?;
        draft.team(team).include(wgsl!("head_teams"));
        draft.launch((self.target.rows(keys.x) * self.roles.paging.kv_heads).div_ceil(threads / team))
    }
}

struct Attention<'a> {
    pool: Pool<'a>,
    attending: Attending,
    tokens: u32,
    sequences: u32,
    /// Query heads to each KV head.
    group_heads: u32,
    /// The most positions that a token attends to.
    context: u32,
}

impl<'a> Attention<'a> {
    /// A step that may have a sequence for most of its tokens is taken to, so they share no keys.
    fn has_few_tokens(&self) -> bool {
        let is_fixed = matches!(self.pool.target.operand(self.pool.roles.pages).ty.rows, Rows::Fixed(_));
        let may_be_single = self.sequences > self.tokens / 2 && (!is_fixed || self.tokens <= MOST_SINGLE_TOKENS);
        self.tokens <= FEW_TOKENS || may_be_single
    }

    fn draft(&self, main: Part, threads: u32, mode: Mode) -> Option<Draft<'a>> {
        let mut draft = self.pool.draft(main, threads, Some(self.attending.queries), mode)?;
        draft.include(wgsl!("attention")).set("GROUP_HEADS", self.group_heads).set("SCALE", self.attending.scale);
        draft.set("WINDOW", self.pool.roles.paging.window.unwrap_or(0)).set("NO_KEYS", NO_KEYS);
        Some(draft)
    }

    /// Finishes a shader with `groups` workgroups for each split, and adds the merge if there are several. The merge
    /// leaves alone the tokens before position `unsplit`, whose results the shader stores itself.
    fn launch(&self, mut draft: Draft<'_>, groups: u32, splits: u32, unsplit: u32) -> Option<Lowered> {
        let (Pool { target, roles }, output) = (self.pool, self.attending.output);
        let (heads, head_dim) = (roles.paging.kv_heads * self.group_heads, roles.paging.head_dim);
        let finishes = splits == 1 || unsplit > 0;
        draft.set("SPLITS", splits).set("MERGES", splits > 1).set("UNSPLIT", unsplit).set("FINISHES", finishes);
        if finishes {
            bind_result(&mut draft, head_dim, output);
        }
        if splits == 1 {
            return draft.launch(groups).map(Lowered::from);
        }
        // An even count keeps each head's columns on whole sectors of memory.
        let quads = (head_dim.div_ceil(4) + 1).next_multiple_of(2);
        draft.scratch("splits", "vec4<f32>", Mode::Write).set("SPLIT_QUADS", quads);
        let mut merging = target.draft(wgsl!("attention_merge"), target.features.threads(128));
        merging.scratch("splits", "vec4<f32>", Mode::Read).set("SPLIT_QUADS", quads);
        merging.set("OF_SPLITS", true).set("UNSPLIT", unsplit);
        if unsplit > 0 {
            merging.operand("positions", roles.pages + 2, "u32");
        }
        Some(Lowered {
            scratch_bytes: Target::scratch(u64::from(self.tokens * splits) * u64::from(heads * quads))?,
            launches: vec![draft.launch(groups * splits)?, merge(merging, splits, heads, head_dim, output)?],
        })
    }
}
