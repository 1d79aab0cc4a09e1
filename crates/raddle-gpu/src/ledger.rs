//! An adapter's heaps as the pools that a planner budgets.

use raddle_backend::{Charge, Tally, Usage};

use crate::adapter::{AdapterInfo, Heap, HeapKind};

/// Counts what a backend holds of its adapter's memory.
///
/// A discrete GPU has two pools: its own, and the part of the host's RAM that it can reach. With unified memory,
/// buffers spill from one heap into the next, so all are one pool.
#[derive(Debug)]
pub struct Ledger {
    adapter: AdapterInfo,
    own: Tally,
    host_side: Tally,
}

impl Ledger {
    /// With nothing held.
    pub fn new(adapter: &AdapterInfo) -> Self {
        Self { adapter: adapter.clone(), own: Tally::default(), host_side: Tally::default() }
    }

    /// The kind of heap that large buffers for `usage` come from.
    pub fn kind_for(usage: Usage) -> HeapKind {
        match usage {
            Usage::Weights | Usage::State | Usage::Work => HeapKind::Device,
            Usage::Upload | Usage::Readback => HeapKind::Host,
        }
    }

    /// Counts `bytes` of a heap of this `kind` until the result is dropped.
    pub fn charge(&self, kind: HeapKind, bytes: u64) -> Charge {
        if self.is_host_side(kind) { &self.host_side } else { &self.own }.charge(bytes)
    }

    /// The pool for `usage`. `heaps` are the adapter's as they are now, and empty if the API does not tell.
    pub fn pool(&self, usage: Usage, heaps: &[Heap]) -> raddle_backend::Heap {
        let (kind, is_unified) = (Self::kind_for(usage), self.adapter.has_unified_memory());
        // A discrete GPU's second heap of one kind is a window onto the first.
        let largest = heaps.iter().filter(|heap| heap.kind == kind).max_by_key(|heap| heap.bytes);
        let parts = if is_unified { heaps } else { largest.map_or(&[][..], std::slice::from_ref) };
        let size = parts.iter().map(|heap| heap.bytes).reduce(u64::saturating_add);
        let budget = size.and(parts.iter().map(|heap| heap.budget).sum());
        let pool = if self.is_host_side(kind) {
            self.host_side.heap(format!("{}, host side", self.adapter.identity), size)
        } else {
            self.own.heap(self.adapter.identity.to_string(), size)
        };
        let is_host_memory = is_unified || kind == HeapKind::Host;
        raddle_backend::Heap { is_host_memory, available: budget.or(pool.available), ..pool }
    }

    fn is_host_side(&self, kind: HeapKind) -> bool {
        kind == HeapKind::Host && !self.adapter.has_unified_memory()
    }
}

#[cfg(test)]
mod tests {
    use raddle_backend::DeviceKind;

    use super::*;
    use crate::adapter::tests::adapter;

    #[test]
    fn a_discrete_gpu_has_two_pools_and_an_integrated_one_has_one() {
        let pools = |kind| {
            let (ledger, heaps) = (Ledger::new(&adapter(kind)), adapter(kind).heaps);
            drop(ledger.charge(HeapKind::Device, 30));
            let _held = [ledger.charge(HeapKind::Device, 10), ledger.charge(HeapKind::Host, 5)];
            let pools = [Usage::Weights, Usage::Readback].map(|usage| ledger.pool(usage, &heaps));
            assert_eq!(pools[0].id == pools[1].id, kind == DeviceKind::IntegratedGpu);
            pools.map(|it| (it.is_host_memory, it.size.unwrap(), it.available.unwrap(), it.allocated, it.peak))
        };
        assert_eq!(pools(DeviceKind::DiscreteGpu), [(false, 512, 256, 10, 30), (true, 8192, 4096, 5, 5)]);
        assert_eq!(pools(DeviceKind::IntegratedGpu), [(true, 8960, 4480, 15, 30); 2]);
    }

    #[test]
    fn without_a_budget_what_is_held_comes_off_the_size() {
        let ledger = Ledger::new(&adapter(DeviceKind::DiscreteGpu));
        let _held = ledger.charge(HeapKind::Device, 10);
        let heaps = [Heap { kind: HeapKind::Device, bytes: 100, budget: None }];
        assert_eq!(ledger.pool(Usage::Work, &heaps).available, Some(90));
        assert_eq!(ledger.pool(Usage::Work, &[]).available, None);
    }
}
