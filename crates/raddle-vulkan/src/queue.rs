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

/// The device's queue.
pub(crate) struct Queue {
    raw: Mutex<vk::Queue>,
    /// Counts the submissions of executables.
    timeline: Timeline,
    chores: Mutex<Chores>,
}

/// What the backend's own small jobs run with. They have their own timeline, whose values nobody else hands out.
struct Chores {
    commands: CommandBuffers,
    timeline: Timeline,
    submitted: u64,
}

impl Queue {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self, Fault> {
        // SAFETY: the device was created with one queue of this family.
        let raw = unsafe { device.raw.get_device_queue(device.hardware.queue_family, 0) };
        let chores =
            Chores { commands: CommandBuffers::new(device, 1)?, timeline: Timeline::new(device)?, submitted: 0 };
        Ok(Self { raw: Mutex::new(raw), timeline: Timeline::new(device)?, chores: Mutex::new(chores) })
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

    /// Runs what `record` records, after all earlier work, and sleeps until it is complete.
    pub(crate) fn run_now(&self, record: impl FnOnce(&Recorder<'_>)) -> Result<(), Fault> {
        let Chores { commands, timeline, submitted } = &mut *self.chores.lock();
        // SAFETY: the last chore was waited for under this lock.
        unsafe {
            commands.record(0, |recorder| {
                recorder.barrier(Barrier { from: Stages::DEVICE, to: Stages::DEVICE });
                record(recorder);
                recorder.barrier(Barrier { from: Stages::DEVICE, to: Stages::HOST });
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
        let (queue, infos) = (self.raw.lock(), [info.push_next(&mut values)]);
        // SAFETY: the queue is locked, and the caller vouches for the rest.
        let outcome =
            device.call("vkQueueSubmit", |raw| unsafe { raw.queue_submit(*queue, &infos, vk::Fence::null()) });
        drop(queue);
        outcome.inspect_err(|_| self.drain())
    }

    /// After a failed submission or wait, commands may still count as running, and the caller may free their memory
    /// next. This wait ends that, and returns in finite time even on a lost device.
    fn drain(&self) {
        let queue = self.raw.lock();
        // SAFETY: the queue is locked.
        unsafe { self.timeline.0.device.raw.queue_wait_idle(*queue) }.ok();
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
