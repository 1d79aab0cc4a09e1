//! Timestamp queries, and the clock that puts them on the host's time scale.

use std::sync::Arc;
use std::time::Instant;

use raddle_backend::Fault;
use raddle_gpu::Clock;
use wgpu::BufferUsages;

use crate::context::Context;
use crate::memory::{WgpuMemory, show_to_host};

/// What a device needs to write timestamps between commands.
pub(crate) const FEATURES: wgpu::Features =
    wgpu::Features::TIMESTAMP_QUERY.union(wgpu::Features::TIMESTAMP_QUERY_INSIDE_ENCODERS);

/// A row of timestamps that each run writes anew.
pub(crate) struct Timestamps {
    queries: wgpu::QuerySet,
    resolved: WgpuMemory,
    readable: WgpuMemory,
}

impl Timestamps {
    /// `None` if the device has no timestamps, or not that many.
    pub(crate) fn new(context: &Arc<Context>, count: usize) -> Result<Option<Self>, Fault> {
        let count = u32::try_from(count).ok().filter(|count| (1..=wgpu::QUERY_SET_MAX_QUERIES).contains(count));
        let Some(count) = count.filter(|_| context.device.features().contains(FEATURES)) else { return Ok(None) };
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
        let bytes = u64::from(count * wgpu::QUERY_SIZE);
        Ok(Some(Self {
            queries: context.attempt(|| Ok(context.device.create_query_set(&descriptor)))?,
            resolved: WgpuMemory::new(context, bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?,
            readable: WgpuMemory::new(context, bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
        }))
    }

    /// Encodes the writing of one timestamp, and after the last one their way to the host.
    pub(crate) fn write(&self, encoder: &mut wgpu::CommandEncoder, index: u32) {
        encoder.write_timestamp(&self.queries, index);
        if index + 1 == self.queries.count() {
            encoder.resolve_query_set(&self.queries, 0..self.queries.count(), &self.resolved.buffer, 0);
            encoder.copy_buffer_to_buffer(&self.resolved.buffer, 0, &self.readable.buffer, 0, None);
            show_to_host(encoder, std::slice::from_ref(&self.readable.buffer));
        }
    }

    /// What the last submission wrote.
    ///
    /// # Safety
    /// That submission is complete.
    pub(crate) unsafe fn read(&mut self) -> Result<Vec<u64>, Fault> {
        // SAFETY: no work uses the buffer, which is mapped only here.
        unsafe { self.readable.to_vec() }
    }
}

/// Reads the device's counter, if it has one, by waiting for the queue to write a timestamp. The reading is late by
/// the time that a sleeper takes to wake.
pub(crate) fn read_clock(context: &Arc<Context>) -> Result<Option<Clock>, Fault> {
    let Some(mut probe) = Timestamps::new(context, 1)? else { return Ok(None) };
    context.wait(context.submit(context.encode(|encoder| probe.write(encoder, 0))?)?)?;
    let instant = Instant::now();
    // SAFETY: the submission was waited for.
    let ticks = unsafe { probe.read() }?[0];
    Ok(Some(Clock { instant, ticks, tick_nanoseconds: context.queue.get_timestamp_period().into(), bits: u64::BITS }))
}
