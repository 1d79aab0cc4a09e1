//! Timestamp queries, and the clock that puts them on the host's time scale.

use std::sync::Arc;
use std::time::Instant;

use ash::{ext, vk};
use raddle_backend::Fault;
use raddle_gpu::Clock;

use crate::device::{Device, Owned};
use crate::queue::{Queue, QueuePlace};
use crate::record::Recorder;

/// A row of timestamps that each run writes anew.
pub(crate) struct Timestamps {
    pool: Owned<vk::QueryPool>,
    count: u32,
}

impl Timestamps {
    /// `None` if the queue has no timestamps.
    pub(crate) fn new(device: &Arc<Device>, queue: QueuePlace, count: usize) -> Result<Option<Self>, Fault> {
        if queue.timestamp_bits == 0 || count == 0 {
            return Ok(None);
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(count as u32);
        // SAFETY: the count is not zero.
        let pool = device.create("vkCreateQueryPool", |raw| unsafe { raw.create_query_pool(&info, None) })?;
        Ok(Some(Self { pool, count: count as u32 }))
    }

    /// Makes them ready for a submission. The host does it, since a queue that only copies cannot.
    ///
    /// # Safety
    /// No submission that writes them is running.
    pub(crate) unsafe fn reset(&self) {
        // SAFETY: resets by the host are enabled, and the caller vouches for the rest.
        unsafe { self.pool.device.raw.reset_query_pool(*self.pool, 0, self.count) };
    }

    /// Records the writing of one timestamp.
    ///
    /// # Safety
    /// A submission writes each of them once, after a [`reset`](Self::reset).
    pub(crate) unsafe fn write(&self, recorder: &Recorder<'_>, index: u32) {
        // SAFETY: the caller's promise.
        unsafe { recorder.timestamp(&self.pool, index) };
    }

    /// What the last submission, which is complete, wrote.
    pub(crate) fn read(&self) -> Result<Vec<u64>, Fault> {
        let mut ticks = vec![0u64; self.count as usize];
        // Only this flag orders the read after the writes; a semaphore does not promise that results are available.
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: there is room for 64 bits of each query, and the submission wrote them all.
        self.pool.device.call("vkGetQueryPoolResults", |raw| unsafe {
            raw.get_query_pool_results(*self.pool, 0, &mut ticks, flags)
        })?;
        Ok(ticks)
    }
}

/// Reads the counter of a device that has timestamps. Where the host cannot read it directly, this waits for the queue
/// to write a timestamp, and is late by the time that a sleeper takes to wake.
pub(crate) fn read_clock(device: &Arc<Device>, queue: &Queue) -> Result<Clock, Fault> {
    let hardware = &device.hardware;
    let (ticks, instant) = if hardware.has_readable_clock {
        let api = ext::calibrated_timestamps::Device::new(&device.instance.raw, &device.raw);
        let domains = [vk::CalibratedTimestampInfoEXT::default().time_domain(vk::TimeDomainEXT::DEVICE)];
        // An `Instant` cannot be made from a reading of the host's clock, so the device's is taken between two.
        let before = Instant::now();
        // SAFETY: the extension is enabled, and offers this domain.
        let (ticks, _) =
            device.call("vkGetCalibratedTimestampsEXT", |_| unsafe { api.get_calibrated_timestamps(&domains) })?;
        (ticks[0], before + before.elapsed() / 2)
    } else {
        let probe = Timestamps::new(device, queue.place, 1)?
            .ok_or_else(|| Fault::Invalid("the queue has no timestamps".to_owned()))?;
        // SAFETY: nothing uses them yet.
        unsafe { probe.reset() };
        // SAFETY: there is only one, and it is reset.
        queue.run_now(|recorder| unsafe { probe.write(recorder, 0) })?;
        let instant = Instant::now();
        (probe.read()?[0], instant)
    };
    let tick_nanoseconds = hardware.properties.limits.timestamp_period.into();
    Ok(Clock { instant, ticks, tick_nanoseconds, bits: queue.place.timestamp_bits })
}
