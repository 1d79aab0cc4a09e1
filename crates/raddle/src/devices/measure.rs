//! Each device's rates, measured once and kept in the user's cache folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use raddle_backend::{DeviceInfo, Usage};
use raddle_sched::{Budgets, Claim, DeviceId, Machine, Purpose, Rates, calibrate};
use serde::{Deserialize, Serialize};
use sysinfo::{Process, ProcessRefreshKind, System};

use crate::error::Result;
use crate::memory::own_process;

/// Past this much room, more does not change a measurement.
const AMPLE_BYTES: u64 = 2 << 30;

/// The share of the processors that other programs may take while a measurement still shows the devices' own speed.
const QUIET_SHARE: f32 = 0.15;

/// How long rates are kept if the processors were busy, and otherwise: nothing tells that a GPU was.
const BUSY_LIFE: Duration = Duration::from_hours(1);
const QUIET_LIFE: Duration = Duration::from_hours(30 * 24);

/// What the cache holds for a device.
#[derive(Serialize, Deserialize)]
struct Record {
    was_busy: bool,
    rates: Rates,
}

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
        let (rates, others_share) = with_others_share(|| calibrate(machine, device, room));
        let record = Record { rates: rates?, was_busy: others_share > QUIET_SHARE };
        machine.set_rates(device, record.rates);
        if let (Some(file), Ok(text)) = (cache_file(machine[device].info(), room), toml::to_string(&record)) {
            // Without the file, the next process measures again.
            file.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(file, text)).ok();
        }
    }
    Ok(())
}

/// The result of `work`, and the share of the processors that other programs took meanwhile.
fn with_others_share<T>(work: impl FnOnce() -> T) -> (T, f32) {
    let mut system = System::new();
    let mut refresh = || {
        system.refresh_cpu_usage();
        // In milliseconds. The process's usage would read as zero if it had not had a whole tick at the start.
        own_process(&mut system, ProcessRefreshKind::nothing().with_cpu()).map_or(0, Process::accumulated_cpu_time)
    };
    let (before, start) = (refresh(), Instant::now());
    let result = work();
    let own_cores = Duration::from_millis(refresh().saturating_sub(before)).div_duration_f32(start.elapsed());
    (result, system.global_cpu_usage() / 100.0 - own_cores / system.cpus().len().max(1) as f32)
}

/// What a measurement may take. A little room shows only the speed of caches, so each power of two has its own.
fn room(budgets: &Budgets, device: DeviceId) -> u64 {
    let counts = budgets.taken(&[Claim { device, usage: Usage::Weights, purpose: Purpose::Weights, bytes: 1 }]);
    let halves = budgets.pools().filter(|(id, _)| counts[id.index()] > 0).map(|(_, pool)| pool.budget / 2);
    1 << halves.fold(AMPLE_BYTES, u64::min).max(1).ilog2()
}

fn cached(machine: &Machine, device: DeviceId, room: u64) -> Option<Rates> {
    read(&cache_file(machine[device].info(), room)?, SystemTime::now())
}

/// The rates in `file`, unless they are too old by `now`, or as far ahead of a clock that has been set back.
fn read(file: &Path, now: SystemTime) -> Option<Rates> {
    let Record { was_busy, rates } = toml::from_slice(&std::fs::read(file).ok()?).ok()?;
    let age = now.duration_since(file.metadata().ok()?.modified().ok()?).unwrap_or_else(|ahead| ahead.duration());
    (rates.is_plausible() && age < if was_busy { BUSY_LIFE } else { QUIET_LIFE }).then_some(rates)
}

/// The description names the driver's version, or the processor's instruction set and threads. It does not name the
/// features that `RADDLE_GPU` turns off.
fn cache_file(info: &DeviceInfo, room: u64) -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), &info.name, &info.description, room, std::env::var_os("RADDLE_GPU")).hash(&mut hasher);
    Some(dirs::cache_dir()?.join("raddle").join("rates").join(format!("{:016x}.toml", hasher.finish())))
}

#[cfg(test)]
mod tests {
    use raddle_backend::DeviceKind;

    use super::*;

    #[test]
    fn rates_from_a_busy_machine_are_soon_forgotten() {
        let (file, rates) = (tempfile::NamedTempFile::new().unwrap(), Rates::typical(DeviceKind::Cpu));
        let known = [true, false].map(|was_busy| {
            std::fs::write(&file, toml::to_string(&Record { was_busy, rates }).unwrap()).unwrap();
            [0, 2, 1000].map(|hours| read(file.path(), SystemTime::now() + Duration::from_hours(hours)) == Some(rates))
        });
        assert_eq!(known, [[true, false, false], [true, true, false]]);
        assert_eq!(read(file.path(), SystemTime::now() - Duration::from_hours(1000)), None);
    }
}
