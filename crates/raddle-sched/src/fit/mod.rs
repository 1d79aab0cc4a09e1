//! Chooses a seat for each stage of any graph: the quickest placement that fits the budgets.

mod divide;
mod offers;
mod ranking;
mod reasons;
mod search;
mod shortfall;

use raddle_ir::{Extents, Graph};

pub use self::divide::{Part, PartKind, divide};
use self::ranking::Ranking;
pub use self::reasons::Reason;
use self::reasons::reasons;
use self::search::Problem;
pub use self::shortfall::Shortfall;
use self::shortfall::leanest;
use crate::budget::{Budgets, Claim, Purpose};
use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::planner::Planner;
use crate::seat::Seat;

/// The search has two bits of a word for each device.
const MOST_DEVICES: usize = 32;

/// Placements are tried one by one up to this number, divided by the cube of the stages, which is how the work grows.
const RANKING_EFFORT: usize = 1 << 14;

/// Runs of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    /// Their row counts.
    pub live: Extents,
    /// The positions that each token attends to.
    pub context: u32,
    /// How many there are.
    pub runs: f64,
}

/// What is to be placed, and what for.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The graph. Each stage is placed as a whole; [`divide`] makes finer ones.
    pub graph: &'a Graph,
    /// For each stage, the seats that it may take.
    pub seats: &'a [Vec<Seat>],
    /// Devices that must get some of the weights.
    pub busy: &'a [DeviceId],
    /// The most rows that any run may have.
    pub limit: Extents,
    /// The capacities that the session will prepare.
    pub classes: &'a [Extents],
    /// The slots in each of their rings.
    pub slots: usize,
    /// The runs whose total time is to be least.
    pub workload: &'a [Phase],
}

/// A placement that fits.
pub struct Fit {
    /// It expects every class of the request.
    pub planner: Planner,
    /// The memory that its session will hold.
    pub claims: Vec<Claim>,
    /// For each stage, why it has its seat.
    pub reasons: Vec<Reason>,
}

/// Finds the seats in which the workload is predicted to take the least time, among those whose memory passes no
/// budget. It allocates nothing on any device. If there are none, the error is [`Error::DoesNotFit`].
pub fn fit(machine: &Machine, budgets: &Budgets, request: &Request<'_>) -> Result<Fit, Error> {
    let is_sound = |seats: &Vec<Seat>| (1..=usize::from(u8::MAX)).contains(&seats.len());
    if request.seats.len() != request.graph.stages().len() || !request.seats.iter().all(is_sound) {
        return Err(Error::Usage("each stage needs from 1 to 255 seats to choose from".to_owned()));
    } else if machine.ids().len() > MOST_DEVICES {
        return Err(Error::Usage(format!("a placement can span at most {MOST_DEVICES} devices")));
    }
    let try_picks = |picks: &[u8]| {
        let seats = request.seats.iter().zip(picks).map(|(seats, &pick)| seats[usize::from(pick)]).collect();
        let mut planner = Planner::seated(request.graph, machine, seats, request.limit)?;
        planner.expect(request.classes)?;
        let claims = planner.footprint(request.slots);
        Ok::<_, Error>(Fit { planner, claims, reasons: vec![Reason::OnlySeat; picks.len()] })
    };
    let or_refuse = |fit: Fit| match budgets.hold(&fit.claims) {
        true => Ok(fit),
        false => {
            let shortfall = Shortfall { seats: fit.planner.seats, claims: fit.claims, budgets: budgets.clone() };
            Err(Error::DoesNotFit(Box::new(shortfall)))
        }
    };
    if request.seats.iter().all(|seats| seats.len() == 1) {
        return or_refuse(try_picks(&vec![0; request.seats.len()])?);
    }

    let optimistic = offers::problem(machine, budgets, request)?;
    let mut problem = optimistic.clone();
    let learned = learn(&mut problem, machine, budgets, try_picks)?;
    let explain = |picks: &[u8], fit: Fit| Fit { reasons: reasons(&problem, picks, request), ..fit };
    // What one placement has taught may be too much for another, and a price takes every copy to be hidden. That costs
    // little among many stages, but among a few it can cost a large one its seat. There each placement whose price
    // leaves it a chance is planned in turn.
    let (mut best, tries) = (learned, RANKING_EFFORT / request.seats.len().saturating_pow(3));
    let mut to_beat = best.as_ref().filter(|_| tries > 0).map_or(Ok(f64::INFINITY), |it| predict(&it.1, request))?;
    for (picks, price) in Ranking::new(optimistic).take(tries) {
        if 1.01 * price >= to_beat {
            break;
        }
        let fit = try_picks(&picks)?;
        let seconds = if budgets.hold(&fit.claims) { predict(&fit, request)? } else { f64::INFINITY };
        if seconds < to_beat {
            (best, to_beat) = (Some((picks, fit)), seconds);
        }
    }
    if let Some((picks, fit)) = best {
        return Ok(explain(&picks, fit));
    }
    let picks = leanest(&problem).ok_or_else(|| {
        Error::Usage(
            "no seats give each device that must be busy some weights, and keep each state in one place".into(),
        )
    })?;
    Ok(explain(&picks, or_refuse(try_picks(&picks)?)?))
}

/// The time of the whole workload, by its real plans.
fn predict(Fit { planner, .. }: &Fit, request: &Request<'_>) -> Result<f64, Error> {
    let run = |phase: &Phase| Ok::<_, Error>(planner.forecast(&planner.plan(phase.live)?, &phase.live, phase.context));
    request.workload.iter().map(|phase| Ok(phase.runs * run(phase)?.seconds())).sum()
}

/// Only a plan tells what activations take. So `problem` sets none aside at first, and learns from each miss until
/// some picks fit.
fn learn(
    problem: &mut Problem,
    machine: &Machine,
    budgets: &Budgets,
    try_picks: impl Fn(&[u8]) -> Result<Fit, Error>,
) -> Result<Option<(Vec<u8>, Fit)>, Error> {
    let mut watched = Vec::new();
    while let Some(picks) = problem.solve(&mut watched) {
        let fit = try_picks(&picks)?;
        if budgets.hold(&fit.claims) {
            return Ok(Some((picks, fit)));
        }
        for (device, entry) in machine.ids().zip(&mut problem.entries) {
            let own = fit.claims.iter().filter(|it| it.device == device && it.purpose == Purpose::Activations);
            entry.bytes = budgets.taken(own).into_iter().enumerate().map(|(at, it)| it.max(entry.bytes(at))).collect();
        }
        // Whatever else the prices have missed comes off the budgets, so that these picks are not made again.
        let (priced, taken) = (problem.total(&picks), budgets.taken(&fit.claims));
        for (id, pool) in budgets.pools() {
            let (missed, budget) = (taken[id.index()].saturating_sub(priced.bytes(id.index())), id.index());
            problem.budgets[budget] = problem.budgets[budget].min(pool.budget.saturating_sub(missed));
        }
        if (0..taken.len()).all(|pool| priced.bytes(pool) <= problem.budgets[pool]) {
            break;
        }
    }
    Ok(None)
}
