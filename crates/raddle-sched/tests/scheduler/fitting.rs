//! Placement by the cost model, against trying every placement.

use fastrand::Rng;
use proptest::prelude::*;
use raddle_backend::{DeviceKind, Usage};
use raddle_ir::{Blob, Builder, DType, ExtentId, Extents, Graph, TokenPlaces};
use raddle_sched::{
    Budgets, Claim, Error, Machine, PartKind, Phase, Planner, PoolId, Purpose, Rates, Request, Seat, Session,
    SessionOptions, divide, fit,
};
use raddle_sim::SimOptions;

use crate::machines::{open, runner};

const WIDTH: u32 = 1024;
const SLOTS: usize = 2;

fn tokens(count: u32) -> Extents {
    Extents::ONES.with(ExtentId::new(0), count)
}

/// An embedding, `layers` of attention and feed-forward, and an output that may be the embedding.
fn model(rng: &mut Rng, layers: usize, scale: u32) -> Graph {
    let (g, zeros) = (Builder::new(), Blob::new(vec![0u32; (WIDTH.max(4 * scale) * WIDTH) as usize]));
    let matrix = |rows: u32, cols: u32| {
        g.weight("matrix", DType::F32, rows, cols, zeros.slice(0..4 * (rows * cols) as usize).unwrap())
    };
    let extent = g.extent("tokens");
    let (indices, pages) = (g.input("indices", DType::U32, extent, 1).1, g.input("pages", DType::U32, 1, 4).1);
    let at = TokenPlaces { pages, sequences: indices, positions: indices };
    g.stage("embedding");
    let embedding = matrix(scale * rng.u32(1..=4), WIDTH);
    let mut x = embedding.rows(indices);
    for _ in 0..layers {
        g.stage("layer");
        let heads = x.matmul(matrix(WIDTH, WIDTH));
        x = x + g.kv_pool("pool", rng.u32(1..=scale / 32), 8, 128).write(heads, heads, at).attend(heads, at, 1.0);
        let hidden = scale * rng.u32(1..=4);
        x = x + x.matmul(matrix(hidden, WIDTH)).relu().matmul(matrix(WIDTH, hidden));
    }
    g.stage("output");
    g.output(x.matmul(if rng.bool() { embedding } else { matrix(scale, WIDTH) }).columns(0, 4));
    g.finish().unwrap()
}

/// A processor and up to two GPUs of any speed, each with room for up to all of `bytes`.
fn machine(rng: &mut Rng, bytes: u64) -> (Machine, Budgets) {
    let gpus = (0..[0, 1, 1, 2][rng.usize(..4)]).map(|index| {
        let sort = [SimOptions::discrete, SimOptions::unified, SimOptions::staged][rng.usize(..3)];
        SimOptions { heap_bytes: Some(rng.u64(..bytes)), has_transfer_queue: true, ..sort(&format!("gpu{index}")) }
    });
    let (mut machine, _) = open(Vec::from_iter(gpus.chain([SimOptions::host("cpu")])));
    for device in machine.ids() {
        let kind = match machine[device].info().capabilities {
            it if it.runs_on_host => DeviceKind::Cpu,
            it if it.writes_readbacks => DeviceKind::IntegratedGpu,
            _ => DeviceKind::DiscreteGpu,
        };
        let (typical, factor) = (Rates::typical(kind), 0.5 + 1.5 * rng.f64());
        let (bandwidth, file_bandwidth) = (factor * typical.bandwidth, factor * typical.file_bandwidth);
        machine.set_rates(device, Rates { bandwidth, file_bandwidth, ..typical });
    }
    let mut budgets = Budgets::new(&machine);
    budgets.lower(PoolId::RESIDENT, rng.u64(..bytes) >> rng.u32(..3));
    budgets.lower(PoolId::COMMITTED, rng.u64(..2 * bytes));
    (machine, budgets)
}

fn predicted(planner: &Planner, workload: &[Phase]) -> f64 {
    let seconds = |phase: &Phase| planner.forecast(&planner.plan(phase.live).unwrap(), &phase.live, phase.context);
    workload.iter().map(|phase| phase.runs * seconds(phase).seconds()).sum()
}

/// The least predicted time of all the placements that fit, by their real plans.
fn best_of_all(machine: &Machine, budgets: &Budgets, request: &Request<'_>) -> Option<(f64, Vec<Seat>)> {
    let count: usize = request.seats.iter().map(Vec::len).product();
    let time = |mut number: usize| {
        let seats = request.seats.iter().map(|seats| {
            let pick = number % seats.len();
            number /= seats.len();
            seats[pick]
        });
        let mut planner = Planner::seated(request.graph, machine, seats.collect(), request.classes[1]).unwrap();
        // Most placements pass a budget by their weights alone.
        budgets.hold(&planner.footprint(SLOTS)).then_some(())?;
        planner.expect(request.classes).unwrap();
        budgets
            .hold(&planner.footprint(SLOTS))
            .then(|| (predicted(&planner, request.workload), planner.seats().to_vec()))
    };
    (0..count).filter_map(time).min_by(|a, b| a.0.total_cmp(&b.0))
}

/// Fits the model and the machine of `seed`, and compares that with the best of all. Gives the seats, if any fit.
fn check(seed: u64) -> Result<Option<Vec<Seat>>, TestCaseError> {
    let mut rng = Rng::with_seed(seed);
    let (graph, parts) = divide(&model(&mut rng, 1, 4096));
    let (machine, budgets) = machine(&mut rng, 256 << 20);
    let devices = Vec::from_iter(machine.ids());
    let all = |gpus: &[_]| Vec::from_iter(devices.iter().flat_map(|&device| Seat::all_on(&machine, device, gpus)));
    let seats = Vec::from_iter(parts.iter().map(|part| all(if part.kind == PartKind::Dense { &devices } else { &[] })));
    let classes = [tokens(1), tokens(32)];
    let workload = [(classes[0], 64.0), (classes[1], 64.0 * rng.f64())];
    let workload = workload.map(|(live, runs)| Phase { live, context: 256, runs });
    let request = Request {
        graph: &graph,
        seats: &seats,
        busy: &[],
        limit: classes[1],
        classes: &classes,
        slots: SLOTS,
        workload: &workload,
    };
    match (fit(&machine, &budgets, &request), best_of_all(&machine, &budgets, &request)) {
        (Ok(fit), Some(best)) => {
            prop_assert!(budgets.hold(&fit.planner.footprint(SLOTS)));
            let (seconds, seats) = (predicted(&fit.planner, &workload), fit.planner.seats());
            prop_assert!(seconds <= 1.05 * best.0, "{seats:?} takes {seconds}, the best {best:?}");
            Ok(Some(seats.to_vec()))
        }
        (Err(Error::DoesNotFit(shortfall)), None) => {
            prop_assert!(shortfall.to_string().contains("may have"));
            Ok(None)
        }
        (found, best) => Err(TestCaseError::fail(format!("{:?}, but the best is {best:?}", found.err()))),
    }
}

/// `RADDLE_CASES` and `RADDLE_SEED` make it a soak.
#[test]
fn a_fit_is_within_the_budgets_and_a_twentieth_of_the_best() {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let (cases, seed) = (setting("RADDLE_CASES").unwrap_or(150), setting("RADDLE_SEED").unwrap_or(0));
    let (refused, split) = (std::cell::Cell::new(0), std::cell::Cell::new(0));
    let outcome = runner(cases, seed.into()).run(&any::<u64>().no_shrink(), |seed| {
        match check(seed)? {
            Some(seats) => {
                split.update(|it| it + u32::from(seats.iter().any(|seat| seat.device() != seats[0].device())))
            }
            None => refused.update(|it| it + 1),
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    println!("{refused:?} refused, {split:?} split");
    assert!(refused.get() >= cases / 20 && split.get() >= cases / 5);
}

/// In turn: the first placement that is tried has larger activations than the only one that fits; the first device's
/// hand-over decides; and a lone streamed stage has nothing to hide its copy behind.
#[test]
fn close_cases_are_decided_rightly() {
    for seed in [6692037933966645813, 13590536376011264518, 14534908217500883130] {
        assert!(check(seed).unwrap().is_some());
    }
}

#[test]
fn a_layer_divides_into_attention_and_feed_forward() {
    let (_, parts) = divide(&model(&mut Rng::with_seed(0), 2, 64));
    let (layer, kinds) = ([PartKind::Stateful, PartKind::Dense], parts.iter().map(|part| part.kind));
    assert_eq!(Vec::from_iter(kinds), [&[PartKind::Sparse][..], &layer, &layer, &[PartKind::Dense]].concat());
}

#[test]
fn a_session_allocates_just_its_footprint() {
    let (graph, classes) = (divide(&model(&mut Rng::with_seed(1), 2, 64)).0, [tokens(1), tokens(8), tokens(32)]);
    let (machine, _) = open([SimOptions::unified("gpu"), SimOptions::host("cpu")]);
    let [gpu, cpu] = [0, 1].map(raddle_sched::DeviceId::new);
    let seats =
        (0..graph.stages().len()).map(|stage| if stage % 3 == 2 { Seat::Mapped(cpu) } else { Seat::Loaded(gpu) });
    let mut planner = Planner::seated(&graph, &machine, seats.collect(), classes[2]).unwrap();
    planner.expect(&classes).unwrap();
    let claims = planner.footprint(SLOTS);
    assert!(claims.iter().any(|claim| claim.purpose == Purpose::MappedWeights));

    let mut session = Session::new(planner, SessionOptions::default()).unwrap();
    classes.iter().try_for_each(|&class| session.prepare(class).map(drop)).unwrap();
    let planned: u64 = claims.iter().filter(|claim| claim.device == gpu).map(|claim: &Claim| claim.bytes).sum();
    assert_eq!(machine[gpu].heap(Usage::Weights).unwrap().allocated, planned);
}
