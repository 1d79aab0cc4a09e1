//! Which memory serves which usage, and how the host reaches it.

use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;
use raddle_backend::{Address, Bindings, Fault, Heap, Memory, MemoryKind, Region, Usage};
use raddle_gpu::{AdapterInfo, Ledger, MemoryPath};
use raddle_ir::Blob;

use crate::allocator::{Allocation, Allocator};
use crate::device::Device;
use crate::import::HostPages;

type Flags = vk::MemoryPropertyFlags;

/// A range of a `VkBuffer`.
pub(crate) type Slice = vk::DescriptorBufferInfo;

/// A larger upload stays in the host's RAM, where it is quick to fill and where plans budget for it. It takes nothing
/// from the window onto the device's memory, which may be as small as 256 MiB.
const LARGEST_DEVICE_UPLOAD_BYTES: u64 = 256 << 10;

/// Gives out a device's memory by usage.
pub(crate) struct Heaps {
    allocator: Allocator,
    policy: Policy,
}

impl Heaps {
    pub(crate) fn new(device: &Arc<Device>, adapter: &AdapterInfo, path: MemoryPath) -> Result<Self, Fault> {
        let allocator = Allocator::new(device, Ledger::new(adapter));
        let usable = allocator.usable_types()?;
        let types = (0..).zip(device.hardware.memory.memory_types_as_slice());
        let types = types.filter(|(index, _)| usable >> index & 1 == 1).map(|(index, ty)| (index, ty.property_flags));
        let is_unified = adapter.has_unified_memory() && path != MemoryPath::Staged;
        let policy =
            Policy { types: types.collect(), is_unified, distrusts_coherence: path == MemoryPath::NonCoherent };
        Ok(Self { allocator, policy })
    }

    /// Whether no upload or readback buffer ever needs a flush or an invalidation.
    pub(crate) fn is_coherent(&self) -> bool {
        let requests = [(Usage::Upload, 0), (Usage::Upload, u64::MAX), (Usage::Readback, 0)];
        let mut choices = requests.into_iter().flat_map(|(usage, bytes)| self.policy.choices(usage, bytes));
        choices.all(|(_, kind)| kind == MemoryKind::HostCoherent)
    }

    /// The pool for `usage`, as it is now.
    pub(crate) fn pool(&self, usage: Usage) -> Heap {
        let Allocator { device, ledger, .. } = &self.allocator;
        // SAFETY: a device keeps the instance that surveyed it.
        ledger.pool(usage, &unsafe { device.hardware.heaps(&device.instance.raw) })
    }

    /// Memory over the bytes of `blob`, unless the driver refuses.
    pub(crate) fn import(&self, blob: &Blob) -> Option<VulkanMemory> {
        let pages = HostPages::around(&self.allocator.device, blob)?;
        let choices = self.policy.choices(Usage::Upload, 0);
        let (memory_type, _) = choices.into_iter().find(|(index, _)| pages.memory_types >> index & 1 == 1)?;
        let allocation = self.allocator.import(pages, memory_type).ok()?;
        Some(VulkanMemory { allocation, kind: MemoryKind::HostCoherent })
    }

    /// Allocates from the best type that has room.
    pub(crate) fn allocate(&self, bytes: u64, usage: Usage) -> Result<VulkanMemory, Fault> {
        for (memory_type, kind) in self.policy.choices(usage, bytes) {
            match self.allocator.allocate(bytes, memory_type) {
                Err(Fault::OutOfMemory) => {}
                outcome => return outcome.map(|allocation| VulkanMemory { allocation, kind }),
            }
        }
        Err(Fault::OutOfMemory)
    }
}

/// The choice among a device's memory types.
struct Policy {
    types: Vec<(u32, Flags)>,
    is_unified: bool,
    distrusts_coherence: bool,
}

impl Policy {
    /// The types to try, best first, and what the scheduler is to take each for.
    fn choices(&self, usage: Usage, bytes: u64) -> Vec<(u32, MemoryKind)> {
        const LOCAL: Flags = Flags::DEVICE_LOCAL;
        const VISIBLE: Flags = Flags::HOST_VISIBLE;
        const COHERENT: Flags = Flags::HOST_COHERENT;
        const CACHED: Flags = Flags::HOST_CACHED;
        // A discrete GPU never spills into the host's RAM: that would be many times slower, with nothing said.
        let own = if self.is_unified { Flags::empty() } else { LOCAL };
        let (needed, wishes): (Flags, &[(Flags, Wish)]) = match usage {
            Usage::Weights if self.is_unified => {
                (own, &[(VISIBLE, Wish::With), (LOCAL, Wish::With), (COHERENT, Wish::With)])
            }
            Usage::Weights | Usage::State | Usage::Work => (own, &[(LOCAL, Wish::With), (VISIBLE, Wish::Without)]),
            Usage::Upload if bytes <= LARGEST_DEVICE_UPLOAD_BYTES => (VISIBLE | COHERENT, &[(LOCAL, Wish::With)]),
            Usage::Upload => (VISIBLE | COHERENT, &[(CACHED, Wish::With), (LOCAL, Wish::Without)]),
            Usage::Readback => (VISIBLE, &[(CACHED, Wish::With), (COHERENT, Wish::With), (LOCAL, Wish::Without)]),
        };
        // Any other flag marks a special kind of memory that needs a feature or is slow.
        let is_plain = |flags: Flags| (LOCAL | VISIBLE | COHERENT | CACHED).contains(flags);
        let mut types: Vec<_> =
            self.types.iter().filter(|(_, flags)| flags.contains(needed) && is_plain(*flags)).collect();
        let unmet = |flags: Flags| wishes.iter().map(move |&(flag, wish)| flags.contains(flag) != (wish == Wish::With));
        types.sort_by(|a, b| unmet(a.1).cmp(unmet(b.1)));
        // Falling back on memory that needs flushes would make every plan pay for them, and the host reads uncached
        // memory, or a discrete GPU's, many times slower than its own.
        if let (Usage::Readback, Some(&&(_, best))) = (usage, types.first()) {
            let alike = if self.is_unified { COHERENT | CACHED } else { COHERENT | CACHED | LOCAL };
            types.retain(|(_, flags)| *flags & alike == best & alike);
        }
        let is_for_host =
            matches!(usage, Usage::Upload | Usage::Readback) || (usage == Usage::Weights && self.is_unified);
        let kind = |flags: Flags| {
            if !is_for_host || !flags.contains(VISIBLE) {
                MemoryKind::DeviceLocal
            } else if flags.contains(COHERENT) && !self.distrusts_coherence {
                MemoryKind::HostCoherent
            } else {
                MemoryKind::HostNonCoherent
            }
        };
        types.into_iter().map(|&(index, flags)| (index, kind(flags))).collect()
    }
}

/// Whether a memory type had better have a property.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wish {
    With,
    Without,
}

/// One buffer's memory.
pub(crate) struct VulkanMemory {
    allocation: Allocation,
    kind: MemoryKind,
}

impl VulkanMemory {
    /// All of it.
    pub(crate) fn slice(&self) -> Slice {
        let Allocation { block, range } = &self.allocation;
        Slice { buffer: *block.buffer, offset: range.start, range: range.end - range.start }
    }

    /// Where `region` is, if it lies within a buffer of `device`.
    pub(crate) fn locate(device: &Arc<Device>, memory: Bindings<'_>, region: Region) -> Result<Slice, Fault> {
        let memory: &Self = memory.get(region.buffer)?;
        let whole = memory.slice();
        if !Arc::ptr_eq(&memory.allocation.block.buffer.device, device) || region.range().end > whole.range {
            return Err(Fault::Invalid(format!("{region} is not in this device's memory")));
        }
        Ok(Slice { buffer: whole.buffer, offset: whole.offset + region.offset, range: region.bytes })
    }

    fn mapping(&self) -> Option<NonNull<u8>> {
        let Allocation { block, range } = &self.allocation;
        // SAFETY: the range lies within the block, all of which is mapped.
        block.mapping.map(|start| unsafe { start.add(range.start as usize) })
    }

    /// Makes a call that takes the mapped range, and gives the range's length.
    fn maintain(
        &self,
        name: &'static str,
        call: unsafe fn(&ash::Device, &[vk::MappedMemoryRange<'_>]) -> ash::prelude::VkResult<()>,
    ) -> Result<u64, Fault> {
        let (memory, slice) = (&self.allocation.block.memory, self.slice());
        let ranges = [vk::MappedMemoryRange::default().memory(**memory).offset(slice.offset).size(slice.range)];
        if self.host_ptr().is_none() {
            return Ok(0);
        }
        // SAFETY: the range is mapped, and both its ends are multiples of any `nonCoherentAtomSize`.
        memory.device.call(name, |raw| unsafe { call(raw, &ranges) }).map(|()| slice.range)
    }
}

// SAFETY: a mapping is aligned to at least 16 and lasts as long as its block, its bytes are the driver's or a blob's
// and so never uninitialised to Rust, and the allocator gives out each range once.
unsafe impl Memory for VulkanMemory {
    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.mapping().filter(|_| self.kind != MemoryKind::DeviceLocal)
    }

    fn flush(&self) -> Result<u64, Fault> {
        self.maintain("vkFlushMappedMemoryRanges", ash::Device::flush_mapped_memory_ranges)
    }

    fn invalidate(&self) -> Result<u64, Fault> {
        self.maintain("vkInvalidateMappedMemoryRanges", ash::Device::invalidate_mapped_memory_ranges)
    }

    fn address(&self) -> Address {
        let Allocation { block, range } = &self.allocation;
        match self.mapping() {
            Some(start) => Address { space: 0, offset: start.addr().get() as u64 },
            None => Address { space: Arc::as_ptr(block).addr() as u64, offset: range.start },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use MemoryKind::{DeviceLocal, HostCoherent, HostNonCoherent};

    /// Bits: 1 device-local, 2 host-visible, 4 coherent, 8 cached, 0xc0 AMD's uncached device memory.
    fn discrete(types: &[u32]) -> Policy {
        let types = (0..).zip(types.iter().copied().map(Flags::from_raw)).collect();
        Policy { types, is_unified: false, distrusts_coherence: false }
    }

    #[test]
    fn a_discrete_gpu_keeps_its_data_at_home_and_reads_back_through_cached_memory() {
        let policy = discrete(&[0x0, 0x1, 0x6, 0xe, 0x7, 0xc7]);
        assert_eq!(policy.choices(Usage::Weights, 1 << 30), [(1, DeviceLocal), (4, DeviceLocal)]);
        assert_eq!(policy.choices(Usage::Upload, 4096), [(4, HostCoherent), (2, HostCoherent), (3, HostCoherent)]);
        assert_eq!(policy.choices(Usage::Upload, 1 << 30)[0], (3, HostCoherent));
        assert_eq!(policy.choices(Usage::Readback, 4096), [(3, HostCoherent)]);
    }

    #[test]
    fn an_integrated_gpu_maps_its_weights_and_spills_out_of_its_carve_out() {
        let policy = Policy { is_unified: true, ..discrete(&[0x1, 0x6, 0x7, 0xe]) };
        assert_eq!(policy.choices(Usage::Weights, 1 << 30)[..2], [(2, HostCoherent), (1, HostCoherent)]);
        assert_eq!(policy.choices(Usage::Work, 4096)[..3], [(0, DeviceLocal), (2, DeviceLocal), (1, DeviceLocal)]);
    }

    #[test]
    fn results_are_read_from_cached_memory_even_if_it_is_not_coherent() {
        let policy = Policy { is_unified: true, ..discrete(&[0x7, 0xb]) };
        assert_eq!(policy.choices(Usage::Readback, 4096)[0], (1, HostNonCoherent));
    }
}
