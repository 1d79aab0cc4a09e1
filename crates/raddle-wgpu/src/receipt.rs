//! Proof that a submission has really run.
//!
//! wgpu takes a failed Metal command buffer, and the fence of a removed DirectX 12 device, for completed work. There,
//! each compute pass ends by adding one to a counter, which the submission's last command copies to the host.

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
    readable: WgpuMemory,
}

impl Receipt {
    pub(crate) fn new(context: &Arc<Context>, pipeline: &wgpu::ComputePipeline) -> Result<Self, Fault> {
        let counter = WgpuMemory::new(context, BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let readable = WgpuMemory::new(context, BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let group = context.attempt(|| {
            let entries = [wgpu::BindGroupEntry { binding: 0, resource: counter.buffer.as_entire_binding() }];
            let layout = &pipeline.get_bind_group_layout(0);
            Ok(context.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries }))
        })?;
        Ok(Self { pipeline: pipeline.clone(), group, counter, readable })
    }

    /// Encodes the end of a pass.
    pub(crate) fn count(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Encodes the end of a submission, with a pass of its own, so that even one that only copies changes the count.
    pub(crate) fn close(&self, encoder: &mut wgpu::CommandEncoder) {
        self.count(&mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default()));
        encoder.copy_buffer_to_buffer(&self.counter.buffer, 0, &self.readable.buffer, 0, None);
        show_to_host(encoder, std::slice::from_ref(&self.readable.buffer));
    }

    /// The passes that have run, modulo 2³².
    ///
    /// # Safety
    /// wgpu takes the last submission to be complete, and no other thread is reading.
    pub(crate) unsafe fn passes(&self) -> Result<u32, Fault> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.readable.to_vec() }?[0])
    }
}
