//! Carving allocations out of blocks of device memory.
//!
//! Drivers allow as few as 4,096 allocations and take long over each, so small ones share a block. Each block is one
//! `VkBuffer`. Every offset and size is a multiple of [`ALIGNMENT`], which is the most that a device may ask of a
//! binding or of a flush, so neighbours never share a `nonCoherentAtomSize`.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use ash::vk;
use parking_lot::Mutex;
use raddle_backend::{ALIGNMENT, Fault};
use range_alloc::RangeAllocator;

use crate::device::{Device, Owned};

/// The size of a block that allocations share.
const SHARED_BLOCK_BYTES: u64 = 32 << 20;

/// Anything larger gets a block of its own, so a shared block is full to at least three quarters.
const LARGEST_SHARING_BYTES: u64 = SHARED_BLOCK_BYTES / 4;

pub(crate) struct Allocator {
    device: Arc<Device>,
    /// A block lives for as long as something is allocated from it.
    blocks: Mutex<Vec<Weak<Block>>>,
}

/// One `VkDeviceMemory`, with a buffer over all of it.
pub(crate) struct Block {
    pub(crate) buffer: Owned<vk::Buffer>,
    pub(crate) memory: Owned<vk::DeviceMemory>,
    /// Where it is mapped, if its type can be.
    pub(crate) mapping: Option<NonNull<u8>>,
    memory_type: u32,
    free: Mutex<RangeAllocator<u64>>,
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
    pub(crate) fn new(device: &Arc<Device>) -> Self {
        Self { device: device.clone(), blocks: Mutex::default() }
    }

    /// The memory types that can hold buffers, as a set of bits. It is the same for all buffers of one usage.
    pub(crate) fn usable_types(&self) -> Result<u32, Fault> {
        Ok(self.buffer(ALIGNMENT)?.1.memory_type_bits)
    }

    /// Allocates `bytes`, a multiple of [`ALIGNMENT`] and not zero, of one of the usable types.
    pub(crate) fn allocate(&self, bytes: u64, memory_type: u32) -> Result<Allocation, Fault> {
        let mut blocks = self.blocks.lock();
        blocks.retain(|block| block.strong_count() > 0);
        let mut of_this_type = blocks.iter().filter_map(Weak::upgrade).filter(|block| block.memory_type == memory_type);
        if let Some(allocation) = of_this_type.find_map(|block| block.carve(bytes)) {
            return Ok(allocation);
        }
        if blocks.len() >= self.device.hardware.properties.limits.max_memory_allocation_count as usize {
            return Err(Fault::OutOfMemory);
        }
        let block = match (bytes <= LARGEST_SHARING_BYTES).then(|| self.block(SHARED_BLOCK_BYTES, memory_type)) {
            // A heap without room for a whole shared block may still have room for what is needed.
            None | Some(Err(Fault::OutOfMemory)) => self.block(bytes, memory_type),
            Some(shared) => shared,
        }?;
        blocks.push(Arc::downgrade(&block));
        block.carve(bytes).ok_or(Fault::OutOfMemory)
    }

    fn block(&self, bytes: u64, memory_type: u32) -> Result<Arc<Block>, Fault> {
        let (device, memory) = (&self.device, &self.device.hardware.memory);
        let vk::MemoryType { property_flags, heap_index } = memory.memory_types[memory_type as usize];
        let (buffer, needs) = self.buffer(bytes)?;
        if needs.size > memory.memory_heaps[heap_index as usize].size {
            return Err(Fault::OutOfMemory);
        }
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(memory_type);
        // SAFETY: the type exists, its heap is large enough, and the count of allocations is within the limit.
        let memory = device.create("vkAllocateMemory", |raw| unsafe { raw.allocate_memory(&info, None) })?;
        // SAFETY: both are new, and the memory is what the buffer asked for.
        device.call("vkBindBufferMemory", |raw| unsafe { raw.bind_buffer_memory(*buffer, *memory, 0) })?;
        let mut mapping = None;
        if property_flags.contains(vk::MemoryPropertyFlags::HOST_VISIBLE) {
            // SAFETY: the memory is visible to the host and not yet mapped. Freeing it unmaps it.
            let map =
                |raw: &ash::Device| unsafe { raw.map_memory(*memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
            mapping = NonNull::new(device.call("vkMapMemory", map)?.cast());
        }
        Ok(Arc::new(Block { buffer, memory, mapping, memory_type, free: Mutex::new(RangeAllocator::new(0..bytes)) }))
    }

    fn buffer(&self, bytes: u64) -> Result<(Owned<vk::Buffer>, vk::MemoryRequirements), Fault> {
        type Use = vk::BufferUsageFlags;
        let usage = Use::STORAGE_BUFFER | Use::UNIFORM_BUFFER | Use::TRANSFER_SRC | Use::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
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
