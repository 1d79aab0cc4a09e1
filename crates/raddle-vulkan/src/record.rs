//! Command buffers, and the few commands that go into them.

use std::ops::BitOr;
use std::sync::Arc;

use ash::vk;
use raddle_backend::Fault;

use crate::device::{Device, Owned};
use crate::memory::Slice;
use crate::pipeline::Pipeline;
use crate::queue::QueuePlace;

/// Command buffers that are submitted together, in order.
pub(crate) struct CommandBuffers {
    pool: Owned<vk::CommandPool>,
    raw: Vec<vk::CommandBuffer>,
}

impl CommandBuffers {
    pub(crate) fn new(device: &Arc<Device>, queue: QueuePlace, count: usize) -> Result<Self, Fault> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(queue.family);
        // SAFETY: the device has a queue of this family.
        let pool = device.create("vkCreateCommandPool", |raw| unsafe { raw.create_command_pool(&info, None) })?;
        let info = vk::CommandBufferAllocateInfo::default().command_pool(*pool).command_buffer_count(count as u32);
        // SAFETY: nothing else has the pool, which frees the buffers with itself.
        let raw = device.call("vkAllocateCommandBuffers", |raw| unsafe { raw.allocate_command_buffers(&info) })?;
        Ok(Self { pool, raw })
    }

    pub(crate) fn raw(&self) -> &[vk::CommandBuffer] {
        &self.raw
    }

    /// Replaces the contents of the buffer at `index` by what `record` records.
    ///
    /// # Safety
    /// The buffer is not running.
    pub(crate) unsafe fn record(&mut self, index: usize, record: impl FnOnce(&Recorder<'_>)) -> Result<(), Fault> {
        let (device, buffer, info) = (&self.pool.device, self.raw[index], vk::CommandBufferBeginInfo::default());
        // A failure may have left the buffer in the middle of a recording, from which only a reset leads out.
        // SAFETY: the buffer is not running, and its pool allows resets and is borrowed exclusively.
        device.call("vkBeginCommandBuffer", |raw| unsafe {
            raw.reset_command_buffer(buffer, vk::CommandBufferResetFlags::empty())?;
            raw.begin_command_buffer(buffer, &info)
        })?;
        record(&Recorder { device: &device.raw, buffer });
        // SAFETY: the buffer is recording.
        device.call("vkEndCommandBuffer", |raw| unsafe { raw.end_command_buffer(buffer) })
    }
}

/// Pipeline stages, with the ways in which they read and write memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stages {
    stages: vk::PipelineStageFlags,
    reads: vk::AccessFlags,
    writes: vk::AccessFlags,
}

impl Stages {
    pub(crate) const SHADER: Self = Self {
        stages: vk::PipelineStageFlags::COMPUTE_SHADER,
        reads: vk::AccessFlags::SHADER_READ,
        writes: vk::AccessFlags::SHADER_WRITE,
    };
    pub(crate) const TRANSFER: Self = Self {
        stages: vk::PipelineStageFlags::TRANSFER,
        reads: vk::AccessFlags::TRANSFER_READ,
        writes: vk::AccessFlags::TRANSFER_WRITE,
    };
    pub(crate) const HOST: Self = Self {
        stages: vk::PipelineStageFlags::HOST,
        reads: vk::AccessFlags::HOST_READ,
        writes: vk::AccessFlags::HOST_WRITE,
    };
}

impl BitOr for Stages {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { stages: self.stages | other.stages, reads: self.reads | other.reads, writes: self.writes | other.writes }
    }
}

/// A dependency over all memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Barrier {
    pub(crate) from: Stages,
    pub(crate) to: Stages,
}

/// A command buffer that is being recorded. Its commands take effect only in a submission, whose maker vouches that
/// the objects that they name are still alive.
pub(crate) struct Recorder<'a> {
    device: &'a ash::Device,
    buffer: vk::CommandBuffer,
}

impl Recorder<'_> {
    pub(crate) fn barrier(&self, Barrier { from, to }: Barrier) {
        let memory = [vk::MemoryBarrier::default().src_access_mask(from.writes).dst_access_mask(to.reads | to.writes)];
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the buffer is recording, and each access belongs to its stage.
        unsafe { self.device.cmd_pipeline_barrier(self.buffer, from.stages, to.stages, flags, &memory, &[], &[]) };
    }

    /// # Safety
    /// `set` is alive, written and laid out for `pipeline`, and the grid is within the device's limits.
    pub(crate) unsafe fn launch(&self, pipeline: &Pipeline, set: vk::DescriptorSet, [x, y, z]: [u32; 3]) {
        let compute = vk::PipelineBindPoint::COMPUTE;
        // SAFETY: the buffer is recording, and the caller vouches for the rest.
        unsafe {
            self.device.cmd_bind_pipeline(self.buffer, compute, *pipeline.raw);
            self.device.cmd_bind_descriptor_sets(self.buffer, compute, *pipeline.layout, 0, &[set], &[]);
            self.device.cmd_dispatch(self.buffer, x, y, z);
        }
    }

    /// # Safety
    /// Both slices are alive, do not overlap, and have at least `bytes`, which is not zero.
    pub(crate) unsafe fn copy(&self, from: Slice, to: Slice, bytes: u64) {
        let regions = [vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes }];
        // SAFETY: the buffer is recording, and the caller vouches for the rest.
        unsafe { self.device.cmd_copy_buffer(self.buffer, from.buffer, to.buffer, &regions) };
    }

    /// # Safety
    /// The slice is alive, not empty, and aligned to 4 at both ends.
    pub(crate) unsafe fn zero(&self, slice: Slice) {
        // SAFETY: the buffer is recording, and the caller vouches for the rest.
        unsafe { self.device.cmd_fill_buffer(self.buffer, slice.buffer, slice.offset, slice.range, 0) };
    }

    /// Notes the time at which all earlier commands are complete.
    ///
    /// # Safety
    /// `pool` holds timestamps, and the one at `index` is reset before each submission.
    pub(crate) unsafe fn timestamp(&self, pool: &Owned<vk::QueryPool>, index: u32) {
        // SAFETY: the buffer is recording, and the caller vouches for the rest.
        unsafe { self.device.cmd_write_timestamp(self.buffer, vk::PipelineStageFlags::BOTTOM_OF_PIPE, **pool, index) };
    }
}
