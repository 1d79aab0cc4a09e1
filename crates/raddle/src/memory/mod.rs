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

/// What the program needs besides its plan's buffers, at most: a tokenizer, pipelines, staging and threads.
const PROGRAM_BYTES: u64 = 256 << 20;

/// What a GPU's allocator may waste.
const ALLOCATOR_BYTES: u64 = 32 << 20;

/// The budgets for a plan on `machine`.
pub(crate) fn budgets(machine: &Machine, host: &HostRoom, limits: &MemoryLimits) -> Result<Budgets> {
    // No margin takes more than a small share of a small budget.
    let less = |bytes: u64, margin: u64| bytes - margin.min(bytes / 8);
    let mut budgets = Budgets::new(machine);
    // Other programs' needs grow while this one runs, and so does the driver's own.
    for (id, budget) in Vec::from_iter(budgets.pools().map(|(id, pool)| (id, pool.budget))) {
        budgets.lower(id, if budget == u64::MAX { budget } else { less(budget, (budget / 32).min(PROGRAM_BYTES)) });
    }
    budgets.lower(PoolId::RESIDENT, less(host.available, (host.available / 16).clamp(PROGRAM_BYTES, 1 << 30)));
    for (pool, room) in [(PoolId::COMMITTED, host.committable), (PoolId::ADDRESS_SPACE, host.address_space)] {
        budgets.lower(pool, room.map_or(u64::MAX, |room| less(room, PROGRAM_BYTES)));
    }
    for &(limited, bytes) in &limits.0 {
        match limited {
            Limited::Host => budgets.lower(PoolId::RESIDENT, less(bytes.saturating_sub(host.in_use), PROGRAM_BYTES)),
            Limited::Gpu(name) => {
                let device = machine.ids().find(|&device| machine[device].info().name == name.to_string());
                let unknown = || Error::Usage(format!("--memory-limit names {name}, which is not among the devices"));
                let device = device.ok_or_else(unknown)?;
                // Another engine may be on the device already.
                let held = machine[device].heap(Usage::Weights).map_or(0, |heap| heap.allocated);
                budgets
                    .lower(budgets.pool_of(device, Usage::Weights), less(bytes.saturating_sub(held), ALLOCATOR_BYTES));
            }
        }
    }
    Ok(budgets)
}
