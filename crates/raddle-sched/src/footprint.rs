//! The memory that a session will hold, worked out before any is allocated.

use std::collections::{BTreeMap, HashMap};

use raddle_backend::{ALIGNMENT, Usage};
use raddle_ir::{Extents, HomeLayout, Op, Origin, StageId, TensorId};

use crate::budget::{Claim, Purpose};
use crate::machine::DeviceId;
use crate::plan::{Holds, Plan};
use crate::planner::Planner;
use crate::seat::Seat;

/// A weight or a state, as one device holds it for all the plans.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    pub(crate) tensor: TensorId,
    pub(crate) home: Option<HomeLayout>,
    pub(crate) claim: Claim,
    /// Whether it is to stay in the file's cache, and runs only look up rows of it.
    pub(crate) is_mapped_table: bool,
    /// The stages that use it, ascending.
    pub(crate) stages: Vec<StageId>,
}

impl Planner {
    /// All the memory that a session with `slots` ring slots holds once it has prepared every
    /// [expected](Self::expect) size class.
    pub fn footprint(&self, slots: usize) -> Vec<Claim> {
        let activations =
            |device, usage, bytes| Claim { device, usage, purpose: Purpose::Activations, bytes: padded(bytes) };
        let arenas = self.arenas().into_iter().map(|((device, _), bytes)| activations(device, Usage::Work, bytes));
        let slot = self.expected.iter().flat_map(|plan| &plan.buffers).filter(|buffer| buffer.holds == Holds::Slot);
        let rings = slot.flat_map(|buffer| vec![activations(buffer.device, buffer.usage, buffer.bytes); slots]);
        self.residents().into_iter().map(|resident| resident.claim).chain(arenas).chain(rings).collect()
    }

    /// The weights and states of each stage. One that several stages use counts for the last.
    pub fn stage_claims(&self) -> Vec<Vec<Claim>> {
        let mut claims = vec![Vec::new(); self.seats.len()];
        for Resident { claim, stages, .. } in self.residents() {
            claims[stages[stages.len() - 1].index()].push(claim);
        }
        claims
    }

    /// The size of each device's first, second, ... arena. The expected plans share them, as their runs share a queue.
    pub(crate) fn arenas(&self) -> BTreeMap<(DeviceId, usize), u64> {
        let mut arenas = BTreeMap::new();
        for plan in &self.expected {
            for (buffer, key) in plan.buffers.iter().zip(plan.arena_keys()) {
                let Some(key) = key else { continue };
                let bytes = arenas.entry(key).or_insert(0);
                *bytes = buffer.bytes.max(*bytes);
            }
        }
        arenas
    }

    /// The weights and states, in the order of their first use.
    pub(crate) fn residents(&self) -> Vec<Resident> {
        let (mut residents, mut known) = (Vec::<Resident>::new(), HashMap::new());
        for placed in std::iter::once(&self.placed).chain(&self.streaming) {
            for (_, node, reader) in placed.nodes() {
                for tensor in placed.graph.operands(node) {
                    let (info, home) = (&placed.graph[tensor], placed.home(tensor, reader));
                    let (device, usage, purpose) = match (&info.origin, placed.pinned.get(&tensor)) {
                        (Origin::Input | Origin::Result | Origin::Version(_), _) => continue,
                        (Origin::State, _) => (reader, Usage::State, Purpose::State),
                        (Origin::Weight(_), Some(&gpu)) => (gpu, Usage::Readback, Purpose::Weights),
                        (Origin::Weight(blob), None) if home.is_none() && self.machine.reads_in_place(reader, blob) => {
                            let is_paged = self.seats[node.stage.index()] == Seat::Paged(reader)
                                && self.uses[tensor.index()].is_some();
                            let purpose = if is_paged { Purpose::PagedWeights } else { Purpose::MappedWeights };
                            (reader, Usage::Weights, purpose)
                        }
                        (Origin::Weight(_), None) => (reader, Usage::Weights, Purpose::Weights),
                    };
                    let rows = info.ty.rows.count(&Extents::ONES);
                    let bytes = padded(home.map_or(info.ty.bytes(&Extents::ONES), |home| home.bytes(rows)));
                    let index = *known.entry((tensor, device)).or_insert_with(|| {
                        let claim = Claim { device, usage, purpose, bytes };
                        residents.push(Resident { tensor, home, claim, is_mapped_table: true, stages: Vec::new() });
                        residents.len() - 1
                    });
                    let Resident { claim, is_mapped_table, stages, .. } = &mut residents[index];
                    claim.purpose = claim.purpose.min(purpose);
                    *is_mapped_table &= purpose == Purpose::MappedWeights && matches!(node.op, Op::GetRows { .. });
                    if let Err(at) = stages.binary_search(&node.stage) {
                        stages.insert(at, node.stage);
                    }
                }
            }
        }
        residents
    }
}

impl Plan {
    /// For each buffer that is an arena: its device, and how many arenas that has before it.
    pub(crate) fn arena_keys(&self) -> Vec<Option<(DeviceId, usize)>> {
        let mut counts = vec![0; self.devices.len()];
        let key = |device: DeviceId, counts: &mut [usize]| {
            counts[device.index()] += 1;
            (device, counts[device.index()] - 1)
        };
        self.buffers
            .iter()
            .map(|buffer| (buffer.holds == Holds::Arena).then(|| key(buffer.device, &mut counts)))
            .collect()
    }
}

fn padded(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}
