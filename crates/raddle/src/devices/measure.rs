//! Each device's rates, measured once and kept in the user's cache folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use raddle_backend::{DeviceInfo, Usage};
use raddle_sched::{Budgets, Claim, DeviceId, Machine, Purpose, Rates, calibrate};

use crate::error::Result;

/// Past this much room, more does not change a measurement.
const AMPLE_BYTES: u64 = 2 << 30;

/// Whether earlier measurements count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Measure {
    IfUnknown,
    Afresh,
}

/// Sets the rates of the devices that the cache knows, and tells whether that is all of them.
pub(crate) fn recall(machine: &mut Machine, budgets: &Budgets) -> bool {
    let known = Vec::from_iter(machine.ids().filter_map(|id| Some((id, cached(machine, id, room(budgets, id))?))));
    known.iter().for_each(|&(device, rates)| machine.set_rates(device, rates));
    known.len() == machine.ids().len()
}

/// Sets the rates of each device, measuring within `budgets`.
pub(crate) fn measure(machine: &mut Machine, budgets: &Budgets, when: Measure) -> Result<()> {
    for (device, room) in machine.ids().map(|device| (device, room(budgets, device))) {
        if let Some(rates) = cached(machine, device, room).filter(|_| when == Measure::IfUnknown) {
            machine.set_rates(device, rates);
            continue;
        }
        machine.set_rates(device, calibrate(machine, device, room)?);
        if let (Some(file), Ok(text)) =
            (cache_file(machine[device].info(), room), toml::to_string(machine.rates(device)))
        {
            // Without the file, the next process measures again.
            file.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(file, text)).ok();
        }
    }
    Ok(())
}

/// What a measurement may take. A little room shows only the speed of caches, so each power of two has its own.
fn room(budgets: &Budgets, device: DeviceId) -> u64 {
    let counts = budgets.taken(&[Claim { device, usage: Usage::Weights, purpose: Purpose::Weights, bytes: 1 }]);
    let halves = budgets.pools().filter(|(id, _)| counts[id.index()] > 0).map(|(_, pool)| pool.budget / 2);
    1 << halves.fold(AMPLE_BYTES, u64::min).max(1).ilog2()
}

fn cached(machine: &Machine, device: DeviceId, room: u64) -> Option<Rates> {
    toml::from_slice(&std::fs::read(cache_file(machine[device].info(), room)?).ok()?).ok().filter(Rates::is_plausible)
}

/// The description names the driver's version, or the processor's instruction set and threads.
fn cache_file(info: &DeviceInfo, room: u64) -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), &info.name, &info.description, room).hash(&mut hasher);
    Some(dirs::cache_dir()?.join("raddle").join("rates").join(format!("{:016x}.toml", hasher.finish())))
}
