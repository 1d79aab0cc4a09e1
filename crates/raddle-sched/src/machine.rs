//! The devices that a graph may run on.

use std::ops::Index;
use std::sync::Arc;

use raddle_backend::{Backend, Capabilities, Device, Observer, Support};
use raddle_ir::Kernel;

use crate::error::Error;

raddle_ir::id_type!(
    /// A device's place in its machine.
    DeviceId,
    "d"
);

/// A list of devices. Clones share them.
#[derive(Clone)]
pub struct Machine {
    devices: Vec<Device>,
}

impl Machine {
    /// Opens a device for each backend. A node that its preferred device cannot run goes to the first one that can.
    ///
    /// If the environment has `SANITIZE=1`, the sanitizer watches the devices, and ends the process at a hazard.
    pub fn new(backends: Vec<Box<dyn Backend>>) -> Result<Self, Error> {
        Self::with_observer(backends, raddle_sanitizer::from_environment())
    }

    /// Like [`new`](Self::new), but the devices report to `observer`, whatever the environment says.
    pub fn with_observer(backends: Vec<Box<dyn Backend>>, observer: Option<Arc<dyn Observer>>) -> Result<Self, Error> {
        if backends.is_empty() {
            return Err(Error::Usage("a machine needs at least one device".to_owned()));
        }
        let devices = backends.into_iter().map(|backend| Device::new(backend, observer.clone()));
        Ok(Self { devices: devices.collect::<Result<_, _>>()? })
    }

    /// The id of every device.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = DeviceId> + Clone + use<> {
        (0..self.devices.len()).map(DeviceId::new)
    }

    /// Every device.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub(crate) fn capabilities(&self, device: DeviceId) -> &Capabilities {
        &self[device].info().capabilities
    }

    /// What `kernel` needs on `device`, if the backend has it and everything fits a binding.
    pub(crate) fn support(&self, device: DeviceId, kernel: &Kernel) -> Option<Support> {
        let fits = |bytes: u64| bytes <= self.capabilities(device).binding_limit.min(i64::MAX as u64);
        kernel.operands.iter().all(|operand| fits(operand.bytes(&kernel.capacity))).then_some(())?;
        self[device].backend().support(kernel).filter(|support| fits(support.scratch_bytes))
    }
}

impl Index<DeviceId> for Machine {
    type Output = Device;

    fn index(&self, device: DeviceId) -> &Device {
        &self.devices[device.index()]
    }
}
