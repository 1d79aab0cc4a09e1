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
use range_alloc::RangeAllocator;

use crate::device::{Device, Owned};
use crate::heaps::kind_of;

/// Allocations up to this size share blocks whatever their sizes, and fill them to within 3%.
const SMALL_BYTES: u64 = 256 << 10;

/// The size of those blocks.
const MIXED_BLOCK_BYTES: u64 = 32 * SMALL_BYTES;

/// Larger allocations share a block of up to this size only with their equals, which fill it exactly.
const UNIFORM_BLOCK_BYTES: u64 = 16 << 20;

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
    class: Class,
    free: Mutex<RangeAllocator<u64>>,
    _charge: Charge,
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
        Ok(self.buffer(ALIGNMENT)?.1.memory_type_bits)
    }

    /// Allocates `bytes`, a multiple of [`ALIGNMENT`] and not zero, of one of the usable types.
    pub(crate) fn allocate(&self, bytes: u64, memory_type: u32) -> Result<Allocation, Fault> {
        let mut blocks = self.blocks.lock();
        blocks.retain(|block| block.strong_count() > 0);
        let (class, mut held) = (Class { memory_type, bytes: (bytes > SMALL_BYTES).then_some(bytes) }, 0);
        for block in blocks.iter().filter_map(Weak::upgrade).filter(|block| block.class == class) {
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

    fn block(&self, bytes: u64, class: Class) -> Result<Arc<Block>, Fault> {
        let (device, memory, memory_type) = (&self.device, &self.device.hardware.memory, class.memory_type);
        let vk::MemoryType { property_flags, heap_index } = memory.memory_types[memory_type as usize];
        let (buffer, needs) = self.buffer(bytes)?;
        let heap = &memory.memory_heaps[heap_index as usize];
        if needs.size > heap.size {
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
        let (free, _charge) =
            (Mutex::new(RangeAllocator::new(0..bytes)), self.ledger.charge(kind_of(heap), needs.size));
        Ok(Arc::new(Block { buffer, memory, mapping, class, free, _charge }))
    }

    fn buffer(&self, bytes: u64) -> Result<(Owned<vk::Buffer>, vk::MemoryRequirements), Fault> {
        type Use = vk::BufferUsageFlags;
        let usage = Use::STORAGE_BUFFER | Use::UNIFORM_BUFFER | Use::TRANSFER_SRC | Use::TRANSFER_DST;
        let mut info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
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
