//! Which steps are known to be complete at some point.

use crate::machine::DeviceId;
use crate::plan::StepId;

/// For each device, its latest step that is complete. A queue completes its steps in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Clock(Vec<Option<StepId>>);

impl Clock {
    pub(super) fn new(devices: usize) -> Self {
        Self(vec![None; devices])
    }

    pub(super) fn includes(&self, device: DeviceId, step: StepId) -> bool {
        self.0[device.index()] >= Some(step)
    }

    /// Waits for `step` of `device`, which itself started at `start`.
    pub(super) fn wait_for(&mut self, device: DeviceId, step: StepId, start: &Self) {
        self.0.iter_mut().zip(&start.0).for_each(|(own, other)| *own = (*own).max(*other));
        self.0[device.index()] = self.0[device.index()].max(Some(step));
    }
}
