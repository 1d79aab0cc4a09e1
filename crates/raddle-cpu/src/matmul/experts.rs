//! Mixtures of experts.
//!
//! Each choice gets a [seat](super::routing), so that an expert's tokens are neighbours and its weights are read once.
//! Two phases stream weights, however many experts there are. In the first a task is one strip of one expert's gate
//! and up matrices. In the second it is one strip of the result, to which it adds each expert's share in the order of
//! the experts. So no sum is shared between threads, and none depends on the other tokens.

use std::ops::Range;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{Extents, Kernel, Mixture, MixtureInputs};

use super::activations::{Activations, normed};
use super::band::{Benches, bands, with_next};
use super::layout::strip_rows;
use super::order::Band;
use super::projection::{add, gated};
use super::routing::{Party, Routing, Seating};
use crate::memory::{ScratchPlan, Shared, Slots, cells};
use crate::pool::{Claim, Pool};
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// The most tokens that are seated at a time, which bounds the scratch.
const ROUND_TOKENS: usize = 1024;

/// What is where in the scratch.
struct ScratchMap {
    bytes: usize,
    routing: Routing,
    /// For each seat: its token, the result of the gate, and that prepared in turn.
    tokens: Activations,
    gated: Slots,
    hidden: Activations,
    /// For each token. The result itself may lie in a GPU's memory, which is very slow to read back.
    sums: Slots,
    /// A slot for each thread.
    normed: Slots,
    benches: Benches,
}

impl ScratchMap {
    fn new(kernel: &Kernel, mixture: Mixture, threads: usize) -> Self {
        let MixtureInputs { x, choices, gate, up, down, norm, .. } =
            mixture.roles(&kernel.operands).expect("the op has its operands");
        let tokens = ROUND_TOKENS.min(x.ty.rows.count(&kernel.capacity) as usize);
        let seats = tokens * choices.ty.cols as usize;
        let (mut plan, width, hidden) = (ScratchPlan::default(), x.ty.cols as usize, down.ty.cols as usize);
        Self {
            routing: Routing::reserve(&mut plan, seats, mixture.held as usize),
            tokens: Activations::reserve(&mut plan, [gate.ty.dtype, up.ty.dtype].into_iter(), seats, width),
            gated: plan.reserve::<f32>(seats, hidden),
            hidden: Activations::reserve(&mut plan, [down.ty.dtype].into_iter(), seats, hidden),
            sums: plan.reserve::<f32>(tokens, width),
            normed: plan.reserve::<f32>(threads, if norm.is_some() { width } else { 0 }),
            benches: Benches::reserve(&mut plan, threads, seats, 2),
            bytes: plan.bytes,
        }
    }
}

/// An [`Op::Experts`](raddle_ir::Op::Experts) with its addresses.
pub(crate) struct Experts {
    mixture: Mixture,
    inputs: MixtureInputs<HostOperand>,
    out: HostOperand,
    scratch: Shared,
    map: ScratchMap,
}

impl Experts {
    /// The working memory that `kernel` needs.
    pub(crate) fn scratch_bytes(kernel: &Kernel, mixture: Mixture, threads: usize) -> usize {
        ScratchMap::new(kernel, mixture, threads).bytes
    }

    pub(crate) fn new(dispatch: &HostDispatch, mixture: Mixture, threads: usize) -> Self {
        let HostDispatch { kernel, operands, .. } = dispatch;
        Self {
            mixture,
            inputs: mixture.roles(operands.iter().copied()).expect("the op has its operands"),
            out: operands[kernel.inputs],
            scratch: Shared::scratch(dispatch),
            map: ScratchMap::new(kernel, mixture, threads),
        }
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        let tokens = self.inputs.x.rows(live);
        (0..tokens).step_by(ROUND_TOKENS).try_for_each(|first| {
            // SAFETY: the caller's promise.
            unsafe { self.round(simd, pool, first..tokens.min(first + ROUND_TOKENS)) }
        })
    }

    fn width(&self) -> usize {
        self.inputs.x.layout.ty.cols as usize
    }

    fn hidden(&self) -> usize {
        self.inputs.down.layout.ty.cols as usize
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn round<S: Simd>(&self, simd: S, pool: &mut Pool, tokens: Range<usize>) -> Result<(), Fault> {
        let Self { mixture, inputs, scratch, map, .. } = self;
        // SAFETY: the caller's promise, and the last round is over.
        let seating = unsafe { map.routing.sort(*scratch, mixture, &inputs.choices, tokens.clone()) };
        pool.run(tokens.len(), grain(self.width()), |worker, indices| {
            for index in indices {
                let (token, seats) = (tokens.start + index, seating.of_token(index));
                // SAFETY: the caller's promise. The pool gives out each token and each worker once, and a seat belongs
                // to one token.
                unsafe {
                    map.routing.weigh(*scratch, mixture.weighting, inputs, token, seats.clone());
                    let x = normed(simd, &inputs.x, inputs.norm.as_ref(), token, *scratch, map.normed.one(worker));
                    map.tokens.write(simd, *scratch, x, seats.map(|(_, seat)| seat), seating.seats);
                }
            }
        })?;
        pool.share(seating.parties.len() * self.hidden().div_ceil(strip_rows::<S>()), |worker, claim| {
            // SAFETY: the caller's promise, the seats are filled, and the pool gives out each task and worker once.
            unsafe { self.gate(simd, worker, &seating, claim) };
        })?;
        pool.run(seating.seats, grain(self.hidden()), |_, seats| {
            for seat in seats {
                // SAFETY: the gate's phase is over, and the pool gives out each seat once.
                unsafe {
                    map.hidden.write(simd, *scratch, scratch.get(map.gated.one(seat)), seat..seat + 1, seating.seats)
                };
            }
        })?;
        pool.share(self.width().div_ceil(strip_rows::<S>()), |worker, claim| {
            // SAFETY: the caller's promise, the records are complete, and the pool gives out each strip and worker
            // once.
            unsafe { self.combine(simd, worker, &seating, tokens.clone(), claim) };
        })
    }

    /// Computes some strips of `activation(x · gateᵀ) * (x · upᵀ)`, numbered party after party.
    ///
    /// # Safety
    /// As for [`run`](Self::run), the tokens' records are complete, and no other thread has this worker or these tasks.
    unsafe fn gate<S: Simd>(&self, simd: S, worker: usize, seating: &Seating<'_>, claim: Claim) {
        let (Self { inputs, scratch, map, .. }, hidden) = (self, self.hidden());
        let strips = hidden.div_ceil(strip_rows::<S>());
        let pieces = |tasks: Range<usize>| {
            (tasks.start / strips..tasks.end.div_ceil(strips)).flat_map(move |party| {
                let own = tasks.start.saturating_sub(party * strips)..tasks.end - party * strips;
                bands::<S>(own, hidden).map(move |rows| (seating.parties[party], rows))
            })
        };
        // SAFETY: the caller's promise.
        let (mut bench, room) = unsafe { map.benches.take(simd, *scratch, worker) };
        // SAFETY: nothing writes an input.
        let band = |matrix, party: Party, rows: &_| unsafe { Band::new::<S>(matrix, party.stacked(rows, hidden)) };
        for ((party, rows), next) in with_next(claim, pieces) {
            let (gate, up) = (band(&inputs.gate, party, &rows), band(&inputs.up, party, &rows));
            let next = next.map(|(party, rows)| band(&inputs.gate, party, &rows));
            // SAFETY: the records are complete.
            let x = |band: Band<'_>| unsafe { map.tokens.read(*scratch, band.dtype, party.seats(), seating.seats) };
            let (first, second) = room.split_at_mut(room.len() / 2);
            let (gates, factors) =
                (bench.multiply(gate, Some(up), x(gate), first), bench.multiply(up, next, x(up), second));
            for (seat, values) in party.seats().zip(gated(simd, self.mixture.activation, gates, factors).tokens()) {
                let start = map.gated.one(seat).start + rows.start * size_of::<f32>();
                // SAFETY: these columns of the seat are the tasks' own.
                unsafe { scratch.get_mut(start..start + size_of_val(values)) }.copy_from_slice(values);
            }
        }
    }

    /// Computes some strips of the result for `tokens`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), the hidden records are complete, and no other thread has this worker or these strips.
    unsafe fn combine<S: Simd>(
        &self,
        simd: S,
        worker: usize,
        seating: &Seating<'_>,
        tokens: Range<usize>,
        claim: Claim,
    ) {
        let (Self { inputs, scratch, map, out, .. }, width) = (self, self.width());
        let cols = claim.tasks.start * strip_rows::<S>()..width.min(claim.tasks.end * strip_rows::<S>());
        let sums = |token: usize, cols: Range<usize>| {
            let byte = |col: usize| map.sums.one(token - tokens.start).start + col * size_of::<f32>();
            // SAFETY: the columns are among the strips' own, and each slice is dropped before the next is taken.
            unsafe { scratch.get_mut::<f32>(byte(cols.start)..byte(cols.end)) }
        };
        tokens.clone().for_each(|token| sums(token, cols.clone()).fill(0.0));

        // SAFETY: the caller's promise.
        let (mut bench, room) = unsafe { map.benches.take(simd, *scratch, worker) };
        // SAFETY: nothing writes an input.
        let band = |party: &Party, rows: &_| unsafe { Band::new::<S>(&inputs.down, party.stacked(rows, width)) };
        let pieces = |strips: Range<usize>| {
            seating
                .parties
                .iter()
                .flat_map(move |party| bands::<S>(strips.clone(), width).map(move |rows| (party, rows)))
        };
        for ((party, rows), next) in with_next(claim, pieces) {
            let down = band(party, &rows);
            // SAFETY: the records and the seats are complete.
            let (x, seats) = unsafe {
                (
                    map.hidden.read(*scratch, down.dtype, party.seats(), seating.seats),
                    map.routing.seats(*scratch, party),
                )
            };
            let mut products = bench.multiply(down, next.map(|(party, rows)| band(party, &rows)), x, room);
            vectorized!(simd, {
                for (seat, values) in seats.iter().zip(products.tokens()) {
                    let sums = sums(seat.token as usize, rows.clone());
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += seat.weight * *value);
                }
            });
        }
        for token in tokens.clone() {
            let sums = sums(token, cols.clone());
            if let Some(residual) = &inputs.residual {
                // SAFETY: nothing writes an input.
                add(sums, &unsafe { residual.row(token) }[cols.clone()]);
            }
            // SAFETY: the columns are among the strips' own.
            unsafe { Shared::tensor(out).get_mut::<f32>(cells(out, token, cols.clone())) }.copy_from_slice(sums);
        }
    }
}
