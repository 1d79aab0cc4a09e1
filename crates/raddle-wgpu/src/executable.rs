//! A script with its pipelines and bind groups, encoded for each run.

use std::ops::Range;
use std::sync::Arc;

use raddle_backend::{Barriers, Bindings, Executable, Fault, Region, Span, Timing};
use raddle_gpu::{BoundLaunch, Clock, Resource, Script, Step};
use raddle_ir::Extents;
use wgpu::BufferUsages;

use crate::memory::{WgpuMemory, show_to_host};
use crate::pipeline::Pipeline;
use crate::receipt::Receipt;
use crate::timeline::{Pending, Timeline};
use crate::timestamps::{Timestamps, read_clock};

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
    /// The next run, if it has those counts again.
    ahead: Option<wgpu::CommandBuffer>,
    /// With its count before the last run and after.
    receipt: Option<(Arc<Receipt>, Range<u32>)>,
    timeline: Arc<Timeline>,
}

impl Replay {
    /// `pipelines` has one for each of the script's launches.
    pub(crate) fn new(
        timeline: &Arc<Timeline>,
        script: Script,
        pipelines: Vec<Arc<Pipeline>>,
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Self, Fault> {
        let context = &timeline.context;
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
        let (receipt, timeline) =
            (timeline.receipt(script.transfers.len())?.map(|receipt| (receipt, 0..0)), timeline.clone());
        Ok(Self {
            script,
            pipelines,
            groups,
            copies,
            readbacks,
            runs,
            timing,
            extents,
            live: None,
            ahead: None,
            receipt,
            timeline,
        })
    }

    fn encode(&self, encoder: &mut wgpu::CommandEncoder, live: &Extents) {
        let stamp = |encoder: &mut wgpu::CommandEncoder, index| {
            if let Some((timestamps, _)) = &self.timing {
                timestamps.write(encoder, index);
            }
        };
        self.receipt.iter().for_each(|(receipt, _)| receipt.open(encoder));
        stamp(encoder, 0);
        for (index, steps) in (1..).zip(&self.runs) {
            stretches(steps).for_each(|stretch| self.encode_stretch(encoder, stretch, live));
            stamp(encoder, index);
        }
        if let Some((receipt, _)) = &self.receipt {
            receipt.close(encoder);
        }
        show_to_host(encoder, &self.readbacks);
    }

    fn encode_stretch(&self, encoder: &mut wgpu::CommandEncoder, steps: &[Step], live: &Extents) {
        let receipt = self.receipt.as_ref().filter(|_| !self.timeline.context.sabotage.drops_pass());
        if let [Step::Transfer(index)] = *steps {
            let (transfer, (from, to)) = (&self.script.transfers[index], &self.copies[index]);
            encoder.copy_buffer_to_buffer(from, transfer.from.offset, to, transfer.to.offset, transfer.bytes(live));
            return receipt.into_iter().for_each(|(receipt, _)| receipt.witness(encoder, index));
        }
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
        for index in steps.iter().filter_map(launch) {
            let [x, y, z] = self.script.launches[index].workgroups;
            pass.set_pipeline(&self.pipelines[index].raw);
            pass.set_bind_group(0, &self.groups[index], &[]);
            pass.dispatch_workgroups(x, y, z);
        }
        if let Some((receipt, _)) = receipt {
            receipt.count(&mut pass);
        }
    }
}

fn launch(step: &Step) -> Option<usize> {
    if let Step::Launch(index) = *step { Some(index) } else { None }
}

/// Single copies, and launches that follow each other, which share a pass.
fn stretches(steps: &[Step]) -> impl Iterator<Item = &[Step]> {
    steps.chunk_by(|a, b| launch(a).and(launch(b)).is_some())
}

impl Executable for Replay {
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault> {
        let context = &self.timeline.context;
        let is_repeat = self.live.take() == Some(*live);
        let ahead = self.ahead.take().filter(|_| is_repeat);
        let commands = ahead.map_or_else(|| context.encode(|encoder| self.encode(encoder, live)), Ok)?;
        if !is_repeat {
            context.attempt(|| {
                context.queue.write_buffer(&self.extents.buffer, 0, bytemuck::cast_slice(&live.0));
                Ok(())
            })?;
        }
        let submission = context.submit(commands)?;
        if let Some((_, passes)) = &mut self.receipt {
            let own = self.runs.iter().flat_map(|steps| stretches(steps)).filter_map(|stretch| launch(&stretch[0]));
            *passes = passes.end..passes.end.wrapping_add(own.count() as u32 + 1);
        }
        self.live = Some(*live);
        self.timeline.push(Pending { value, submission, receipt: self.receipt.clone() });
        // Counts that came twice will probably come again, and encoding costs nothing while the device is busy. An
        // error here must not pass for this run's; the next one meets it again.
        if is_repeat {
            self.ahead = context.encode(|encoder| self.encode(encoder, live)).ok();
        }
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
