//! Naming, finding and opening devices.

#[cfg_attr(not(any(feature = "vulkan", feature = "wgpu")), path = "no_gpu.rs")]
mod gpu;
mod listing;
mod selection;

use std::num::NonZeroUsize;

use raddle_backend::{Backend, DeviceKind};
use raddle_cpu::{Cpu, CpuOptions};
use raddle_sched::{DeviceId, Machine};

pub use self::listing::{Access, Listing, PhysicalDevice, Pool, list};
pub use self::selection::{Api, DeviceName, Selection};
use crate::error::{Error, Result};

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
}

impl Opened {
    /// Opens what `selection` names, and the CPU with `threads` threads.
    pub fn open(selection: &Selection, threads: Option<NonZeroUsize>) -> Result<Self> {
        let (mut backends, mut note) = (Vec::new(), None);
        let mut cpu_turn = None;
        match selection {
            Selection::Auto => match gpu::open_best() {
                Ok(backend) => backends.push(backend),
                Err(reason) => note = Some(reason),
            },
            Selection::Named(names) => {
                for (turn, &name) in names.iter().enumerate() {
                    match name {
                        DeviceName::Cpu => cpu_turn = Some(turn),
                        DeviceName::Gpu(..) => backends.push(open_backend(name)?),
                    }
                }
            }
        }
        // The CPU is the machine's last device. It gets layers where it is named, or if there is no GPU.
        let cpu = DeviceId::new(backends.len());
        let mut chosen: Vec<DeviceId> = (0..backends.len()).map(DeviceId::new).collect();
        if cpu_turn.is_some() || chosen.is_empty() {
            chosen.insert(cpu_turn.unwrap_or(0).min(chosen.len()), cpu);
        }
        backends.push(open_cpu(threads)?);
        Ok(Self { machine: Machine::new(backends)?, chosen, cpu, note })
    }

    /// Every device of a machine of your own gets layers. Its first CPU, or else its last device, stands for the CPU.
    pub fn from_machine(machine: Machine) -> Self {
        let chosen: Vec<DeviceId> = machine.ids().collect();
        let cpu = chosen.iter().copied().find(|&device| machine[device].info().kind == DeviceKind::Cpu);
        Self { cpu: cpu.unwrap_or(DeviceId::new(chosen.len() - 1)), machine, chosen, note: None }
    }
}

/// The CPU backend, with `threads` threads or else one for each physical core that the process may use.
pub fn open_cpu(threads: Option<NonZeroUsize>) -> Result<Box<dyn Backend>> {
    match Cpu::new(CpuOptions { threads, ..CpuOptions::default() }) {
        Ok(cpu) => Ok(Box::new(cpu)),
        Err(error) => Err(Error::Device { device: DeviceName::Cpu.to_string(), reason: error.to_string() }),
    }
}

/// The backend of one device, for a [`Machine`] of your own.
pub fn open_backend(name: DeviceName) -> Result<Box<dyn Backend>> {
    match name {
        DeviceName::Cpu => open_cpu(None),
        DeviceName::Gpu(api, index) => {
            gpu::open(api, index).map_err(|reason| Error::Device { device: name.to_string(), reason })
        }
    }
}
