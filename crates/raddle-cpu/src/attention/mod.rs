//! The ops on a KV pool: storing keys and values, flash attention over them, or both at once.

mod flash;
mod pages;
mod softmax;
mod store;
mod tiles;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{Extents, Heads, Kernel, Paged};

use self::pages::Places;
pub(crate) use self::softmax::merge_results;
use self::tiles::{Attention, Tiling};
use crate::math::{prefetch_later_row, rms_norm, rotate};
use crate::memory::{ScratchPlan, Shared, Slots};
use crate::pool::Pool;
use crate::simd::Simd;

/// An op on a KV pool, with its addresses.
pub(crate) struct PagedOp {
    operands: Vec<HostOperand>,
    roles: Paged,
    scratch: Shared,
    /// For each thread, a head on its way into the pool.
    heads: Slots,
    tiling: Option<Tiling>,
}

impl PagedOp {
    /// The working memory that `kernel` needs on `threads` threads.
    pub(crate) fn scratch_bytes(kernel: &Kernel, roles: &Paged, threads: usize) -> usize {
        let mut plan = ScratchPlan::default();
        Self::reserve(&mut plan, kernel, roles, threads);
        plan.bytes
    }

    pub(crate) fn new(dispatch: &HostDispatch, roles: Paged, threads: usize) -> Self {
        let (heads, tiling) = Self::reserve(&mut ScratchPlan::default(), &dispatch.kernel, &roles, threads);
        Self { operands: dispatch.operands.clone(), roles, scratch: Shared::scratch(dispatch), heads, tiling }
    }

    fn reserve(plan: &mut ScratchPlan, kernel: &Kernel, roles: &Paged, threads: usize) -> (Slots, Option<Tiling>) {
        let heads = plan.reserve::<f32>(threads, roles.paging.head_dim as usize);
        (heads, roles.attending.map(|attending| Tiling::new(plan, kernel, roles, attending, threads)))
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        // SAFETY: each of these asks for what the caller promises.
        unsafe {
            let places = &Places::new(&self.roles, &self.operands, live);
            match &self.tiling {
                Some(tiling) => Attention { simd, op: self, tiling, places }.run(pool),
                None => self.store(simd, pool, places),
            }
        }
    }

    /// Puts a token's head into `out`, normalised and rotated just as the ops of their own would.
    ///
    /// # Safety
    /// The inputs are alive, and nothing writes them.
    #[inline(always)]
    unsafe fn prepare<S: Simd>(&self, simd: S, heads: Heads, token: usize, head: usize, out: &mut [f32]) {
        // SAFETY: the caller's promise.
        let row = |position: usize, row: usize| unsafe { self.operands[position].row::<f32>(row) };
        let x = &row(heads.x, token)[head * out.len()..][..out.len()];
        prefetch_later_row(simd, &self.operands[heads.x], x);
        match heads.norm {
            Some((weight, eps)) => rms_norm(simd, x, row(weight, 0), eps, out),
            None => out.copy_from_slice(x),
        }
        if let Some((table, pairing)) = heads.rope {
            rotate(pairing, row(table, token), out);
        }
    }
}
