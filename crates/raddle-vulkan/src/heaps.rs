//! Asking a physical device for its heaps and their budgets.

use ash::{ext, vk};
use raddle_gpu::{Heap, HeapKind};

use crate::survey::Hardware;

impl Hardware {
    /// The heaps, with their budgets at this moment.
    ///
    /// # Safety
    /// The device was surveyed through `instance`.
    pub(crate) unsafe fn heaps(&self, instance: &ash::Instance) -> Vec<Heap> {
        let budgets = self.offers(ext::memory_budget::NAME).then(|| {
            let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
            // SAFETY: the device has the extension, and is this instance's.
            unsafe { instance.get_physical_device_memory_properties2(self.raw, &mut chain) };
            budgets
        });
        let describe = |(index, heap): (usize, &vk::MemoryHeap)| Heap {
            kind: kind_of(heap),
            bytes: heap.size,
            budget: budgets.map(|budgets| budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index])),
        };
        self.memory.memory_heaps_as_slice().iter().enumerate().map(describe).collect()
    }
}

pub(crate) fn kind_of(heap: &vk::MemoryHeap) -> HeapKind {
    if heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) { HeapKind::Device } else { HeapKind::Host }
}
