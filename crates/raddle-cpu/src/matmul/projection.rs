//! Plain and fused matmuls.
//!
//! There are two phases. The first normalises each token and prepares it for each weight type. In the second a task is
//! one strip of rows times one block of tokens, with the epilogue.

use std::ops::Range;
use std::sync::Arc;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{Activation, Epilogue, Extents, Kernel, Projection, Segment};

use super::activations::{Activations, normed};
use super::band::{Bench, Benches, Products, bands, block_tokens, with_next};
use super::layout::strip_rows;
use super::order::Band;
use crate::math::activate;
use crate::memory::{ScratchPlan, Shared, Slots, Upcoming, cells};
use crate::pool::{Pool, deal};
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// The most that a thread prefetches while it waits for a matmul to begin.
const FIRST_READ_BYTES: usize = 256 << 10;

/// What is where in a matmul's scratch.
pub(crate) struct ScratchMap {
    pub(crate) bytes: usize,
    activations: Activations,
    /// A slot for each thread.
    normed: Slots,
    benches: Benches,
}

impl ScratchMap {
    pub(crate) fn new(kernel: &Kernel, threads: usize) -> Self {
        let roles = kernel.op.projection(&kernel.operands).expect("the op is a matmul");
        let (tokens, cols) = (roles.x.ty.rows.count(&kernel.capacity) as usize, roles.x.ty.cols as usize);
        let (mut plan, dtypes) = (ScratchPlan::default(), roles.segments.iter().map(|segment| segment.matrix.ty.dtype));
        Self {
            activations: Activations::reserve(&mut plan, dtypes, tokens, cols),
            normed: plan.reserve::<f32>(threads, if roles.norm.is_some() { cols } else { 0 }),
            benches: Benches::reserve(&mut plan, threads, tokens, if roles.epilogue.is_gate() { 2 } else { 1 }),
            bytes: plan.bytes,
        }
    }
}

/// A matmul with its addresses.
pub(crate) struct MatMul {
    roles: Projection<HostOperand>,
    out: HostOperand,
    scratch: Shared,
    map: ScratchMap,
}

/// Neighbouring tasks that make one band.
struct Piece<'a> {
    segment: &'a Segment<HostOperand>,
    /// Where the segment begins in the result.
    first_col: usize,
    /// The band's rows in its matrix.
    rows: Range<usize>,
    tokens: Range<usize>,
}

impl MatMul {
    pub(crate) fn new(dispatch: &HostDispatch, threads: usize) -> Self {
        let HostDispatch { kernel, operands, .. } = dispatch;
        Self {
            roles: kernel.op.projection(operands.iter().copied()).expect("the op is a matmul"),
            out: operands[kernel.inputs],
            scratch: Shared::scratch(dispatch),
            map: ScratchMap::new(kernel, threads),
        }
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        let (Self { roles, scratch, map, .. }, tokens) = (self, self.roles.x.rows(live));
        pool.run(tokens, grain(roles.x.layout.ty.cols as usize), |worker, range| {
            for token in range {
                // SAFETY: the caller's promise, and the pool gives out each token and each worker once.
                unsafe {
                    let x = normed(simd, &roles.x, roles.norm.as_ref(), token, *scratch, map.normed.one(worker));
                    map.activations.write(simd, *scratch, x, token..token + 1, tokens);
                }
            }
        })?;

        let strips: usize = self.segments().iter().map(|it| it.matrix.rows(live).div_ceil(strip_rows::<S>())).sum();
        pool.share(tokens.div_ceil(block_tokens(tokens)) * strips, |worker, claim| {
            // SAFETY: the caller's promise. The records are complete, and tasks have disjoint cells of the result.
            unsafe {
                let (mut bench, room) = map.benches.take(simd, *scratch, worker);
                for (piece, next) in with_next(claim, |tasks| self.pieces::<S>(tasks, strips, live)) {
                    let next = next.map(|next| Band::new::<S>(&next.segment.matrix, next.rows));
                    self.project(simd, &mut bench, room, &piece, next, tokens);
                }
            }
        })
    }

    /// The packed weights that each of `threads` threads begins with, when the tokens make one block.
    pub(crate) fn first_reads(&self, threads: usize) -> Arc<[Upcoming]> {
        let packed = self.segments().iter().filter_map(|Segment { matrix, .. }| {
            let strip_bytes = matrix.layout.home?.group_bytes as usize;
            Some((Shared::tensor(matrix), strip_bytes, matrix.memory.len().checked_div(strip_bytes)?))
        });
        let first_read = |lane| {
            let tasks = deal(packed.clone().map(|(.., strips)| strips).sum(), lane, threads);
            let mut strip = tasks.start;
            for (matrix, strip_bytes, strips) in packed.clone() {
                if strip < strips {
                    let bytes = tasks.len().min(strips - strip) * strip_bytes;
                    return Upcoming::new(matrix.address(strip * strip_bytes), bytes.min(FIRST_READ_BYTES));
                }
                strip -= strips;
            }
            Upcoming::default()
        };
        (0..threads).map(first_read).collect()
    }

    /// The segments that have columns of their own in the result, which a gate's second one has not.
    fn segments(&self) -> &[Segment<HostOperand>] {
        &self.roles.segments[..if self.roles.epilogue.is_gate() { 1 } else { self.roles.segments.len() }]
    }

    /// Joins `tasks`, of which each block of tokens has `strips`.
    fn pieces<S: Simd>(
        &self,
        tasks: Range<usize>,
        strips: usize,
        live: &Extents,
    ) -> impl Iterator<Item = Piece<'_>> + Clone {
        let tokens = self.roles.x.rows(live);
        let (size, Range { start, end }) = (block_tokens(tokens), tasks);
        (start / strips.max(1)..end.div_ceil(strips.max(1))).flat_map(move |block| {
            let (mut next_task, mut next_col) = (block * strips, 0);
            self.segments().iter().flat_map(move |segment| {
                let (rows, first_task, first_col) = (segment.matrix.rows(live), next_task, next_col);
                (next_task, next_col) = (first_task + rows.div_ceil(strip_rows::<S>()), first_col + rows);
                bands::<S>(start.saturating_sub(first_task)..end.saturating_sub(first_task), rows).map(move |rows| {
                    Piece { segment, first_col, rows, tokens: block * size..tokens.min((block + 1) * size) }
                })
            })
        })
    }

    /// Computes a piece of the result.
    ///
    /// # Safety
    /// As for [`run`](Self::run), the records of all `live` tokens are complete, and no other thread has this piece.
    unsafe fn project<'a, S: Simd>(
        &'a self,
        simd: S,
        bench: &mut Bench<'a, S>,
        room: &mut [f32],
        Piece { segment, first_col, rows, tokens }: &Piece<'a>,
        next: Option<Band<'a>>,
        live: usize,
    ) {
        // SAFETY: nothing writes an input.
        let band = |segment: &'a Segment<HostOperand>| unsafe { Band::new::<S>(&segment.matrix, rows.clone()) };
        let mut product = |segment: &'a Segment<HostOperand>, next, room| {
            let band = band(segment);
            // SAFETY: the records are complete.
            let x = unsafe { self.map.activations.read(self.scratch, band.dtype, tokens.clone(), live) };
            let mut products = bench.multiply(band, next, x, room);
            if let Some(bias) = &segment.bias {
                // SAFETY: nothing writes an input.
                let bias = &unsafe { bias.row(0) }[rows.clone()];
                vectorized!(
                    simd,
                    for sums in products.tokens() {
                        add(sums, bias);
                    }
                );
            }
            products
        };
        let mut products = match self.roles.epilogue {
            Epilogue::Gate(activation) => {
                let (up, (first, second)) = (&self.roles.segments[1], room.split_at_mut(room.len() / 2));
                gated(simd, activation, product(segment, Some(band(up)), first), product(up, next, second))
            }
            _ => product(segment, next, room),
        };
        let cols = first_col + rows.start..first_col + rows.end;
        vectorized!(simd, {
            for (token, sums) in tokens.clone().zip(products.tokens()) {
                if let Epilogue::Activate(activation) | Epilogue::Modulate(activation) = self.roles.epilogue {
                    activate(simd, activation, sums);
                }
                if let Some(factor) = &self.roles.factor {
                    // SAFETY: nothing writes an input.
                    let factors: &[f32] = unsafe { Shared::tensor(factor).get(cells(factor, token, cols.clone())) };
                    sums.iter_mut().zip(factors).for_each(|(sum, factor)| *sum *= factor);
                }
                if let Some(residual) = &self.roles.residual {
                    // SAFETY: nothing writes an input.
                    add(sums, unsafe { Shared::tensor(residual).get(cells(residual, token, cols.clone())) });
                }
                // SAFETY: the cells are this piece's.
                unsafe { Shared::tensor(&self.out).get_mut(cells(&self.out, token, cols.clone())) }
                    .copy_from_slice(sums);
            }
        });
    }
}

/// `activation(gates) * factors`.
pub(super) fn gated<'a, S: Simd>(
    simd: S,
    activation: Activation,
    mut gates: Products<'a>,
    mut factors: Products<'_>,
) -> Products<'a> {
    vectorized!(simd, {
        for (gates, factors) in gates.tokens().zip(factors.tokens()) {
            activate(simd, activation, gates);
            gates.iter_mut().zip(factors).for_each(|(gate, factor)| *gate *= *factor);
        }
    });
    gates
}

#[inline(always)]
pub(super) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
