//! What to tell when nothing fits.

use std::fmt;

use super::search::Problem;
use crate::budget::{Budgets, Claim, Purpose, Size};
use crate::seat::Seat;

/// Why nothing fits: the placement that needs the least memory, and what it passes.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// That placement.
    pub seats: Vec<Seat>,
    /// Its memory.
    pub claims: Vec<Claim>,
    /// The budgets.
    pub budgets: Budgets,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let taken = |is_counted: &dyn Fn(Purpose) -> bool| {
            self.budgets.taken(self.claims.iter().filter(|claim| is_counted(claim.purpose)))
        };
        let (all, state) = (taken(&|_| true), taken(&|it| it == Purpose::State));
        let activations = taken(&|it| it == Purpose::Activations);
        let mut passed = self.budgets.pools().filter(|(id, pool)| all[id.index()] > pool.budget).peekable();
        while let Some((id, pool)) = passed.next() {
            let (all, state, activations) = (all[id.index()], state[id.index()], activations[id.index()]);
            let weights = all.saturating_sub(state).saturating_sub(activations);
            let [all, state, activations, weights] = [all, state, activations, weights].map(Size);
            write!(f, "it needs {all} of {} (cache {state}, activations {activations}, weights {weights})", pool.name)?;
            write!(f, ", and may have {}{}", Size(pool.budget), if passed.peek().is_some() { "; " } else { "" })?;
        }
        Ok(())
    }
}

/// The picks that take the least shares of the budgets.
pub(super) fn leanest(problem: &Problem) -> Option<Vec<u8>> {
    let mut lean = Problem { budgets: vec![u64::MAX; problem.budgets.len()], ..problem.clone() };
    let prices = lean.stages.iter_mut().flat_map(|stage| {
        let ties = stage.ties.iter_mut().flat_map(|tie| tie.prices.iter_mut().flatten());
        stage.offers.iter_mut().map(|offer| &mut offer.price).chain(ties)
    });
    for price in prices.chain(&mut lean.entries).filter(|price| price.seconds.is_finite()) {
        let shares =
            price.bytes.iter().zip(&problem.budgets).map(|(&bytes, &budget)| bytes as f64 / (budget as f64 + 1.0));
        // Time only breaks ties.
        price.seconds = shares.sum::<f64>() + 1e-12 * price.seconds;
    }
    lean.solve(&mut Vec::new())
}
