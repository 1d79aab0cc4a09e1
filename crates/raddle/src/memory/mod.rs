//! How much memory a model may take: what the system leaves, what the user allows, and a margin.

mod host;
mod limits;

use raddle_backend::Usage;
use raddle_sched::{Budgets, Machine, PoolId};

pub(crate) use self::host::HostRoom;
use self::limits::Limited;
pub use self::limits::MemoryLimits;
pub(crate) use self::limits::parse_size;
use crate::error::{Error, Result};

/// What the program holds besides a plan's buffers: code, threads and a tokenizer, and with a GPU also its driver,
/// pipelines and staging. Measured on Linux with NVIDIA's driver.
const PROGRAM_BYTES: [u64; 2] = [64 << 20, 256 << 20];

/// What that driver takes of the GPU itself, besides a hundredth of the buffers.
const DRIVER_BYTES: u64 = 128 << 20;

/// What `pool` holds besides `bytes` of a plan's buffers. It is never more than a small share of its `room`.
pub(crate) fn overhead(machine: &Machine, pool: PoolId, bytes: u64, room: u64) -> u64 {
    let has_gpu = machine.devices().iter().any(|device| !device.info().capabilities.runs_on_host);
    let own =
        if pool > PoolId::ADDRESS_SPACE { DRIVER_BYTES + bytes / 100 } else { PROGRAM_BYTES[usize::from(has_gpu)] };
    if bytes == 0 { 0 } else { own.min(room / 7) }
}

/// The budgets for the buffers of a plan on `machine`.
pub(crate) fn budgets(machine: &Machine, host: &HostRoom, limits: &MemoryLimits) -> Result<Budgets> {
    let mut budgets = Budgets::new(machine);
    // Other programs' needs grow while this one runs.
    budgets.lower(PoolId::RESIDENT, host.available - (host.available / 32).min(1 << 30));
    budgets.lower(PoolId::COMMITTED, host.committable.unwrap_or(u64::MAX));
    budgets.lower(PoolId::ADDRESS_SPACE, host.address_space.unwrap_or(u64::MAX));
    for &(limited, bytes) in &limits.0 {
        let (pool, held) = match limited {
            Limited::Host => (PoolId::RESIDENT, host.in_use),
            Limited::Gpu(name) => {
                let device = machine.ids().find(|&device| machine[device].info().name == name.to_string());
                let unknown = || Error::Usage(format!("--memory-limit names {name}, which is not among the devices"));
                let device = device.ok_or_else(unknown)?;
                // Another engine may be on the device already.
                let held = machine[device].heap(Usage::Weights).map_or(0, |heap| heap.allocated);
                (budgets.pool_of(device, Usage::Weights), held)
            }
        };
        budgets.lower(pool, bytes.saturating_sub(held));
    }
    for (pool, room) in Vec::from_iter(budgets.pools().map(|(id, pool)| (id, pool.budget))) {
        // Each thread and each arena of the allocator reserves far more than it touches.
        let reserved =
            if [PoolId::COMMITTED, PoolId::ADDRESS_SPACE].contains(&pool) { PROGRAM_BYTES[1].min(room / 8) } else { 0 };
        budgets.lower(
            pool,
            if room == u64::MAX { room } else { room - overhead(machine, pool, room, room).max(reserved) },
        );
    }
    Ok(budgets)
}
