//! Carving allocations out of blocks of device memory.
//!
//! Drivers allow as few as 4,096 allocations and take long over each, so small ones share a block. Plans
//! budget for the bytes that they ask for, so blocks are sized to leave little over. Each block is one `VkBuffer`.
//! Every offset and size is a multiple of [`ALIGNMENT`], which is the most that a device may ask of a
//! binding or of a flush, so neighbours never share a `nonCoherentAtomSize`.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use ash::vk;
use parking_lot::Mutex;
use raddle_backend::{ALIGNMENT, Charge, Fault};
use raddle_gpu::Ledger;
use raddle_ir::Blob;
use range_alloc::RangeAllocator;

use crate::device::{Device, Owned};
use crate::heaps::kind_of;
use crate::import::{HOST_PAGES, HostPages};

/// Allocations up to this size share blocks whatever their sizes, and fill them to within 3%.
const SMALL_BYTES: u64 = 256 << 10;

/// The size of those blocks.
const MIXED_BLOCK_BYTES: u64 = 32 * SMALL_BYTES;

/// Larger allocations share a block of up to this size only with their equals, which fill it exactly.
const UNIFORM_BLOCK_BYTES: u64 = 16 << 20;

/// What any buffer may be used for.
pub(crate) const BUFFER_USAGE: vk::BufferUsageFlags = {
    type Use = vk::BufferUsageFlags;
    let bound = Use::STORAGE_BUFFER.as_raw() | Use::UNIFORM_BUFFER.as_raw();
    Use::from_raw(bound | Use::TRANSFER_SRC.as_raw() | Use::TRANSFER_DST.as_raw())
};

pub(crate) struct Allocator {
    pub(crate) device: Arc<Device>,
    pub(crate) ledger: Ledger,
    /// A block lives for as long as something is allocated from it.
    blocks: Mutex<Vec<Weak<Block>>>,
}

/// One `VkDeviceMemory`, with a buffer over all of it.
pub(crate) struct Block {
    pub(crate) buffer: Owned<vk::Buffer>,
    pub(crate) memory: Owned<vk::DeviceMemory>,
    /// Where it is mapped, if its type can be.
    pub(crate) mapping: Option<NonNull<u8>>,
    free: Mutex<RangeAllocator<u64>>,
    _charge: Charge,
    /// Last, so that imported pages outlive the memory over them.
    origin: Origin,
}

enum Origin {
    Driver(Class),
    Import { _owner: Blob },
}

/// Allocations that may share a block.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    memory_type: u32,
    /// The size of each, unless they are small.
    bytes: Option<u64>,
}

impl Class {
    /// The size of a new block, when the others of this class are full and hold `held` bytes. Sizes that occur once or
    /// twice, as those of a plan's own buffers do, get no more than they need.
    fn block_bytes(self, held: u64) -> u64 {
        self.bytes.map_or(MIXED_BLOCK_BYTES, |bytes| ((held / 2).min(UNIFORM_BLOCK_BYTES) / bytes).max(1) * bytes)
    }
}

// SAFETY: the mapping is only an address; guards and plans order the accesses.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

/// A range of a block, which is given back when this is dropped.
pub(crate) struct Allocation {
    pub(crate) block: Arc<Block>,
    pub(crate) range: Range<u64>,
}

impl Allocator {
    pub(crate) fn new(device: &Arc<Device>, ledger: Ledger) -> Self {
        Self { device: device.clone(), ledger, blocks: Mutex::default() }
    }

    /// The memory types that can hold buffers, as a set of bits. It is the same for all buffers of one usage.
    pub(crate) fn usable_types(&self) -> Result<u32, Fault> {
        Ok(self.buffer(ALIGNMENT, None)?.1.memory_type_bits)
    }

    /// Allocates `bytes`, a multiple of [`ALIGNMENT`] and not zero, of one of the usable types.
    pub(crate) fn allocate(&self, bytes: u64, memory_type: u32) -> Result<Allocation, Fault> {
        let mut blocks = self.blocks.lock();
        blocks.retain(|block| block.strong_count() > 0);
        let (class, mut held) = (Class { memory_type, bytes: (bytes > SMALL_BYTES).then_some(bytes) }, 0);
        for block in blocks
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|block| matches!(block.origin, Origin::Driver(it) if it == class))
        {
            held += block.free.lock().initial_range().end;
            if let Some(allocation) = block.carve(bytes) {
                return Ok(allocation);
            }
        }
        if blocks.len() >= self.device.hardware.properties.limits.max_memory_allocation_count as usize {
            return Err(Fault::OutOfMemory);
        }
        let block = match self.block(class.block_bytes(held), class) {
            // A heap without room for a whole shared block may still have room for what is needed.
            Err(Fault::OutOfMemory) if class.block_bytes(held) > bytes => self.block(bytes, class),
            outcome => outcome,
        }?;
        blocks.push(Arc::downgrade(&block));
        block.carve(bytes).ok_or(Fault::OutOfMemory)
    }

    /// Makes an allocation of the part of `pages` that their blob takes. They can have `memory_type`.
    pub(crate) fn import(&self, pages: HostPages, memory_type: u32) -> Result<Allocation, Fault> {
        let HostPages { start, bytes, used, blob, .. } = pages;
        let mut blocks = self.blocks.lock();
        blocks.retain(|block| block.strong_count() > 0);
        let (buffer, needs) = self.buffer(bytes, Some(HOST_PAGES))?;
        // The rest of the count is left for allocations, which have no other way.
        let has_room = blocks.len() < self.device.hardware.properties.limits.max_memory_allocation_count as usize / 2;
        if !has_room || needs.size > bytes || needs.memory_type_bits >> memory_type & 1 == 0 {
            return Err(Fault::OutOfMemory);
        }
        let mut source = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_PAGES);
        source.p_host_pointer = start.as_ptr().cast();
        let info = vk::MemoryAllocateInfo::default().allocation_size(bytes).memory_type_index(memory_type);
        let (memory, _charge) = self.back(&buffer, &info.push_next(&mut source))?;
        let (free, origin) = (Mutex::new(RangeAllocator::new(used.clone())), Origin::Import { _owner: blob });
        let block = Arc::new(Block { buffer, memory, mapping: Some(start), free, _charge, origin });
        blocks.push(Arc::downgrade(&block));
        block.carve(used.end - used.start).ok_or(Fault::OutOfMemory)
    }

    fn block(&self, bytes: u64, class: Class) -> Result<Arc<Block>, Fault> {
        let (buffer, needs) = self.buffer(bytes, None)?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(class.memory_type);
        let (memory, _charge) = self.back(&buffer, &info)?;
        let flags = self.device.hardware.memory.memory_types[class.memory_type as usize].property_flags;
        let mut mapping = None;
        if flags.contains(vk::MemoryPropertyFlags::HOST_VISIBLE) {
            // SAFETY: the memory is visible to the host and not yet mapped. Freeing it unmaps it.
            let map =
                |raw: &ash::Device| unsafe { raw.map_memory(*memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
            mapping = NonNull::new(self.device.call("vkMapMemory", map)?.cast());
        }
        let free = Mutex::new(RangeAllocator::new(0..bytes));
        Ok(Arc::new(Block { buffer, memory, mapping, free, _charge, origin: Origin::Driver(class) }))
    }

    /// Gives a new buffer the memory that `info` describes, which meets its needs.
    fn back(
        &self,
        buffer: &vk::Buffer,
        info: &vk::MemoryAllocateInfo<'_>,
    ) -> Result<(Owned<vk::DeviceMemory>, Charge), Fault> {
        let (device, kinds) = (&self.device, &self.device.hardware.memory);
        let heap = &kinds.memory_heaps[kinds.memory_types[info.memory_type_index as usize].heap_index as usize];
        if info.allocation_size > heap.size {
            return Err(Fault::OutOfMemory);
        }
        // SAFETY: the type exists, its heap is large enough, and the count of allocations is within the limit.
        let memory = device.create("vkAllocateMemory", |raw| unsafe { raw.allocate_memory(info, None) })?;
        // SAFETY: both are new, and the memory is what the buffer asked for.
        device.call("vkBindBufferMemory", |raw| unsafe { raw.bind_buffer_memory(*buffer, *memory, 0) })?;
        Ok((memory, self.ledger.charge(kind_of(heap), info.allocation_size)))
    }

    /// A buffer for the driver's own memory, or for an `import` of that kind.
    fn buffer(
        &self,
        bytes: u64,
        import: Option<vk::ExternalMemoryHandleTypeFlags>,
    ) -> Result<(Owned<vk::Buffer>, vk::MemoryRequirements), Fault> {
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(import.unwrap_or_default());
        let mut info = vk::BufferCreateInfo::default().size(bytes).usage(BUFFER_USAGE).push_next(&mut external);
        // Otherwise a buffer's contents would be undefined to one family until the other had handed it over.
        let families = self.device.hardware.queue_families();
        if families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        // SAFETY: the size is not zero, and within the device's limit.
        let buffer = self.device.create("vkCreateBuffer", |raw| unsafe { raw.create_buffer(&info, None) })?;
        // SAFETY: the buffer is this device's.
        let needs = unsafe { self.device.raw.get_buffer_memory_requirements(*buffer) };
        Ok((buffer, needs))
    }
}

impl Block {
    fn carve(self: Arc<Self>, bytes: u64) -> Option<Allocation> {
        let range = self.free.lock().allocate_range(bytes).ok()?;
        Some(Allocation { block: self, range })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.block.free.lock().free_range(self.range.clone());
    }
}
