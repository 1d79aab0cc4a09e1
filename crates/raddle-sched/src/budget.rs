//! The pools of memory, how much of each may be taken, and what a buffer counts against.

use std::collections::HashMap;

use raddle_backend::{DeviceKind, Usage};

use crate::machine::{DeviceId, Machine};

raddle_ir::id_type!(
    /// A pool's place in its [`Budgets`].
    PoolId,
    "pool "
);

impl PoolId {
    /// The host's RAM. The memory of an integrated GPU is a part of it.
    pub const RESIDENT: Self = Self::new(0);
    /// The private memory that the system will promise, touched or not. A mapped file takes none.
    pub const COMMITTED: Self = Self::new(1);
    /// The process's addresses.
    pub const ADDRESS_SPACE: Self = Self::new(2);
}

/// A physical pool of memory, or one of the system's counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// For messages.
    pub name: String,
    /// How much more may be taken; `u64::MAX` for no limit.
    pub budget: u64,
}

/// What some memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Purpose {
    /// Weights that were copied from their file.
    Weights,
    /// Weights that are read in the system's cache of their file.
    MappedWeights,
    /// Weights that are read from the disk as they are needed. They count against no pool.
    PagedWeights,
    /// States, such as KV pools.
    State,
    /// Arenas and ring slots.
    Activations,
}

/// Memory that a session holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The device that holds it.
    pub device: DeviceId,
    /// How it is allocated.
    pub usage: Usage,
    /// What it is for.
    pub purpose: Purpose,
    /// Its size.
    pub bytes: u64,
}

/// The pools of a machine. A byte may count against several, as an integrated GPU's does against its driver's limit
/// and the host's RAM, but against each only once, whatever API allocates it.
#[derive(Clone, Debug)]
pub struct Budgets {
    pools: Vec<Pool>,
    /// The pools that an allocation counts against, the one that would refuse it first.
    routes: HashMap<(DeviceId, Usage), Vec<PoolId>>,
}

impl Budgets {
    /// The pools of `machine`, with what its backends say is available. The host's have no limit until they are
    /// [lowered](Self::lower).
    pub fn new(machine: &Machine) -> Self {
        let host = ["host memory", "the commit limit", "address space"];
        let mut pools = Vec::from(host.map(|name| Pool { name: name.to_owned(), budget: u64::MAX }));
        let (mut heaps, mut routes) = (HashMap::new(), HashMap::new());
        for id in machine.ids() {
            let info = machine[id].info();
            for usage in [Usage::Weights, Usage::State, Usage::Work, Usage::Upload, Usage::Readback] {
                let Some(heap) = machine[id].heap(usage) else {
                    routes.insert((id, usage), vec![PoolId::COMMITTED, PoolId::RESIDENT, PoolId::ADDRESS_SPACE]);
                    continue;
                };
                let is_main = machine[id].heap(Usage::Weights).is_some_and(|main| main.id == heap.id);
                let own = *heaps.entry(heap.id).or_insert_with(|| {
                    let name = if is_main { info.name.clone() } else { format!("{} {usage:?}", info.name) };
                    pools.push(Pool { name: name.to_lowercase(), budget: u64::MAX });
                    PoolId::new(pools.len() - 1)
                });
                let budget = &mut pools[own.index()].budget;
                *budget = heap.available.map_or(*budget, |available| available.min(*budget));
                // Linux does not count what a driver in the kernel allocates as committed.
                let is_committed = heap.is_host_memory && (cfg!(windows) || info.kind == DeviceKind::Software);
                let is_mapped = heap.is_host_memory || matches!(usage, Usage::Upload | Usage::Readback);
                let also = [
                    is_committed.then_some(PoolId::COMMITTED),
                    heap.is_host_memory.then_some(PoolId::RESIDENT),
                    is_mapped.then_some(PoolId::ADDRESS_SPACE),
                ];
                routes.insert((id, usage), std::iter::once(own).chain(also.into_iter().flatten()).collect());
            }
        }
        Self { pools, routes }
    }

    /// Every pool.
    pub fn pools(&self) -> impl ExactSizeIterator<Item = (PoolId, &Pool)> {
        self.pools.iter().enumerate().map(|(index, pool)| (PoolId::new(index), pool))
    }

    /// The pool that would be the first to refuse a buffer of `device`.
    pub fn pool_of(&self, device: DeviceId, usage: Usage) -> PoolId {
        self.routes[&(device, usage)][0]
    }

    /// Whether `pool` is a GPU's own memory, as opposed to the host's counts and the part of the host's RAM that a GPU
    /// can reach.
    pub fn is_gpu_memory(&self, pool: PoolId) -> bool {
        pool > PoolId::ADDRESS_SPACE
            && self.routes.iter().any(|(key, pools)| key.1 == Usage::Weights && pools[0] == pool)
    }

    /// Makes `budget` the most that may be taken from `pool`, unless less may be already.
    pub fn lower(&mut self, pool: PoolId, budget: u64) {
        let old = &mut self.pools[pool.index()].budget;
        *old = budget.min(*old);
    }

    /// What `claims` take of each pool, in the order of the pools.
    pub fn taken<'a>(&self, claims: impl IntoIterator<Item = &'a Claim>) -> Vec<u64> {
        let mut taken = vec![0u64; self.pools.len()];
        for claim in claims {
            let pools: &[PoolId] = match claim.purpose {
                Purpose::PagedWeights => &[],
                Purpose::MappedWeights => &[PoolId::RESIDENT],
                Purpose::Weights | Purpose::State | Purpose::Activations => &self.routes[&(claim.device, claim.usage)],
            };
            pools.iter().for_each(|pool| taken[pool.index()] = taken[pool.index()].saturating_add(claim.bytes));
        }
        taken
    }

    /// Whether `claims` pass no budget.
    pub fn hold(&self, claims: &[Claim]) -> bool {
        self.taken(claims).into_iter().zip(&self.pools).all(|(taken, pool)| taken <= pool.budget)
    }
}

impl std::ops::Index<PoolId> for Budgets {
    type Output = Pool;

    fn index(&self, pool: PoolId) -> &Pool {
        &self.pools[pool.index()]
    }
}

/// Shows a number of bytes to three or four digits, in KiB, MiB or GiB.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let in_units = |shift: u32| self.0 as f64 / f64::from(1u32 << shift);
        f.pad(&match self.0 >> 20 {
            0 => format!("{:.0} KiB", in_units(10).ceil()),
            1..1024 => format!("{:.0} MiB", in_units(20)),
            _ => format!("{:.2} GiB", in_units(30)),
        })
    }
}
