//! A script with its pipelines and bind groups, encoded for each run.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use raddle_backend::{Barriers, Bindings, Executable, Fault, Region, Span, Timing};
use raddle_gpu::{BoundLaunch, Clock, Resource, Script, Step};
use raddle_ir::Extents;
use wgpu::BufferUsages;

use crate::context::Context;
use crate::memory::{WgpuMemory, show_to_host};
use crate::pipeline::Pipeline;
use crate::timestamps::{Timestamps, read_clock};

/// For each value on the timeline that is not yet known to be reached, wgpu's number for its submission.
pub(crate) type Pending = Mutex<VecDeque<(u64, u64)>>;

pub(crate) struct Replay {
    script: Script,
    /// For each launch.
    pipelines: Vec<Arc<Pipeline>>,
    /// For each launch.
    groups: Vec<wgpu::BindGroup>,
    /// The source and the destination of each transfer.
    copies: Vec<(wgpu::Buffer, wgpu::Buffer)>,
    /// The buffers that the host reads afterwards.
    readbacks: Vec<wgpu::Buffer>,
    /// The steps in order, in runs that each end with a timestamp: the intervals, or else one run of everything.
    runs: Vec<Vec<Step>>,
    timing: Option<(Timestamps, Clock)>,
    extents: WgpuMemory,
    /// The row counts in `extents`.
    live: Option<Extents>,
    pending: Arc<Pending>,
    context: Arc<Context>,
}

impl Replay {
    /// `pipelines` has one for each of the script's launches.
    pub(crate) fn new(
        context: &Arc<Context>,
        pending: &Arc<Pending>,
        script: Script,
        pipelines: Vec<Arc<Pipeline>>,
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Self, Fault> {
        let extents =
            WgpuMemory::new(context, size_of::<Extents>() as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        let mut readbacks = Vec::new();
        let mut find = |region: Region, usage: BufferUsages| {
            let buffer = WgpuMemory::find(context, memory, region.buffer)?;
            if !buffer.usage().contains(usage) {
                return Err(Fault::Invalid(format!("{region} is a staging buffer, and cannot be used as {usage:?}")));
            }
            if buffer.usage().contains(BufferUsages::MAP_READ) && !readbacks.contains(buffer) {
                readbacks.push(buffer.clone());
            }
            Ok(buffer)
        };
        let mut bind = |(launch, pipeline): (&BoundLaunch, &Arc<Pipeline>)| {
            let entry = |(binding, resource): (u32, &Resource)| {
                let range = match *resource {
                    Resource::Extents => extents.buffer.as_entire_buffer_binding(),
                    Resource::Storage(region, _) => wgpu::BufferBinding {
                        buffer: find(raddle_gpu::check_binding(region, &context.limits)?, BufferUsages::STORAGE)?,
                        offset: region.offset,
                        size: wgpu::BufferSize::new(region.bytes),
                    },
                };
                Ok(wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) })
            };
            let entries = (0..).zip(&launch.resources).map(entry).collect::<Result<Vec<_>, Fault>>()?;
            let (label, layout) = (Some(launch.name.as_str()), &pipeline.group_layout);
            Ok(context.device.create_bind_group(&wgpu::BindGroupDescriptor { label, layout, entries: &entries }))
        };
        let groups = context.attempt(|| script.launches.iter().zip(&pipelines).map(&mut bind).collect())?;
        let copies = script.transfers.iter().map(|transfer| {
            transfer.check_ends::<WgpuMemory>(memory)?;
            Ok((
                find(transfer.from, BufferUsages::COPY_SRC)?.clone(),
                find(transfer.to, BufferUsages::COPY_DST)?.clone(),
            ))
        });
        let copies = copies.collect::<Result<_, Fault>>()?;

        let timing = match timing {
            Timing::On => Timestamps::new(context, script.intervals.len() + 1)?.zip(read_clock(context)?),
            Timing::Off => None,
        };
        let runs: Vec<Vec<Step>> = script.intervals.iter().map(|interval| interval.phases.concat()).collect();
        let runs = if timing.is_some() { runs } else { vec![runs.concat()] };
        let (pending, context) = (pending.clone(), context.clone());
        Ok(Self { script, pipelines, groups, copies, readbacks, runs, timing, extents, live: None, pending, context })
    }

    fn encode(&self, encoder: &mut wgpu::CommandEncoder, live: &Extents) {
        let stamp = |encoder: &mut wgpu::CommandEncoder, index| {
            if let Some((timestamps, _)) = &self.timing {
                timestamps.write(encoder, index);
            }
        };
        stamp(encoder, 0);
        for (index, steps) in (1..).zip(&self.runs) {
            self.encode_steps(encoder, steps, live);
            stamp(encoder, index);
        }
        show_to_host(encoder, &self.readbacks);
    }

    /// Launches that follow each other share a pass.
    fn encode_steps(&self, encoder: &mut wgpu::CommandEncoder, steps: &[Step], live: &Extents) {
        let mut open_pass = None;
        for step in steps {
            match *step {
                Step::Launch(index) => {
                    let begin =
                        || encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default()).forget_lifetime();
                    let (pass, [x, y, z]) =
                        (open_pass.get_or_insert_with(begin), self.script.launches[index].workgroups);
                    pass.set_pipeline(&self.pipelines[index].raw);
                    pass.set_bind_group(0, &self.groups[index], &[]);
                    pass.dispatch_workgroups(x, y, z);
                }
                Step::Transfer(index) => {
                    open_pass = None;
                    let (transfer, (from, to)) = (&self.script.transfers[index], &self.copies[index]);
                    encoder.copy_buffer_to_buffer(
                        from,
                        transfer.from.offset,
                        to,
                        transfer.to.offset,
                        transfer.bytes(live),
                    );
                }
            }
        }
    }
}

impl Executable for Replay {
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault> {
        let is_stale = self.live.take() != Some(*live);
        let submission = self.context.submit(|encoder| {
            if is_stale {
                self.context.queue.write_buffer(&self.extents.buffer, 0, bytemuck::cast_slice(&live.0));
            }
            self.encode(encoder, live);
        })?;
        self.live = Some(*live);
        self.pending.lock().push_back((value, submission));
        Ok(())
    }

    fn barriers(&self) -> Barriers {
        // WebGPU runs commands as if one after another.
        Barriers::Everywhere
    }

    fn spans(&mut self) -> Result<Vec<Span>, Fault> {
        let Some((timestamps, clock)) = self.timing.as_mut().filter(|_| self.live.is_some()) else {
            return Ok(Vec::new());
        };
        // SAFETY: spans are asked for only when the last submission is complete.
        let ticks = unsafe { timestamps.read() }?;
        Ok(clock.spans(&self.script, &ticks))
    }
}
