//! Sharing an attention out among the threads.
//!
//! The query heads that share a KV head, of neighbouring tokens of one sequence, form a *tile*, which passes over the
//! keys once. The keys are cut into *stretches* at fixed positions. Each stretch is attended on its own, page by page,
//! and the stretches are combined in order. So the result is the same whether one task does them all, as for a prompt,
//! or each is a task, which keeps every core busy on a few tokens.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use raddle_backend::Fault;
use raddle_ir::{Attending, AttentionOutput, Kernel, Paged};

use super::PagedOp;
use super::flash::{self, Page, Queries};
use super::pages::{Places, SLOTS};
use super::softmax::Partial;
use crate::memory::{ScratchPlan, Shared, Slots, cells};
use crate::pool::Pool;
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// Pages in a stretch.
const STRETCH: usize = 8;

/// The queries that a tile aims for.
const TILE_QUERIES: usize = 96;

/// With this many tasks of equal size for each thread, the threads finish close together.
const TASKS_PER_THREAD: usize = 4;

/// The stretches that are under way at once when each is a task: at least this many for each token, and at least this
/// many for all tokens together. This bounds the scratch, whatever the context.
const WAVE_OF_EACH: usize = 4;
const WAVE_OF_ALL: usize = 128;

/// The shape of an attention's work, and what is where in its scratch.
pub(super) struct Tiling {
    attending: Attending,
    threads: usize,
    dim: usize,
    /// Query heads for each KV head.
    group: usize,
    tile_tokens: usize,
    /// Up to this many tokens can have a task for each stretch.
    split_tokens: usize,
    /// How many stretches times tokens fit `waves`.
    wave_room: usize,
    /// The partials of a token's group, for each head, stretch of a wave and token in that order.
    waves: Slots,
    /// The same for each head and token, over the waves so far.
    split_totals: Slots,
    // The rest have a slot for each thread.
    queries: Slots,
    spans: Slots,
    partials: Slots,
    totals: Slots,
}

impl Tiling {
    pub(super) fn new(
        plan: &mut ScratchPlan,
        kernel: &Kernel,
        roles: &Paged,
        attending: Attending,
        threads: usize,
    ) -> Self {
        let (queries, table) = (kernel.operands[attending.queries.x].ty, kernel.operands[roles.pages].ty);
        let (tokens, dim) = (queries.rows.count(&kernel.capacity) as usize, roles.paging.head_dim as usize);
        let (heads, group) = (roles.paging.kv_heads as usize, (queries.cols / roles.paging.token_cols()) as usize);
        let tile_tokens = (TILE_QUERIES / group).clamp(1, tokens);
        let (rows, pitch) = (tile_tokens * group, Partial::pitch(dim));
        let split_tokens = tokens.min((TASKS_PER_THREAD * threads).div_ceil(heads) * tile_tokens);
        let stretches = (table.cols as usize).div_ceil(STRETCH);
        let wave_room = (split_tokens * WAVE_OF_EACH).max(WAVE_OF_ALL).min(split_tokens * stretches);
        Self {
            attending,
            threads,
            dim,
            group,
            tile_tokens,
            split_tokens,
            wave_room,
            waves: plan.reserve::<f32>(heads * wave_room, group * pitch),
            split_totals: plan.reserve::<f32>(heads * split_tokens, group * pitch),
            queries: plan.reserve::<f32>(threads, rows * dim),
            spans: plan.reserve::<[u32; 2]>(threads, rows),
            partials: plan.reserve::<f32>(threads, rows * pitch),
            totals: plan.reserve::<f32>(threads, rows * pitch),
        }
    }
}

/// One run of an attention. Its methods ask for what [`PagedOp::run`] does, beside what they name.
pub(super) struct Attention<'a, S> {
    pub(super) simd: S,
    pub(super) op: &'a PagedOp,
    pub(super) tiling: &'a Tiling,
    pub(super) places: &'a Places<'a>,
}

/// Neighbouring tokens of one sequence and one KV head, in the hands of one worker.
struct Tile {
    worker: usize,
    head: usize,
    tokens: Range<usize>,
    /// The page numbers that they attend to.
    columns: Range<usize>,
}

impl Tile {
    fn stretches(&self) -> Range<usize> {
        self.columns.start / STRETCH..self.columns.end.div_ceil(STRETCH)
    }
}

impl<S: Simd> Attention<'_, S> {
    /// # Safety
    /// As for [`PagedOp::run`].
    pub(super) unsafe fn run(&self, pool: &mut Pool) -> Result<(), Fault> {
        let (tokens, heads) = (self.places.positions.len(), self.places.paging.kv_heads as usize);
        let tiles = (0..tokens).filter_map(|token| self.tile(0, token));
        let stretches = tiles.clone().map(|tile| tile.stretches().len()).max().unwrap_or(0);
        let work = tiles.map(|tile| tile.tokens.len() * tile.columns.len());
        let is_even =
            work.clone().max().unwrap_or(0) * TASKS_PER_THREAD * self.tiling.threads <= heads * work.sum::<usize>();
        let is_unsplit = is_even || stretches <= 1 || tokens > self.tiling.split_tokens;
        // SAFETY: the caller's promise, and a head is stored before it is attended to.
        unsafe {
            if is_unsplit && self.tile(0, 0).is_some_and(|tile| tile.tokens.len() == tokens) {
                // With one tile for each head, its thread can store it: no barrier, and no page passes between cores.
                return self.by_tiles(pool, |tile| {
                    self.op.store_halves(self.simd, self.places, tile.worker, 2 * tile.head..2 * tile.head + 2);
                });
            }
            self.op.store(self.simd, pool, self.places)?;
            if is_unsplit {
                return self.by_tiles(pool, |_| {});
            }
            let length = self.tiling.wave_room / tokens;
            (0..stretches)
                .step_by(length)
                .try_for_each(|first| self.wave(pool, first..stretches.min(first + length), stretches))
        }
    }

    /// Does each tile as a task, which begins with `prologue`.
    ///
    /// # Safety
    /// As for [`PagedOp::run`].
    unsafe fn by_tiles(&self, pool: &mut Pool, prologue: impl Fn(&Tile) + Sync) -> Result<(), Fault> {
        pool.run(self.places.paging.kv_heads as usize * self.places.positions.len(), 1, |worker, tasks| {
            for tile in tasks.filter_map(|task| self.tile(worker, task)) {
                prologue(&tile);
                // SAFETY: the caller's promise. Tiles are disjoint, and the slots are this worker's.
                unsafe {
                    let queries = self.gather(&tile);
                    let (partials, totals) =
                        (self.rows(self.tiling.partials, &tile), self.rows(self.tiling.totals, &tile));
                    Partial::clear(totals, self.tiling.dim);
                    for stretch in tile.stretches() {
                        self.attend(&tile, &queries, stretch, partials);
                        self.absorb(totals, partials);
                    }
                    self.finish(&tile, totals);
                }
            }
        })
    }

    /// Does some of each tile's stretches as a task each, counting from its first. The longest tile has `all`.
    ///
    /// # Safety
    /// The waves before this one are done.
    unsafe fn wave(&self, pool: &mut Pool, wave: Range<usize>, all: usize) -> Result<(), Fault> {
        let (Tiling { waves, split_totals, dim, group, .. }, scratch) = (self.tiling, self.op.scratch);
        let (tokens, heads) = (self.places.positions.len(), self.places.paging.kv_heads as usize);
        let slots = |slots: &Slots, index: usize, tile: &Tile| {
            slots.several(index * tokens + tile.tokens.start..index * tokens + tile.tokens.end)
        };
        pool.run(heads * wave.len() * tokens, 1, |worker, tasks| {
            for (index, token) in tasks.map(|task| (task / tokens, task % tokens)) {
                let Some(tile) = self.tile(worker, index / wave.len() * tokens + token) else { continue };
                let Some(stretch) = tile.stretches().nth(wave.start + index % wave.len()) else { continue };
                // SAFETY: the caller's promise, and each tile and stretch has slots of its own.
                unsafe {
                    self.attend(&tile, &self.gather(&tile), stretch, scratch.get_mut(slots(waves, index, &tile)))
                };
            }
        })?;
        pool.run(heads * tokens, grain(wave.len() * group * dim), |worker, tasks| {
            for tile in tasks.filter_map(|task| self.tile(worker, task)) {
                // SAFETY: the caller's promise. Tiles are disjoint, and their stretches are complete.
                unsafe {
                    let totals = scratch.get_mut(slots(split_totals, tile.head, &tile));
                    if wave.start == 0 {
                        Partial::clear(totals, *dim);
                    }
                    for done in 0..tile.stretches().skip(wave.start).take(wave.len()).len() {
                        self.absorb(totals, scratch.get_mut(slots(waves, tile.head * wave.len() + done, &tile)));
                    }
                    if wave.end == all {
                        self.finish(&tile, totals);
                    }
                }
            }
        })
    }

    /// The tile that begins at a task, if one does. Tasks count the tokens of each head in turn.
    fn tile(&self, worker: usize, task: usize) -> Option<Tile> {
        let sequences = self.places.sequences;
        let (head, token) = (task / sequences.len(), task % sequences.len());
        let begins =
            |token: usize| token.is_multiple_of(self.tiling.tile_tokens) || sequences[token] != sequences[token - 1];
        begins(token).then(|| {
            let end = (token + 1..sequences.len()).find(|&next| begins(next)).unwrap_or(sequences.len());
            Tile { worker, head, tokens: token..end, columns: self.places.columns(token..end) }
        })
    }

    /// A partial for each query of the tile.
    ///
    /// # Safety
    /// The worker's slot of `slots` is not in use.
    unsafe fn rows<'a>(&self, slots: Slots, tile: &Tile) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        let slot = unsafe { self.op.scratch.get_mut(slots.one(tile.worker)) };
        &mut slot[..tile.tokens.len() * self.tiling.group * Partial::pitch(self.tiling.dim)]
    }

    /// Puts the tile's queries together.
    ///
    /// # Safety
    /// The worker's earlier queries are no longer in use.
    unsafe fn gather(&self, tile: &Tile) -> Queries<'_> {
        let Tiling { attending, dim, group, queries, spans, .. } = *self.tiling;
        let (scratch, count, scale) = (self.op.scratch, tile.tokens.len() * group, attending.scale * LOG2_E);
        // SAFETY: the slots are this worker's.
        let (rows, spans): (&mut [f32], &mut [[u32; 2]]) =
            unsafe { (scratch.get_mut(queries.one(tile.worker)), scratch.get_mut(spans.one(tile.worker))) };
        vectorized!(self.simd, {
            for (index, (row, span)) in rows.chunks_exact_mut(dim).zip(&mut spans[..count]).enumerate() {
                let (token, head) = (tile.tokens.start + index / group, tile.head * group + index % group);
                // SAFETY: nothing writes an input.
                unsafe { self.op.prepare(self.simd, attending.queries, token, head, row) };
                row.iter_mut().for_each(|x| *x *= scale);
                let position = self.places.positions[token];
                *span = [self.places.paging.window_start(position), position];
            }
        });
        Queries { rows: &rows[..count * dim], spans: &spans[..count], dim }
    }

    /// Sets `partials` to the tile's attention over one stretch.
    ///
    /// # Safety
    /// As for [`PagedOp::run`].
    unsafe fn attend(&self, tile: &Tile, queries: &Queries<'_>, stretch: usize, partials: &mut [f32]) {
        Partial::clear(partials, self.tiling.dim);
        let Places { pool, sequences, paging, .. } = self.places;
        let part = |column, head| self.places.part(sequences[tile.tokens.start], column, head);
        for column in tile.columns.start.max(stretch * STRETCH)..tile.columns.end.min((stretch + 1) * STRETCH) {
            let Some(bytes) = part(column, tile.head) else { continue };
            // After a head's last page, a thread is likeliest to turn to the next head.
            let is_last = column + 1 == tile.columns.end;
            let next = if is_last { part(tile.columns.start, tile.head + 1) } else { part(column + 1, tile.head) };
            let next = pool.address(next.map_or(bytes.start, |next| next.start));
            // SAFETY: nothing writes a page that a token attends to.
            let page = Page { bytes: unsafe { pool.get(bytes) }, dtype: paging.dtype, first: column * SLOTS, next };
            flash::attend(self.simd, queries, page, partials);
        }
    }

    fn absorb(&self, totals: &mut [f32], partials: &mut [f32]) {
        let (dim, pitch) = (self.tiling.dim, Partial::pitch(self.tiling.dim));
        vectorized!(self.simd, {
            for (total, partial) in totals.chunks_exact_mut(pitch).zip(partials.chunks_exact_mut(pitch)) {
                Partial::of(total, dim).absorb(&Partial::of(partial, dim));
            }
        });
    }

    /// Writes the tile's part of the result.
    ///
    /// # Safety
    /// No other thread has this tile.
    unsafe fn finish(&self, tile: &Tile, totals: &mut [f32]) {
        let (Tiling { attending, dim, group, .. }, operands) = (self.tiling, &self.op.operands);
        let out = &operands[self.op.roles.inputs];
        vectorized!(self.simd, {
            for (index, total) in totals.chunks_exact_mut(Partial::pitch(*dim)).enumerate() {
                let (token, head) = (tile.tokens.start + index / group, tile.head * group + index % group);
                // SAFETY: the cells of this token and head are this tile's.
                let cells = |cols| unsafe { Shared::tensor(out).get_mut(cells(out, token, cols)) };
                let total = Partial::of(total, *dim);
                total.finish(cells(head * dim..(head + 1) * dim));
                if attending.output == AttentionOutput::Partial {
                    let col = operands[attending.queries.x].layout.ty.cols as usize + head;
                    cells(col..col + 1)[0] = total.log_sum();
                }
            }
        });
    }
}
