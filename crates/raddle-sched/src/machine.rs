//! The devices that a graph may run on.

use std::hash::BuildHasher;
use std::ops::Index;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::RwLock;
use raddle_backend::{Backend, Capabilities, Device, DeviceKind, Observer, Support};
use raddle_ir::{Blob, Kernel};

use crate::cost::Rates;
use crate::error::Error;

raddle_ir::id_type!(
    /// A device's place in its machine.
    DeviceId,
    "d"
);

/// A list of devices, and how fast each is. Clones share the devices.
#[derive(Clone)]
pub struct Machine {
    devices: Vec<Device>,
    facts: Vec<Facts>,
    observer: Option<Arc<dyn Observer>>,
}

#[derive(Clone)]
struct Facts {
    rates: Rates,
    /// The device itself, or the one whose transfer queue it is.
    owner: DeviceId,
    /// Its transfer queue, which is opened when a placement first streams to it.
    transfer_queue: Arc<OnceLock<Result<Option<Device>, raddle_backend::Error>>>,
    answers: Arc<RwLock<Answers>>,
}

/// What a backend has said of kernels, by a hash of their operands. Layers are alike, and every pass asks.
type Answers = HashMap<u64, Vec<(Kernel, Option<Support>)>>;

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
        let mut machine = Self { devices: Vec::new(), facts: Vec::new(), observer };
        backends.into_iter().try_for_each(|backend| machine.add(backend).map(drop))?;
        Ok(machine)
    }

    /// Opens one more device.
    pub fn add(&mut self, backend: Box<dyn Backend>) -> Result<DeviceId, Error> {
        let (owner, rates) = (DeviceId::new(self.devices.len()), Rates::typical(backend.info().kind));
        self.devices.push(Device::new(backend, self.observer.clone())?);
        self.facts.push(Facts { rates, owner, transfer_queue: Arc::default(), answers: Arc::default() });
        Ok(owner)
    }

    /// How fast `device` is taken to be: [typical](Rates::typical) for its kind, until it is set.
    pub fn rates(&self, device: DeviceId) -> &Rates {
        &self.facts[self.owner(device).index()].rates
    }

    /// Sets how fast `device` is taken to be.
    pub fn set_rates(&mut self, device: DeviceId, rates: Rates) {
        self.facts[device.index()].rates = rates;
    }

    /// The time from the end of a step on one device to the start of one on another that waits for it.
    pub(crate) fn hand_over_seconds(&self, from: DeviceId, to: DeviceId) -> f64 {
        let is_way_back = self.capabilities(to).runs_on_host && !self.capabilities(from).runs_on_host;
        self.rates(if is_way_back { from } else { to }).hand_over_seconds()
    }

    /// Whether `device` is a GPU whose driver resets it if a submission takes too long.
    pub fn has_watchdog(&self, device: DeviceId) -> bool {
        matches!(self[device].info().kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu)
    }

    /// This machine, and as further devices the transfer queues of those of `gpus` that have one.
    pub(crate) fn with_transfer_queues(&self, gpus: &[DeviceId]) -> Result<Self, Error> {
        let mut machine = self.clone();
        for gpu in self.ids().filter(|gpu| gpus.contains(gpu) && self.transfer_queue(*gpu).is_none()) {
            let facts = &self.facts[gpu.index()];
            if let Some(queue) = facts.transfer_queue.get_or_init(|| self[gpu].transfer_queue()).clone()? {
                machine.devices.push(queue);
                machine.facts.push(Facts { answers: Arc::default(), ..facts.clone() });
            }
        }
        Ok(machine)
    }

    pub(crate) fn transfer_queue(&self, device: DeviceId) -> Option<DeviceId> {
        self.ids().find(|&queue| queue != device && self.owner(queue) == device)
    }

    /// The device whose buffers `queue` uses as its own.
    pub(crate) fn owner(&self, queue: DeviceId) -> DeviceId {
        self.facts[queue.index()].owner
    }

    /// Whether `device` reads a weight that has no home layout there from `blob` itself, at no cost in memory.
    pub(crate) fn reads_in_place(&self, device: DeviceId, blob: &Blob) -> bool {
        self.capabilities(device).runs_on_host && !blob.is_derived() && blob.bytes().as_ptr().cast::<u32>().is_aligned()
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
        self.backend_support(device, kernel).filter(|support| fits(support.scratch_bytes))
    }

    /// The answer of [`Backend::support`].
    pub(crate) fn backend_support(&self, device: DeviceId, kernel: &Kernel) -> Option<Support> {
        let answers = &self.facts[device.index()].answers;
        let key = foldhash::fast::FixedState::default().hash_one((&kernel.operands, kernel.capacity));
        if let Some((_, answer)) = answers.read().get(&key).and_then(|alike| alike.iter().find(|it| it.0 == *kernel)) {
            return *answer;
        }
        let answer = self[device].backend().support(kernel);
        answers.write().entry(key).or_default().push((kernel.clone(), answer));
        answer
    }
}

impl Index<DeviceId> for Machine {
    type Output = Device;

    fn index(&self, device: DeviceId) -> &Device {
        &self.devices[device.index()]
    }
}
