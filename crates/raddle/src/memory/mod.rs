//! How much memory a model may take: what the system leaves, what the user allows, and a margin.

mod host;
mod limits;
mod reservations;

use raddle_backend::{Heap, Usage};
use raddle_sched::{Budgets, Machine, PoolId};

pub(crate) use self::host::{HostRoom, own_process};
use self::limits::Limited;
pub use self::limits::MemoryLimits;
pub(crate) use self::limits::parse_size;
pub(crate) use self::reservations::Reservation;
use self::reservations::{Held, Reserved};
use crate::devices::Facts;
use crate::error::{Error, Result};

/// What the program holds besides a plan's buffers: code, threads and a tokenizer, and with a GPU also its driver,
/// pipelines and staging. The most that was measured on Linux with NVIDIA's driver, whose share varies by 150 MiB.
const PROGRAM_BYTES: [u64; 2] = [64 << 20, 336 << 20];

/// What that driver takes of the GPU itself, besides a hundredth of the buffers.
const DRIVER_BYTES: u64 = 128 << 20;

/// What `pool` holds besides `bytes` of a plan's buffers. It is never more than a small share of its budget.
pub(crate) fn overhead(machine: &Machine, budgets: &Budgets, pool: PoolId, bytes: u64) -> u64 {
    let has_gpu = machine.devices().iter().any(|device| !device.info().capabilities.runs_on_host);
    let own = match pool {
        _ if bytes == 0 => 0,
        _ if pool <= PoolId::ADDRESS_SPACE => PROGRAM_BYTES[usize::from(has_gpu)],
        _ if budgets.is_gpu_memory(pool) => DRIVER_BYTES + bytes / 100,
        _ => bytes / 100,
    };
    own.min(budgets[pool].budget / 7)
}

/// The budgets for the buffers of a plan on `machine`, beside the engines that the process has.
pub(crate) fn budgets(machine: &Machine, facts: Facts, limits: &MemoryLimits) -> Result<Budgets> {
    let (mut budgets, reserved) = (Budgets::new(machine), Reserved::now(facts));
    let host = reserved.host_room(if let Facts::Described(room) = facts { room } else { HostRoom::now() });
    for (device, usage) in machine.ids().flat_map(|device| [(device, Usage::Weights), (device, Usage::Readback)]) {
        let Some(heap) = machine[device].heap(usage) else { continue };
        let (pool, Held { promised, allocated }) =
            (budgets.pool_of(device, usage), reserved.of(&machine[device], &heap));
        let less = |room: Option<u64>, bytes| room.map_or(u64::MAX, |room| room.saturating_sub(bytes));
        budgets.lower(pool, less(heap.available, promised.saturating_sub(allocated)).min(less(heap.size, promised)));
    }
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
                let held = |heap: Heap| heap.allocated.max(reserved.of(&machine[device], &heap).promised);
                (budgets.pool_of(device, Usage::Weights), machine[device].heap(Usage::Weights).map_or(0, held))
            }
        };
        budgets.lower(pool, bytes.saturating_sub(held));
    }
    for (pool, room) in Vec::from_iter(budgets.pools().map(|(id, pool)| (id, pool.budget))) {
        // Each thread and each arena of the allocator reserves far more than it touches.
        let spare =
            if [PoolId::COMMITTED, PoolId::ADDRESS_SPACE].contains(&pool) { PROGRAM_BYTES[1].min(room / 8) } else { 0 };
        budgets.lower(
            pool,
            if room == u64::MAX { room } else { room - overhead(machine, &budgets, pool, room).max(spare) },
        );
    }
    Ok(budgets)
}
