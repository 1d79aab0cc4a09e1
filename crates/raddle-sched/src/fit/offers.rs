//! What each stage would cost in each of its seats. The prices come from the real passes, run once for each seat.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use raddle_ir::{Graph, Origin, StageId};

use super::Request;
use super::search::{Offer, Price, Problem, Stage, Tie};
use crate::budget::{Budgets, Claim, Purpose};
use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::passes::{Placed, fuse};
use crate::planner::Planner;
use crate::seat::Seat;

/// One stage in one seat.
#[derive(Clone, Default)]
struct Quote {
    /// For each phase, a run's time and the device that computes it.
    runs: Vec<(f64, Option<DeviceId>)>,
    /// The weights and states that no earlier stage uses.
    own: Vec<Claim>,
    /// Those that one does, with that stage.
    shared: Vec<(StageId, Claim)>,
    /// A bit for each device that computes any of it.
    devices: u64,
    /// Whether it holds more than tables and paged weights.
    has_work: bool,
}

/// The search's entries are first a bit for each device that is used at all, which costs its activations, and then
/// one for each that holds something of its own.
pub(super) fn work_entry(machine: &Machine, device: DeviceId) -> u64 {
    1 << (machine.ids().len() + device.index())
}

/// The search for the seats of `request`, with an offer for each seat. Its entries are still free.
pub(super) fn problem(machine: &Machine, budgets: &Budgets, request: &Request<'_>) -> Result<Problem, Error> {
    let mut quotes: HashMap<Seat, Vec<Quote>> = HashMap::new();
    for &seat in request.seats.iter().flatten() {
        if let Entry::Vacant(entry) = quotes.entry(seat) {
            entry.insert(quote(machine, request, seat)?);
        }
    }
    let quote = |seat: Seat, stage: usize| &quotes[&seat][stage];
    let crossings = crossing_bytes(request);
    let stage = |(index, seats): (usize, &Vec<Seat>)| {
        let offer = |&seat: &Seat| {
            let Quote { runs, own, devices, has_work, .. } = quote(seat, index);
            // The first stage takes each run over from the host.
            let start = |device: Option<DeviceId>| {
                device.filter(|_| index == 0).map_or(0.0, |it| machine.rates(it).hand_over_seconds())
            };
            let seconds =
                request.workload.iter().zip(runs).map(|(phase, run)| phase.runs * (start(run.1) + run.0)).sum();
            let entries = devices | if *has_work && *devices != 0 { work_entry(machine, seat.device()) } else { 0 };
            Offer { price: Price { seconds, bytes: budgets.taken(own) }, entries }
        };
        let tie = |earlier: usize, price: &dyn Fn(Seat, Seat) -> Price| {
            let row = |&theirs: &Seat| seats.iter().map(|&own| price(theirs, own)).collect();
            Tie { earlier, prices: request.seats[earlier].iter().map(row).collect() }
        };
        let hand_over = |theirs: Seat, own: Seat| {
            let runs = quote(theirs, index - 1).runs.iter().zip(&quote(own, index).runs);
            let phases = request.workload.iter().zip(&crossings[index]).zip(runs);
            let seconds = phases.map(|((phase, &bytes), (from, to))| match (from.1, to.1) {
                (Some(from), Some(to)) if from != to => {
                    let gpus = [from, to].into_iter().filter(|&it| !machine.capabilities(it).runs_on_host);
                    let copies: f64 = gpus.map(|gpu| machine.rates(gpu).link_seconds(bytes)).sum();
                    phase.runs * (machine.hand_over_seconds(from, to) + copies)
                }
                _ => 0.0,
            });
            Price { seconds: seconds.sum(), bytes: Vec::new() }
        };
        let mut ties = Vec::from_iter(index.checked_sub(1).map(|earlier| tie(earlier, &hand_over)));
        let mut sharers: Vec<StageId> =
            seats.iter().flat_map(|&seat| &quote(seat, index).shared).map(|(stage, _)| *stage).collect();
        sharers.sort_unstable();
        sharers.dedup();
        for first in sharers {
            // Where the seats on offer never agree, placing moves the later stage's nodes to the state.
            let can_agree = request.seats[first.index()].iter().any(|a| seats.iter().any(|b| a.device() == b.device()));
            ties.push(tie(first.index(), &|theirs, own| {
                let shared = quote(own, index).shared.iter().filter(|(stage, _)| *stage == first);
                let claims = shared.map(|(_, claim)| claim);
                // A state never leaves its device, and a weight is held again for each seat.
                let is_apart = can_agree && theirs.device() != own.device();
                let is_torn = is_apart && claims.clone().any(|claim| claim.purpose == Purpose::State);
                let again = claims.filter(|claim| claim.purpose != Purpose::State && theirs != own);
                Price { seconds: if is_torn { f64::INFINITY } else { 0.0 }, bytes: budgets.taken(again) }
            }));
        }
        Stage { offers: seats.iter().map(offer).collect(), ties }
    };
    Ok(Problem {
        stages: request.seats.iter().enumerate().map(stage).collect(),
        entries: vec![Price::default(); 2 * machine.ids().len()],
        required: request.busy.iter().map(|&device| work_entry(machine, device)).fold(0, |all, bit| all | bit),
        budgets: budgets.pools().map(|(_, pool)| pool.budget).collect(),
    })
}

/// Prices each stage that may take `seat`, by placing all of those there.
fn quote(machine: &Machine, request: &Request<'_>, seat: Seat) -> Result<Vec<Quote>, Error> {
    let seats = request.seats.iter().map(|allowed| if allowed.contains(&seat) { seat } else { allowed[0] });
    let planner = Planner::seated(request.graph, machine, seats.collect(), request.limit)?;
    let mut quotes = vec![Quote::default(); request.seats.len()];
    let mut streamed_bytes = vec![0; quotes.len()];
    for resident in planner.residents() {
        let (first, claim) = (resident.stages[0], resident.claim);
        quotes[first.index()].own.push(claim);
        quotes[first.index()].has_work |= claim.purpose != Purpose::PagedWeights && !resident.is_mapped_table;
        resident.stages[1..].iter().for_each(|stage| quotes[stage.index()].shared.push((first, claim)));
        if planner.placed.pinned.contains_key(&resident.tensor) {
            streamed_bytes[first.index()] += claim.bytes;
        }
    }
    for phase in request.workload {
        let times = |placed: &Placed| {
            let (fused, mut times) = (fuse(placed, machine, phase.live)?, vec![(0.0, 0u64); streamed_bytes.len()]);
            // A stage that is fused into another here is not if they sit apart.
            placed.nodes().for_each(|(_, node, device)| times[node.stage.index()].1 |= 1 << device.index());
            for (id, node, device) in fused.nodes() {
                let kernel = fused.kernel(id, phase.live);
                times[node.stage.index()].0 +=
                    machine.rates(device).kernel_seconds(&kernel, &phase.live, phase.context)
                        + planner.paging_seconds(node, device, &kernel, &phase.live);
            }
            Ok::<_, Error>(times)
        };
        let (local, streamed) = (times(&planner.placed)?, planner.streaming.as_ref().map(times).transpose()?);
        for (stage, quote) in quotes.iter_mut().enumerate() {
            let (seconds, devices) = local[stage];
            let mut run = (seconds, (devices != 0).then_some(seat.device()));
            quote.devices |= devices;
            if let (Seat::Streamed { gpu, .. }, Some(streamed)) = (seat, &streamed) {
                let seconds = streamed[stage].0.max(machine.rates(gpu).link_seconds(streamed_bytes[stage] as f64));
                run = if seconds < run.0 { (seconds, Some(gpu)) } else { run };
                quote.devices |= streamed[stage].1;
            }
            quote.runs.push(run);
        }
    }
    Ok(quotes)
}

/// By stage and phase: the bytes that it takes from the stage before.
fn crossing_bytes(request: &Request<'_>) -> Vec<Vec<f64>> {
    let graph: &Graph = request.graph;
    let (producers, consumers) = (graph.producers(), graph.consumers());
    let mut crossings = vec![vec![0.0; request.workload.len()]; graph.stages().len()];
    for (tensor, info) in graph.tensors().filter(|(_, info)| matches!(info.origin, Origin::Result)) {
        let Some(next) = producers[tensor.index()].map(|producer| graph[producer].stage.index() + 1) else { continue };
        if consumers[tensor.index()].iter().any(|&consumer| graph[consumer].stage.index() == next) {
            for (bytes, phase) in crossings[next].iter_mut().zip(request.workload) {
                *bytes += info.ty.bytes(&phase.live) as f64;
            }
        }
    }
    crossings
}
