//! Naming, finding and opening devices.

#[cfg(any(feature = "vulkan", feature = "wgpu"))]
mod described;
mod description;
#[cfg_attr(not(any(feature = "vulkan", feature = "wgpu")), path = "no_gpu.rs")]
mod gpu;
mod listing;
pub(crate) mod measure;
mod selection;

use std::num::NonZeroUsize;

use raddle_backend::{Backend, DeviceKind};
use raddle_cpu::{Cpu, CpuOptions};
use raddle_sched::{Budgets, DeviceId, Machine};

pub use self::description::Description;
pub use self::listing::{Access, Listing, PhysicalDevice, Pool, list};
use self::measure::{Measure, measure};
pub use self::selection::{Api, DeviceName, Selection};
use crate::error::{Error, Result};
use crate::memory::{HostRoom, MemoryLimits, budgets};

/// Open devices, and the part that each is to play.
#[derive(Clone)]
pub struct Opened {
    /// The devices. The CPU is always among them, for any node that the others lack.
    pub machine: Machine,
    /// Those that get layers, in order.
    pub chosen: Vec<DeviceId>,
    /// The CPU.
    pub cpu: DeviceId,
    /// Why [`Selection::Auto`] has settled for the CPU, if it has.
    pub note: Option<String>,
    /// Whether the user has named the chosen devices, so that each must get work.
    pub(crate) is_named: bool,
    pub(crate) facts: Facts,
}

/// Where the host's room and the devices' rates come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Facts {
    /// Both are measured.
    Measured,
    /// The room is measured, and the machine has its rates.
    Rated,
    /// A description has given both.
    Described(HostRoom),
}

type Opening = std::result::Result<Box<dyn Backend>, String>;

impl Opened {
    /// Opens what `selection` names, and the CPU with `threads` threads. For [`Selection::Auto`] that is the best
    /// GPU; planning opens the others if it has a use for them.
    pub fn open(selection: &Selection, threads: Option<NonZeroUsize>) -> Result<Self> {
        Self::assemble(selection, threads, gpu::open_best, gpu::open)
    }

    fn assemble(
        selection: &Selection,
        threads: Option<NonZeroUsize>,
        open_best: impl FnOnce() -> Opening,
        open: impl Fn(DeviceName) -> Opening,
    ) -> Result<Self> {
        let (mut backends, mut note) = (Vec::new(), None);
        let mut cpu_turn = None;
        match selection {
            Selection::Auto => match open_best() {
                Ok(backend) => backends.push(backend),
                Err(reason) => note = Some(reason),
            },
            Selection::Named(names) => {
                for (turn, &name) in names.iter().enumerate() {
                    match name {
                        DeviceName::Cpu => cpu_turn = Some(turn),
                        DeviceName::Gpu(..) => backends.push(open(name).map_err(|reason| unusable(name, reason))?),
                    }
                }
            }
        }
        // The CPU follows the GPUs. It gets layers where it is named, or if there is no GPU.
        let cpu = DeviceId::new(backends.len());
        let mut chosen: Vec<DeviceId> = (0..backends.len()).map(DeviceId::new).collect();
        if cpu_turn.is_some() || chosen.is_empty() {
            chosen.insert(cpu_turn.unwrap_or(0).min(chosen.len()), cpu);
        }
        backends.push(open_cpu(threads)?);
        let is_named = *selection != Selection::Auto;
        Ok(Self { machine: Machine::new(backends)?, chosen, cpu, note, is_named, facts: Facts::Measured })
    }

    /// Every device of a machine of your own gets layers, by the rates that the machine has. Its first CPU, or else
    /// its last device, stands for the CPU.
    pub fn from_machine(machine: Machine) -> Self {
        let chosen: Vec<DeviceId> = machine.ids().collect();
        let cpu = chosen.iter().copied().find(|&device| machine[device].info().kind == DeviceKind::Cpu);
        let cpu = cpu.unwrap_or(DeviceId::new(chosen.len() - 1));
        Self { cpu, machine, chosen, note: None, is_named: true, facts: Facts::Rated }
    }

    /// Gives the machine its devices' measured rates, from the cache if it has them. Planning does so by itself where
    /// they matter.
    pub fn measure(&mut self, limits: &MemoryLimits) -> Result<()> {
        let budgets = self.budgets(limits)?;
        if self.facts == Facts::Measured { measure(&mut self.machine, &budgets, Measure::IfUnknown) } else { Ok(()) }
    }

    pub(crate) fn budgets(&self, limits: &MemoryLimits) -> Result<Budgets> {
        budgets(&self.machine, self.facts, limits)
    }

    /// Opens the real GPUs that [`Selection::Auto`] has passed over.
    pub(crate) fn widen(&mut self) -> Result<()> {
        if let (false, Facts::Measured, [best, _]) = (self.is_named, self.facts, self.machine.devices()) {
            gpu::open_others(best.info().name.parse()?).into_iter().try_for_each(|backend| self.add(backend))?;
        }
        Ok(())
    }

    /// Adds a GPU that gets no layers unless the cost model gives it some.
    fn add(&mut self, backend: Box<dyn Backend>) -> Result<()> {
        Ok(self.machine.add(backend).map(drop)?)
    }
}

fn unusable(name: DeviceName, reason: String) -> Error {
    Error::Device { device: name.to_string(), reason }
}

/// The CPU backend, with `threads` threads or else one for each physical core that the process may use.
pub fn open_cpu(threads: Option<NonZeroUsize>) -> Result<Box<dyn Backend>> {
    match Cpu::new(CpuOptions { threads, ..CpuOptions::default() }) {
        Ok(cpu) => Ok(Box::new(cpu)),
        Err(error) => Err(unusable(DeviceName::Cpu, error.to_string())),
    }
}

/// The backend of one device, for a [`Machine`] of your own.
pub fn open_backend(name: DeviceName) -> Result<Box<dyn Backend>> {
    match name {
        DeviceName::Cpu => open_cpu(None),
        DeviceName::Gpu(..) => gpu::open(name).map_err(|reason| unusable(name, reason)),
    }
}
