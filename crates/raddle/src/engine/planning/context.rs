//! The largest context that moves no weight.

use raddle_backend::Usage;
use raddle_ir::Origin;
use raddle_sched::{Claim, Planner, Purpose, SessionOptions, divide};

use super::{Placement, Planning, Seated, Sizes, reseat};
use crate::engine::shape::Shape;
use crate::error::Result;

/// A context that is chosen is a multiple of this, so that it seldom changes with the free memory.
pub(super) const CONTEXT_STEP: u32 = 1024;

impl Planning<'_> {
    /// The same seats with the largest context that fits and is allowed. It is planned anew in any case, by the
    /// machine's own rates.
    pub(super) fn grow(&self, base: Placement) -> Result<Placement> {
        let (least, activations) = (base.sizes(), activations(&base.claims));
        let fits = |context: u32| {
            let (shape, claims) = self.residents(Sizes { context, ..least }, &base.seating)?;
            // Slabs would slow every step down.
            Ok((base.has_slabs() || !has_slabs(&shape, &claims))
                && self.budgets.hold(&[claims, activations.clone()].concat()))
        };
        let mut context = largest(least.context, self.options.most_context(self.model), CONTEXT_STEP, fits)?;
        // The activations grow a little with the context too.
        loop {
            match self.seated(Sizes { context, ..least }, &base.seating)? {
                Ok(placement) => return Ok(placement),
                Err(_) if context == least.context => return Ok(base),
                Err(_) => context = ((context - context / 32 - 1) / CONTEXT_STEP * CONTEXT_STEP).max(least.context),
            }
        }
    }

    /// The memory of just the weights and the states, which takes no plan to know.
    pub(super) fn residents(&self, sizes: Sizes, seating: &[Seated]) -> Result<(Shape, Vec<Claim>)> {
        let shape = self.shape(sizes)?;
        let (graph, parts) = divide(&shape.io.graph);
        let seats = reseat(seating, &parts).iter().map(|it| it.seat).collect();
        let planner = Planner::seated(&graph, &self.devices.machine, seats, shape.limit)?;
        let claims = planner.footprint(SessionOptions::default().slots).into_iter().chain(self.snapshots(&shape));
        Ok((shape, claims.collect()))
    }
}

pub(super) fn activations(claims: &[Claim]) -> Vec<Claim> {
    claims.iter().filter(|claim| claim.purpose == Purpose::Activations).copied().collect()
}

/// Whether a KV pool has been split to fit a binding.
pub(super) fn has_slabs(shape: &Shape, claims: &[Claim]) -> bool {
    let states = shape.io.graph.tensors().filter(|(_, info)| matches!(info.origin, Origin::State));
    claims.iter().filter(|claim| claim.usage == Usage::State).count() > states.count()
}

/// `most` if it fits, or else the largest multiple of `step` above `least` that does, or else `least`.
pub(super) fn largest(least: u32, most: u32, step: u32, fits: impl Fn(u32) -> Result<bool>) -> Result<u32> {
    if most <= least || fits(most)? {
        return Ok(most.max(least));
    }
    let (mut good, mut bad) = (least / step, most.div_ceil(step));
    while good + 1 < bad {
        let middle = good.midpoint(bad);
        if fits(middle * step)? { good = middle } else { bad = middle }
    }
    Ok((good * step).max(least))
}
