//! What the process's engines have planned to take.
//!
//! The system's counts lag behind that: a KV cache takes RAM only as it fills, a size class is allocated on first use,
//! and a driver may not know what another connection to it holds. So each engine's plan is noted here while it lives.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use raddle_backend::{Device, Heap, Usage};
use raddle_sched::{Budgets, Claim, Machine, PoolId, Purpose};

use super::{HostRoom, overhead};
use crate::devices::Facts;

static ALL: Mutex<Vec<Weak<Promise>>> = Mutex::new(Vec::new());

/// Keeps a plan's memory out of later plans' budgets, until it is dropped.
pub(crate) struct Reservation {
    _promise: Arc<Promise>,
}

struct Promise {
    /// The host's room before any of the living engines was loaded.
    before: HostRoom,
    /// What it takes of the host's three counts, and how much of the first is in the file cache.
    resident: u64,
    committed: u64,
    addresses: u64,
    mapped: u64,
    heaps: Vec<Share>,
    facts: Facts,
}

/// What a plan takes of one heap.
struct Share {
    device: Device,
    usage: Usage,
    heap: String,
    bytes: u64,
}

impl Reservation {
    /// For `claims` on `machine`, which has these `budgets`.
    pub(crate) fn new(machine: &Machine, facts: Facts, budgets: &Budgets, claims: &[Claim]) -> Self {
        let taken = budgets.taken(claims);
        let total = |pool: PoolId| taken[pool.index()] + overhead(machine, budgets, pool, taken[pool.index()]);
        let (mut pools, mut heaps) = (Vec::new(), Vec::new());
        for &Claim { device, usage, .. } in claims {
            let pool = budgets.pool_of(device, usage);
            if !pools.contains(&pool) {
                pools.push(pool);
                let share =
                    |heap: Heap| Share { device: machine[device].clone(), usage, heap: heap.id, bytes: total(pool) };
                heaps.extend(machine[device].heap(usage).map(share));
            }
        }
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|promise| promise.strong_count() > 0);
        let promise = Arc::new(Promise {
            before: all.iter().find_map(Weak::upgrade).map_or_else(HostRoom::now, |earlier| earlier.before),
            resident: total(PoolId::RESIDENT),
            committed: total(PoolId::COMMITTED),
            addresses: total(PoolId::ADDRESS_SPACE),
            mapped: claims.iter().filter(|it| it.purpose == Purpose::MappedWeights).map(|it| it.bytes).sum(),
            heaps,
            facts,
        });
        all.push(Arc::downgrade(&promise));
        Self { _promise: promise }
    }
}

/// The reservations that a new plan must leave alone.
pub(super) struct Reserved {
    promises: Vec<Arc<Promise>>,
    facts: Facts,
}

/// What is reserved of a heap, and how much of that its backends have allocated.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    pub(super) promised: u64,
    pub(super) allocated: u64,
}

impl Reserved {
    /// For a machine whose facts come from there. A described one has no engines.
    pub(super) fn now(facts: Facts) -> Self {
        let all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        let promises = all.iter().filter(|_| !matches!(facts, Facts::Described(_))).filter_map(Weak::upgrade);
        Self { promises: promises.collect(), facts }
    }

    /// The host's `room` as it will be once every engine holds all that it has planned.
    pub(super) fn host_room(&self, room: HostRoom) -> HostRoom {
        let Some(before) = self.promises.first().map(|promise| promise.before) else { return room };
        let sum = |part: fn(&Promise) -> u64| self.promises.iter().map(|it| part(it)).fold(0, u64::saturating_add);
        let left = |now: Option<u64>, before: Option<u64>, taken| Some(now?.min(before.or(now)?.saturating_sub(taken)));
        let resident = sum(|it| it.resident);
        // The system calls the file cache available even where it is in use. It holds the mapped weights for good, and
        // the others until they are packed.
        let mapped = sum(|it| it.mapped);
        let cached = mapped.max(room.in_files.saturating_sub(before.in_files));
        let counted = room.in_use.saturating_sub(before.in_use).saturating_sub(cached);
        HostRoom {
            available: room.available.saturating_sub(resident.saturating_sub(counted).max(mapped)),
            committable: left(room.committable, before.committable, sum(|it| it.committed)),
            address_space: left(room.address_space, before.address_space, sum(|it| it.addresses)),
            in_use: room.in_use.max(before.in_use.saturating_add(resident)),
            ..room
        }
    }

    /// What engines hold of a `heap` of `device`. The backends of a program's own machine may call their heaps anything,
    /// so there only the same device counts.
    pub(super) fn of(&self, device: &Device, heap: &Heap) -> Held {
        let is_same = |a: &Device, b: &Device| std::ptr::addr_eq(a.backend(), b.backend());
        let (mut held, mut counted) = (Held::default(), Vec::new());
        for promise in &self.promises {
            let are_known = [promise.facts, self.facts] == [Facts::Measured; 2];
            for share in
                promise.heaps.iter().filter(|it| it.heap == heap.id && (are_known || is_same(&it.device, device)))
            {
                held.promised += share.bytes;
                if !counted.iter().any(|other| is_same(other, &share.device)) {
                    counted.push(share.device.clone());
                    held.allocated += share.device.heap(share.usage).map_or(0, |heap| heap.allocated);
                }
            }
        }
        held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_engine_has_not_touched_yet_is_missing_from_the_room_all_the_same() {
        let before = HostRoom { available: 1000, committable: Some(800), address_space: None, in_use: 50, in_files: 0 };
        let (heaps, facts) = (Vec::new(), Facts::Measured);
        let promise = Promise { before, resident: 400, committed: 300, addresses: 300, mapped: 100, heaps, facts };
        let reserved = Reserved { promises: vec![Arc::new(promise)], facts };
        let full = HostRoom { available: 600, committable: Some(500), in_use: 450, ..before };
        let half_loaded = HostRoom { available: 880, committable: Some(600), in_use: 270, ..before };
        let unpacked = HostRoom { committable: Some(500), in_use: 400, in_files: 350, ..before };
        for room in [before, half_loaded, unpacked, HostRoom { available: 700, ..full }] {
            assert_eq!(reserved.host_room(room), HostRoom { in_files: room.in_files, ..full });
        }
    }
}
