//! Flash attention over a paged cache.
//!
//! The query heads that share a KV head, of neighbouring tokens of one sequence, form a *tile*, which passes over the
//! keys once. The keys are cut into *stretches* at fixed positions. Each stretch is attended on its own, page by page,
//! and the stretches are combined in order. So the result is the same whether one task does them all, as for a prompt,
//! or each is a task, which keeps every core busy on a single token.

mod flash;
mod pages;
mod softmax;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{AttentionOutput, Extents, Kernel, Paging};

use self::flash::{Page, Queries};
pub(crate) use self::pages::write_kv;
use self::pages::{Places, SLOTS};
use self::softmax::Partial;
pub(crate) use self::softmax::merge_results;
use crate::memory::{ScratchPlan, Shared, Slots, cells};
use crate::pool::Pool;
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// Pages in a stretch.
const STRETCH: usize = 8;

/// The queries that a tile aims for.
const TILE_QUERIES: usize = 96;

/// Up to this many tokens have a task for each stretch.
const FEW_TOKENS: usize = 8;

/// The shape of an attention's work, and what is where in its scratch.
pub(crate) struct ScratchMap {
    pub(crate) bytes: usize,
    dim: usize,
    /// Query heads for each KV head.
    group: usize,
    tile_tokens: usize,
    /// The partials of a token's group, for each head, stretch and token in that order.
    stretches: Slots,
    // The rest have a slot for each thread.
    queries: Slots,
    positions: Slots,

    partials: Slots,
    totals: Slots,
}

impl ScratchMap {
    pub(crate) fn new(kernel: &Kernel, paging: Paging, threads: usize) -> Self {
        let (queries, table) = (kernel.operands[0].ty, kernel.operands[2].ty);
        let (tokens, dim) = (queries.rows.count(&kernel.capacity) as usize, paging.head_dim as usize);
        let group = (queries.cols / paging.token_cols()) as usize;
        let tile_tokens = (TILE_QUERIES / group).clamp(1, tokens);
        let (rows, pitch) = (tile_tokens * group, Partial::pitch(dim));
        let stretches = paging.kv_heads as usize * (table.cols as usize).div_ceil(STRETCH) * tokens.min(FEW_TOKENS);
        let mut plan = ScratchPlan::default();
        Self {
            dim,
            group,
            tile_tokens,
            stretches: plan.reserve::<f32>(stretches, group * pitch),
            queries: plan.reserve::<f32>(threads, rows * dim),
            positions: plan.reserve::<u32>(threads, rows),

            partials: plan.reserve::<f32>(threads, rows * pitch),
            totals: plan.reserve::<f32>(threads, rows * pitch),
            bytes: plan.bytes,
        }
    }
}

/// An attention with its addresses.
pub(crate) struct Attention {
    operands: Vec<HostOperand>,
    paging: Paging,
    scale: f32,
    output: AttentionOutput,
    scratch: Shared,
    map: ScratchMap,
}

/// Neighbouring tokens of one sequence and one KV head, in the hands of one worker.
struct Tile {
    worker: usize,
    head: usize,
    tokens: Range<usize>,
}

impl Attention {
    pub(crate) fn new(
        dispatch: &HostDispatch,
        paging: Paging,
        scale: f32,
        output: AttentionOutput,
        threads: usize,
    ) -> Self {
        let map = ScratchMap::new(&dispatch.kernel, paging, threads);
        Self { operands: dispatch.operands.clone(), paging, scale, output, scratch: Shared::scratch(dispatch), map }
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        let Self { scratch, map, .. } = self;
        // SAFETY: nothing writes an input.
        let places = &unsafe { Places::new(self.paging, &self.operands[1], &self.operands[2..5], live) };
        let (tokens, heads) = (places.positions.len(), self.paging.kv_heads as usize);
        let stretches = pages_seen(places, 0..tokens).div_ceil(STRETCH);

        if tokens > FEW_TOKENS || stretches == 1 {
            return pool.run(heads * tokens, 1, |worker, tasks| {
                for tile in tasks.filter_map(|task| self.tile(places, worker, task / tokens, task % tokens)) {
                    // SAFETY: the caller's promise. Tiles are disjoint, and the slots are this worker's.
                    unsafe {
                        let queries = self.gather(simd, places, &tile);
                        let (partials, totals) = (self.rows(map.partials, &tile), self.rows(map.totals, &tile));
                        Partial::clear(totals, map.dim);
                        for stretch in 0..pages_seen(places, tile.tokens.clone()).div_ceil(STRETCH) {
                            self.attend(simd, places, &tile, &queries, stretch, partials);
                            self.absorb(simd, totals, partials);
                        }
                        self.finish(simd, &tile, totals);
                    }
                }
            });
        }

        let slots = |tile: &Tile, stretch: usize| {
            let first = (tile.head * stretches + stretch) * tokens;
            map.stretches.several(first + tile.tokens.start..first + tile.tokens.end)
        };
        pool.run(heads * stretches * tokens, 1, |worker, tasks| {
            for task in tasks {
                let (head, stretch) = (task / tokens / stretches, task / tokens % stretches);
                let Some(tile) = self.tile(places, worker, head, task % tokens) else { continue };
                // SAFETY: the caller's promise, and each tile and stretch has slots of its own.
                unsafe {
                    let queries = self.gather(simd, places, &tile);
                    self.attend(simd, places, &tile, &queries, stretch, scratch.get_mut(slots(&tile, stretch)));
                }
            }
        })?;
        pool.run(heads * tokens, grain(stretches * map.group * map.dim), |worker, tasks| {
            for tile in tasks.filter_map(|task| self.tile(places, worker, task / tokens, task % tokens)) {
                // SAFETY: the caller's promise. Tiles are disjoint, and their stretches are complete.
                unsafe {
                    let totals = self.rows(map.totals, &tile);
                    Partial::clear(totals, map.dim);
                    (0..stretches)
                        .for_each(|stretch| self.absorb(simd, totals, scratch.get_mut(slots(&tile, stretch))));
                    self.finish(simd, &tile, totals);
                }
            }
        })
    }

    /// The tile that begins at `token`, if one does.
    fn tile(&self, places: &Places<'_>, worker: usize, head: usize, token: usize) -> Option<Tile> {
        let sequences = places.sequences;
        let begins =
            |token: usize| token.is_multiple_of(self.map.tile_tokens) || sequences[token] != sequences[token - 1];
        let end = || (token + 1..sequences.len()).find(|&next| begins(next)).unwrap_or(sequences.len());
        begins(token).then(|| Tile { worker, head, tokens: token..end() })
    }

    /// A partial for each query of the tile.
    ///
    /// # Safety
    /// The scratch is alive, and the worker's slot of `slots` is not in use.
    unsafe fn rows<'a>(&self, slots: Slots, tile: &Tile) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        let slot = unsafe { self.scratch.get_mut(slots.one(tile.worker)) };
        &mut slot[..tile.tokens.len() * self.map.group * Partial::pitch(self.map.dim)]
    }

    /// Copies the tile's queries together.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and the worker's earlier queries are no longer in use.
    unsafe fn gather<S: Simd>(&self, simd: S, places: &Places<'_>, tile: &Tile) -> Queries<'_> {
        let ScratchMap { dim, group, queries, positions, .. } = self.map;
        // SAFETY: the slots are this worker's.
        let (rows, positions): (&mut [f32], &mut [u32]) = unsafe {
            (self.scratch.get_mut(queries.one(tile.worker)), self.scratch.get_mut(positions.one(tile.worker)))
        };
        let scale = self.scale * LOG2_E;
        for (index, token) in tile.tokens.clone().enumerate() {
            // SAFETY: nothing writes an input.
            let source = &unsafe { self.operands[0].row::<f32>(token) }[tile.head * group * dim..][..group * dim];
            vectorized!(simd, rows[index * group * dim..].iter_mut().zip(source).for_each(|(out, x)| *out = x * scale));
            positions[index * group..][..group].fill(places.positions[token]);
        }
        let count = tile.tokens.len() * group;
        Queries { rows: &rows[..count * dim], positions: &positions[..count], dim }
    }

    /// Sets `partials` to the tile's attention over one stretch.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn attend<S: Simd>(
        &self,
        simd: S,
        places: &Places<'_>,
        tile: &Tile,
        queries: &Queries<'_>,
        stretch: usize,
        partials: &mut [f32],
    ) {
        Partial::clear(partials, self.map.dim);
        let part = |column| places.part(places.sequences[tile.tokens.start], column, tile.head);
        for column in stretch * STRETCH..pages_seen(places, tile.tokens.clone()).min((stretch + 1) * STRETCH) {
            let Some(bytes) = part(column) else { continue };
            let next = places.pool.address(part(column + 1).map_or(bytes.start, |next| next.start));
            // SAFETY: nothing writes a page that a token attends to.
            let page = Page { bytes: unsafe { places.pool.get(bytes) }, first: column * SLOTS, next };
            flash::attend(simd, queries, page, partials);
        }
    }

    fn absorb<S: Simd>(&self, simd: S, totals: &mut [f32], partials: &mut [f32]) {
        let (dim, pitch) = (self.map.dim, Partial::pitch(self.map.dim));
        vectorized!(simd, {
            for (total, partial) in totals.chunks_exact_mut(pitch).zip(partials.chunks_exact_mut(pitch)) {
                Partial::of(total, dim).absorb(&Partial::of(partial, dim));
            }
        });
    }

    /// Writes the tile's part of the result.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other thread has this tile.
    unsafe fn finish<S: Simd>(&self, simd: S, tile: &Tile, totals: &mut [f32]) {
        let (dim, group, out) = (self.map.dim, self.map.group, &self.operands[5]);
        vectorized!(simd, {
            for (index, total) in totals.chunks_exact_mut(Partial::pitch(dim)).enumerate() {
                let (token, head) = (tile.tokens.start + index / group, tile.head * group + index % group);
                // SAFETY: the cells of this token and head are this tile's.
                let cells = |cols| unsafe { Shared::tensor(out).get_mut(cells(out, token, cols)) };
                let total = Partial::of(total, dim);
                total.finish(cells(head * dim..(head + 1) * dim));
                if self.output == AttentionOutput::Partial {
                    let col = self.operands[0].layout.ty.cols as usize + head;
                    cells(col..col + 1)[0] = total.log_sum();
                }
            }
        });
    }
}

/// How many pages of their sequences the furthest of `tokens` sees.
fn pages_seen(places: &Places<'_>, tokens: Range<usize>) -> usize {
    let furthest = places.positions[tokens].iter().max().map_or(0, |&position| position as usize);
    places.width.min(furthest / SLOTS + 1)
}
