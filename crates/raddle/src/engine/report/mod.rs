//! A blueprint for people to read: memory, predicted speeds, and reasons.

mod choices;
mod svg;

use std::fmt;

use raddle_sched::{Claim, Phase, PoolId, Purpose, Seat, Size};
use serde::Serialize;

pub use self::choices::Choice;
use super::blueprint::Blueprint;
use super::planning::Placement;
use crate::error::Result;
use crate::memory::overhead;

/// What a [`Blueprint`] has chosen, and what is to be expected of it. It prints as tables, and serializes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The most tokens in the KV cache.
    pub context: u32,
    /// Why.
    pub context_reason: &'static str,
    /// The most tokens in a step.
    pub micro_batch: u32,
    /// Each pool that has a budget or is a GPU's own.
    pub pools: Vec<PoolUse>,
    /// Where the parts of the model sit.
    pub choices: Vec<Choice>,
    /// A step of the workload's prompt.
    pub prompt: Prediction,
    /// A step of its reply.
    pub generation: Prediction,
    /// See [`Blueprint::warning`].
    pub warning: Option<String>,
}

/// The bytes that a plan takes of one pool, at its full context.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PoolUse {
    /// The pool.
    pub name: String,
    /// What it may take, if there is a limit.
    pub budget: Option<u64>,
    /// Weights that are copied from their file.
    pub weights: u64,
    /// Weights that stay in the system's cache of their file.
    pub mapped: u64,
    /// The KV cache, and any other state.
    pub cache: u64,
    /// The steps' working memory, inputs and logits.
    pub activations: u64,
    /// What the program or the driver is expected to hold besides.
    pub overhead: u64,
    /// All of these.
    pub total: u64,
}

/// The predicted course of one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// Its tokens.
    pub tokens: u32,
    /// The positions that each attends to.
    pub depth: u32,
    /// Its time.
    pub seconds: f64,
    /// Its speed.
    pub tokens_per_second: f64,
    /// What each queue that has work does.
    pub queues: Vec<Queue>,
}

/// When a queue is busy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Queue {
    /// Its device's name.
    pub name: String,
    /// The start and the end of each submission, in seconds.
    pub busy: Vec<(f64, f64)>,
}

impl Report {
    pub(super) fn new(blueprint: &Blueprint) -> Result<Self> {
        let Blueprint { placement, budgets, options, most_context, .. } = blueprint;
        let taken = |purpose: Purpose| budgets.taken(placement.claims.iter().filter(|it| it.purpose == purpose));
        let sorts = [Purpose::Weights, Purpose::MappedWeights, Purpose::State, Purpose::Activations].map(taken);
        let machine = placement.planner.machine();
        let pools = budgets.pools().filter_map(|(id, pool)| {
            let [weights, mapped, cache, activations] = sorts.each_ref().map(|taken| taken[id.index()]);
            let (buffers, extra) =
                (weights + mapped + cache + activations, |bytes| overhead(machine, budgets, id, bytes));
            let budget = (pool.budget != u64::MAX).then(|| pool.budget.saturating_add(extra(pool.budget)));
            let (overhead, total) = (extra(buffers), buffers + extra(buffers));
            let is_telling = budget.is_some() || id == PoolId::RESIDENT || (id > PoolId::ADDRESS_SPACE && cache > 0);
            is_telling.then(|| PoolUse {
                name: pool.name.clone(),
                budget,
                weights,
                mapped,
                cache,
                activations,
                overhead,
                total,
            })
        });
        let sizes = placement.sizes();
        Ok(Self {
            context: sizes.context,
            context_reason: match options.context {
                Some(_) => "as asked",
                None if sizes.context == placement.shape.trained_context => "the model's own",
                None if sizes.context == *most_context => "a larger one would change the model's rotations",
                None => "a larger one would move weights or slow every step down",
            },
            micro_batch: sizes.micro_batch,
            pools: pools.collect(),
            choices: choices::of(blueprint),
            prompt: predict(placement, &placement.workload[0])?,
            generation: predict(placement, &placement.workload[1])?,
            warning: paging_warning(placement)?,
        })
    }
}

fn predict(placement: &Placement, phase: &Phase) -> Result<Prediction> {
    let ((plan, forecast), tokens) = (placement.forecast(phase)?, phase.live[placement.shape.io.tokens]);
    let queues = plan.devices.iter().enumerate().map(|(device, name)| {
        let own = plan.steps.iter().zip(&forecast.steps).filter(|(step, _)| step.device.index() == device);
        Queue { name: name.clone(), busy: own.map(|(_, time)| (time.start, time.end)).collect() }
    });
    let (seconds, queues) = (forecast.seconds(), queues.filter(|queue| !queue.busy.is_empty()).collect());
    Ok(Prediction { tokens, depth: phase.context, seconds, tokens_per_second: f64::from(tokens) / seconds, queues })
}

pub(super) fn paging_warning(placement: &Placement) -> Result<Option<String>> {
    let is_paged = |stage: usize| matches!(placement.seating[stage].seat, Seat::Paged(_));
    let stages = placement.planner.stage_claims().into_iter().enumerate();
    // The embedding is read a row at a time in any case.
    let paged = stages
        .filter(|&(stage, _)| placement.seating[stage].part.stage.index() > 0 && is_paged(stage))
        .flat_map(|(_, claims)| claims);
    let bytes: u64 = paged.filter(|claim: &Claim| claim.purpose == Purpose::PagedWeights).map(|it| it.bytes).sum();
    if bytes == 0 {
        return Ok(None);
    }
    let forecast = placement.forecast(&placement.workload[1])?.1;
    let (seconds, paging) = (forecast.seconds(), forecast.paging);
    Ok(Some(format!(
        "{} of the weights have no room in memory and are read from the disk as they are needed, which makes \
         generation up to {:.1} times slower ({:.2} s a token, not {:.2} s). Free memory, or take a smaller model or context",
        Size(bytes),
        seconds / (seconds - paging),
        seconds,
        seconds - paging,
    )))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.pools.iter().map(|pool| pool.name.len()).fold("Memory".len(), usize::max);
        let mut row = |name: &str, cells: [String; 7]| {
            writeln!(f, "{name:width$}{}", cells.map(|cell| format!("{cell:>12}")).concat())
        };
        row(
            "Memory",
            ["weights", "mapped", "KV cache", "activations", "overhead", "total", "budget"].map(str::to_owned),
        )?;
        for PoolUse { name, budget, weights, mapped, cache, activations, overhead, total } in &self.pools {
            let sizes =
                [*weights, *mapped, *cache, *activations, *overhead, *total].map(|size| (size > 0).then_some(size));
            let cell =
                |index: usize| sizes.get(index).unwrap_or(budget).map_or("-".to_owned(), |it| Size(it).to_string());
            row(name, std::array::from_fn(cell))?;
        }
        writeln!(
            f,
            "\nContext: {} tokens ({}), in steps of up to {}",
            self.context, self.context_reason, self.micro_batch
        )?;
        for Choice { parts, seat, bytes, reason } in &self.choices {
            let size = if *bytes >> 20 > 0 { format!(", {}", Size(*bytes)) } else { String::new() };
            writeln!(f, "  {seat}: {parts}{size}: {reason}")?;
        }
        writeln!(f)?;
        for (name, it) in [("prompt", &self.prompt), ("generation", &self.generation)] {
            let Prediction { tokens, depth, tokens_per_second, .. } = it;
            writeln!(
                f,
                "Predicted {name}: {tokens_per_second:.1} tokens a second ({tokens} a step, at depth {depth})"
            )?;
        }
        self.warning.iter().try_for_each(|warning| writeln!(f, "Warning: {warning}"))
    }
}
