//! Submitting command buffers, and sleeping until they are complete.

use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use parking_lot::Mutex;
use raddle_backend::Fault;

use crate::device::{Device, Owned};
use crate::instance::fault;
use crate::record::{Barrier, CommandBuffers, Recorder, Stages};

/// How long to pause when the driver has no memory even to wait.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// Enough for the threads that load weights.
const MOST_SPARES: usize = 16;

/// Where a queue is among a device's, and what it can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueuePlace {
    pub(crate) family: u32,
    pub(crate) index: u32,
    flags: vk::QueueFlags,
    /// The width of its timestamps; zero if it has none.
    pub(crate) timestamp_bits: u32,
}

impl QueuePlace {
    /// The first queue of each family.
    fn firsts(families: &[vk::QueueFamilyProperties]) -> impl Iterator<Item = Self> {
        let first = |(family, it): (u32, &vk::QueueFamilyProperties)| Self {
            family,
            index: 0,
            flags: it.queue_flags,
            timestamp_bits: it.timestamp_valid_bits,
        };
        (0..).zip(families).map(first)
    }

    /// A queue without graphics leaves the desktop responsive.
    pub(crate) fn for_compute(families: &[vk::QueueFamilyProperties]) -> Option<Self> {
        let able = Self::firsts(families).filter(|place| place.flags.contains(vk::QueueFlags::COMPUTE));
        able.min_by_key(|place| place.flags.contains(vk::QueueFlags::GRAPHICS))
    }

    /// The queue to copy on beside this one. A family that can do nothing else stands for the copy engines.
    pub(crate) fn for_transfer(self, families: &[vk::QueueFamilyProperties]) -> Option<Self> {
        let engines = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS;
        let sibling = (families[self.family as usize].queue_count > 1).then_some(Self { index: 1, ..self });
        let others = Self::firsts(families).filter(|place| place.family != self.family);
        let able =
            sibling.into_iter().chain(others).filter(|it| it.flags.intersects(engines | vk::QueueFlags::TRANSFER));
        // Families for video can copy too, and have a further flag.
        able.min_by_key(|place| (place.flags.intersects(engines), place.flags.as_raw().count_ones()))
    }

    /// All that this backend does on the queue.
    pub(crate) fn stages(self) -> Stages {
        if self.flags.contains(vk::QueueFlags::COMPUTE) { Stages::SHADER | Stages::TRANSFER } else { Stages::TRANSFER }
    }
}

/// One of the device's queues, with a timeline of its own.
pub(crate) struct Queue {
    pub(crate) place: QueuePlace,
    /// Counts the submissions of executables.
    timeline: Timeline,
    chores: Mutex<Chores>,
    /// Single command buffers that are not running. Loading a model makes thousands of programs of one copy, and a new
    /// pool costs NVIDIA's driver half a millisecond.
    spares: Mutex<Vec<CommandBuffers>>,
}

/// What the backend's own small jobs run with. They have their own timeline, whose values nobody else hands out.
struct Chores {
    commands: CommandBuffers,
    timeline: Timeline,
    submitted: u64,
}

impl Queue {
    /// `place` is one of the hardware's [queues](crate::survey::Hardware::queues).
    pub(crate) fn new(device: &Arc<Device>, place: QueuePlace) -> Result<Self, Fault> {
        let commands = CommandBuffers::new(device, place, 1)?;
        let chores = Chores { commands, timeline: Timeline::new(device)?, submitted: 0 };
        Ok(Self { place, timeline: Timeline::new(device)?, chores: Mutex::new(chores), spares: Mutex::default() })
    }

    /// So many command buffers for this queue, which may hold old commands.
    pub(crate) fn command_buffers(&self, count: usize) -> Result<CommandBuffers, Fault> {
        let spare = if count == 1 { self.spares.lock().pop() } else { None };
        spare.map_or_else(|| CommandBuffers::new(&self.timeline.0.device, self.place, count), Ok)
    }

    /// Keeps some of its [command buffers](Self::command_buffers) for another use.
    ///
    /// # Safety
    /// They are not running.
    pub(crate) unsafe fn recycle(&self, commands: CommandBuffers) {
        let mut spares = self.spares.lock();
        if commands.raw().len() == 1 && spares.len() < MOST_SPARES {
            spares.push(commands);
        }
    }

    /// Runs `commands`, then signals `value`. If it fails, they are not running.
    ///
    /// # Safety
    /// They are recorded and not running, all that they use stays alive until they are complete, and `value` is
    /// greater than any before.
    pub(crate) unsafe fn submit(&self, commands: &CommandBuffers, value: u64) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.signal_after(commands, &self.timeline, value) }
    }

    /// Sleeps until the submission that signals `value` is complete, or the device is lost.
    pub(crate) fn wait(&self, value: u64) -> Result<(), Fault> {
        self.timeline.wait(value).inspect_err(|_| self.drain())
    }

    /// Whether that submission is incomplete. A failure is left for the wait to find.
    pub(crate) fn is_running(&self, value: u64) -> bool {
        let semaphore = &self.timeline.0;
        // SAFETY: the semaphore is this device's, and a timeline.
        unsafe { semaphore.device.raw.get_semaphore_counter_value(**semaphore) }.is_ok_and(|reached| reached < value)
    }

    /// Runs what `record` records, after all earlier work, and sleeps until it is complete.
    pub(crate) fn run_now(&self, record: impl FnOnce(&Recorder<'_>)) -> Result<(), Fault> {
        let Chores { commands, timeline, submitted } = &mut *self.chores.lock();
        let all = self.place.stages();
        // SAFETY: the last chore was waited for under this lock.
        unsafe {
            commands.record(0, |recorder| {
                recorder.barrier(Barrier { from: all, to: all });
                record(recorder);
                recorder.barrier(Barrier { from: all, to: Stages::HOST });
            })
        }?;
        *submitted += 1;
        // SAFETY: the commands were just recorded, the value is new, and what `record` borrowed outlives the wait.
        unsafe { self.signal_after(commands, timeline, *submitted) }?;
        timeline.wait(*submitted).inspect_err(|_| self.drain())
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn signal_after(&self, commands: &CommandBuffers, timeline: &Timeline, value: u64) -> Result<(), Fault> {
        let (device, semaphores, values) = (&timeline.0.device, [*timeline.0], [value]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default().command_buffers(commands.raw()).signal_semaphores(&semaphores);
        let (queue, infos) = (device.lock_queue(self.place), [info.push_next(&mut values)]);
        // SAFETY: the queue is locked, and the caller vouches for the rest.
        let outcome =
            device.call("vkQueueSubmit", |raw| unsafe { raw.queue_submit(*queue, &infos, vk::Fence::null()) });
        drop(queue);
        outcome.inspect_err(|_| self.drain())
    }

    /// After a failed submission or wait, commands may still count as running, and the caller may free their memory
    /// next. This wait ends that, and returns in finite time even on a lost device.
    fn drain(&self) {
        let device = &self.timeline.0.device;
        let queue = device.lock_queue(self.place);
        // SAFETY: the queue is locked.
        unsafe { device.raw.queue_wait_idle(*queue) }.ok();
    }
}

/// A timeline semaphore.
struct Timeline(Owned<vk::Semaphore>);

impl Timeline {
    fn new(device: &Arc<Device>) -> Result<Self, Fault> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: timeline semaphores are enabled.
        device.create("vkCreateSemaphore", |raw| unsafe { raw.create_semaphore(&info, None) }).map(Self)
    }

    /// Sleeps until the counter has reached `value`, however short of memory the driver is.
    fn wait(&self, value: u64) -> Result<(), Fault> {
        let (device, semaphores, values) = (&self.0.device.raw, [*self.0], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        loop {
            // A wait on a lost device may report success, so the counter has the last word.
            // SAFETY: the semaphore is this device's, and a timeline.
            match unsafe {
                device.wait_semaphores(&info, u64::MAX).and_then(|()| device.get_semaphore_counter_value(*self.0))
            } {
                Ok(reached) if reached >= value => return Ok(()),
                Ok(_) => return Err(fault("vkGetSemaphoreCounterValue")(vk::Result::ERROR_DEVICE_LOST)),
                Err(vk::Result::TIMEOUT) => {}
                Err(vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY) => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                Err(error) => return Err(fault("vkWaitSemaphores")(error)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bits: 1 graphics, 2 compute, 4 transfer, 8 sparse binding, 0x20 video.
    fn places(families: &[(u32, u32)]) -> [Option<(u32, u32)>; 2] {
        let family = |&(flags, queue_count)| vk::QueueFamilyProperties {
            queue_flags: vk::QueueFlags::from_raw(flags),
            queue_count,
            ..Default::default()
        };
        let families: Vec<_> = families.iter().map(family).collect();
        let compute = QueuePlace::for_compute(&families);
        [compute, compute.and_then(|it| it.for_transfer(&families))].map(|it| it.map(|it| (it.family, it.index)))
    }

    #[test]
    fn copies_go_to_the_copy_engines_or_else_to_any_second_queue() {
        assert_eq!(places(&[(0xf, 16), (0x2c, 1), (0xc, 2), (0xe, 8)]), [Some((3, 0)), Some((2, 0))]);
        assert_eq!(places(&[(0xf, 1), (0xe, 4), (0x20, 1)]), [Some((1, 0)), Some((1, 1))]);
        assert_eq!(places(&[(0x7, 1), (0x7, 1)]), [Some((0, 0)), Some((1, 0))]);
        assert_eq!(places(&[(0xf, 1), (0x8, 1)]), [Some((0, 0)), None]);
    }
}
