//! A machine as a file describes it, to plan for without having it.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use raddle_backend::{DeviceKind, Usage};
use raddle_sched::{DeviceId, Rates};
use serde::{Deserialize, Serialize, Serializer};

use super::measure::{Measure, measure};
use super::{DeviceName, Facts, Opened, Selection, gpu, list};
use crate::error::{Error, Result};
use crate::memory::{HostRoom, MemoryLimits, budgets, parse_size};

/// More threads than any machine has cores.
const MAX_THREADS: usize = 4096;

/// A machine's memory and speeds. It parses from TOML and prints as TOML; `docs/memory.md` lists the keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    host: Host,
    #[serde(default, rename = "gpu", skip_serializing_if = "Vec::is_empty")]
    pub(super) gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Host {
    product: Option<String>,
    threads: Option<NonZeroUsize>,
    available: Bytes,
    committable: Option<Bytes>,
    address_space: Option<Bytes>,
    rates: Option<Rates>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Gpu {
    pub(super) name: DeviceName,
    pub(super) product: Option<String>,
    pub(super) kind: Kind,
    pub(super) available: Option<Bytes>,
    pub(super) binding_limit: Option<Bytes>,
    rates: Option<Rates>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Discrete,
    Integrated,
    Software,
}

/// Reads any size with a unit, and writes whole MiB.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Bytes(pub(super) u64);

impl TryFrom<String> for Bytes {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        parse_size(&text).map(Self).ok_or("a size has a unit, such as \"8 GiB\"")
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{} MiB", self.0 >> 20))
    }
}

impl FromStr for Description {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let description: Self =
            toml::from_str(text).map_err(|error| Error::Usage(error.to_string().trim_end().into()))?;
        for (index, gpu) in description.gpus.iter().enumerate() {
            if gpu.name == DeviceName::Cpu || description.gpus[..index].iter().any(|earlier| earlier.name == gpu.name) {
                return Err(Error::Usage(format!("the name {} is taken", gpu.name)));
            }
        }
        let mut rates = description.gpus.iter().map(|gpu| gpu.rates).chain([description.host.rates]).flatten();
        if !rates.all(|rates| rates.is_plausible()) {
            return Err(Error::Usage("a rate must be above zero, and a latency cannot be below it".to_owned()));
        } else if description.host.threads.is_some_and(|threads| threads.get() > MAX_THREADS) {
            return Err(Error::Usage(format!("a machine can have at most {MAX_THREADS} threads")));
        }
        Ok(description)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl Description {
    /// This machine as it is now. It opens each usable GPU, and measures every device afresh.
    pub fn of_this_machine() -> Result<Self> {
        let listing = list()?;
        let usable = listing.devices.iter().filter_map(|device| device.access.iter().find(|it| it.obstacle.is_none()));
        let names = usable.map(|access| access.name.parse()).collect::<Result<_>>()?;
        let (Opened { mut machine, cpu, .. }, room) = (Opened::open(&Selection::Named(names), None)?, HostRoom::now());
        let budgets = budgets(&machine, Facts::Measured, &MemoryLimits::default())?;
        measure(&mut machine, &budgets, Measure::Afresh)?;

        let gpu = |device: DeviceId| {
            let info = machine[device].info();
            let kind = match info.kind {
                DeviceKind::Cpu => return None,
                DeviceKind::DiscreteGpu => Kind::Discrete,
                DeviceKind::IntegratedGpu => Kind::Integrated,
                DeviceKind::Software => Kind::Software,
            };
            Some(Gpu {
                name: info.name.parse().ok()?,
                product: Some(info.description.clone()),
                kind,
                available: machine[device].heap(Usage::Weights).and_then(|heap| heap.available).map(Bytes),
                binding_limit: Some(Bytes(info.capabilities.binding_limit)),
                rates: Some(*machine.rates(device)),
            })
        };
        let host = Host {
            product: Some(machine[cpu].info().description.clone()),
            threads: None,
            available: Bytes(room.available),
            committable: room.committable.map(Bytes),
            address_space: room.address_space.map(Bytes),
            rates: Some(*machine.rates(cpu)),
        };
        Ok(Self { host, gpus: machine.ids().filter_map(gpu).collect() })
    }

    /// The described devices that `selection` names. They can be planned for, but nothing can be loaded on the GPUs.
    pub fn open(&self, selection: &Selection) -> Result<Opened> {
        let open = |name: DeviceName| {
            let found = self.gpus.iter().find(|gpu| gpu.name == name).ok_or("the description has no such device");
            found.map_err(str::to_owned).and_then(gpu::described)
        };
        let mut real = Vec::from_iter(self.gpus.iter().filter(|gpu| gpu.kind != Kind::Software));
        real.sort_by_key(|gpu| gpu.kind);
        let best = || gpu::described(real.first().ok_or("the description has no GPU")?);
        let mut opened = Opened::assemble(selection, self.host.threads, best, open)?;
        for gpu in real.iter().skip(1).filter(|_| *selection == Selection::Auto) {
            gpu::described(gpu).map_or(Ok(()), |backend| opened.add(backend))?;
        }
        for device in opened.machine.ids() {
            let gpu = self.gpus.iter().find(|gpu| gpu.name.to_string() == opened.machine[device].info().name);
            let rates = gpu.map_or(self.host.rates, |gpu| gpu.rates);
            opened.machine.set_rates(device, rates.unwrap_or(*opened.machine.rates(device)));
        }
        let [committable, address_space] = [self.host.committable, self.host.address_space].map(|it| Some(it?.0));
        let room = HostRoom { available: self.host.available.0, committable, address_space, in_use: 0, in_files: 0 };
        Ok(Opened { facts: Facts::Described(room), ..opened })
    }
}
