//! Proof that a submission has really run.
//!
//! wgpu takes a failed Metal command buffer, and the fence of a removed DirectX 12 device, for completed work. There,
//! each compute pass ends by adding one to a counter, which the submission's last command copies to the host. Metal runs
//! copies in other command buffers than passes, so each copy is followed by one of the counter as its witness. Only the
//! write of the row counts, which wgpu submits itself, has none.

use std::ops::Range;
use std::sync::Arc;

use raddle_backend::Fault;
use wgpu::BufferUsages;

use crate::context::Context;
use crate::memory::{WgpuMemory, show_to_host};
use crate::pipeline::parse;

const BYTES: u64 = size_of::<u32>() as u64;

/// Compiles the shader that counts.
pub(crate) fn pipeline(context: &Context) -> Result<wgpu::ComputePipeline, Fault> {
    let module = parse(context, "receipt", include_str!("receipt.wgsl"))?;
    context.attempt(|| {
        Ok(context.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("receipt"),
            layout: None,
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions::default(),
            cache: None,
        }))
    })
}

/// Counts the passes of all the runs of one executable.
pub(crate) struct Receipt {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    counter: WgpuMemory,
    /// The count at the end, and then at each copy.
    readable: WgpuMemory,
    copies: usize,
}

impl Receipt {
    pub(crate) fn new(context: &Arc<Context>, pipeline: &wgpu::ComputePipeline, copies: usize) -> Result<Self, Fault> {
        let counter = WgpuMemory::new(context, BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let readable =
            WgpuMemory::new(context, BYTES * (1 + copies as u64), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let group = context.attempt(|| {
            let entries = [wgpu::BindGroupEntry { binding: 0, resource: counter.buffer.as_entire_binding() }];
            let layout = &pipeline.get_bind_group_layout(0);
            Ok(context.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries }))
        })?;
        Ok(Self { pipeline: pipeline.clone(), group, counter, readable, copies })
    }

    /// Encodes the end of a pass.
    pub(crate) fn count(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Encodes the start of a submission: a pass of its own, so that even one that only copies changes the count.
    pub(crate) fn open(&self, encoder: &mut wgpu::CommandEncoder) {
        self.count(&mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default()));
    }

    /// Encodes what follows the submission's copy with this number.
    pub(crate) fn witness(&self, encoder: &mut wgpu::CommandEncoder, copy: usize) {
        encoder.copy_buffer_to_buffer(&self.counter.buffer, 0, &self.readable.buffer, BYTES * (1 + copy as u64), BYTES);
    }

    /// Encodes the end of a submission.
    pub(crate) fn close(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.counter.buffer, 0, &self.readable.buffer, 0, BYTES);
        show_to_host(encoder, std::slice::from_ref(&self.readable.buffer));
    }

    /// Whether all of the last submission has run, which was to take the count, modulo 2³², through `passes`.
    ///
    /// # Safety
    /// wgpu takes that submission to be complete, and no other thread is reading.
    pub(crate) unsafe fn is_whole(&self, passes: &Range<u32>) -> Result<bool, Fault> {
        // SAFETY: the caller's promise.
        let counts: Vec<u32> = unsafe { self.readable.to_vec() }?;
        let is_fresh = |count: &u32| passes.end.wrapping_sub(*count) < passes.end.wrapping_sub(passes.start);
        Ok(counts[0] == passes.end && counts[1..=self.copies].iter().all(is_fresh))
    }
}
