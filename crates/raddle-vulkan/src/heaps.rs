//! Asking a physical device for its heaps and their budgets.

use ash::{ext, vk};
use raddle_gpu::{Heap, HeapKind};

use crate::instance::lists;

/// The heaps of `device`, with their budgets at this moment. The instance may be another library's.
///
/// # Safety
/// The device belongs to the instance, which is alive. If the device reports budgets, the instance has Vulkan 1.1.
pub unsafe fn heaps_of(instance: &ash::Instance, device: vk::PhysicalDevice) -> Vec<Heap> {
    // SAFETY: the caller's promise.
    let (memory, extensions) = unsafe {
        (instance.get_physical_device_memory_properties(device), instance.enumerate_device_extension_properties(device))
    };
    let budgets = extensions.is_ok_and(|extensions| lists(&extensions, ext::memory_budget::NAME)).then(|| {
        let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
        // SAFETY: the device has the extension, and the caller vouches for the rest.
        unsafe { instance.get_physical_device_memory_properties2(device, &mut chain) };
        budgets
    });
    let describe = |(index, heap): (usize, &vk::MemoryHeap)| Heap {
        kind: kind_of(heap),
        bytes: heap.size,
        budget: budgets.map(|budgets| budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index])),
    };
    memory.memory_heaps_as_slice().iter().enumerate().map(describe).collect()
}

pub(crate) fn kind_of(heap: &vk::MemoryHeap) -> HeapKind {
    if heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) { HeapKind::Device } else { HeapKind::Host }
}
