//! Why each stage has its seat.

use super::Request;
use super::search::{Problem, Stage};
use crate::budget::PoolId;
use crate::seat::Seat;

/// Why a stage has its seat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// It was offered no other.
    OnlySeat,
    /// No other is quicker.
    Quickest,
    /// Another is quicker, but not by as much as handing over to it and back takes.
    Neighbours,
    /// Another is quicker, but a pool has no room there: what fills it saves more time for its bytes, or has no
    /// other place.
    NoRoom {
        /// The quickest seat.
        quickest: Seat,
        /// The pool.
        pool: PoolId,
        /// The time that the workload would save there.
        seconds: f64,
        /// The bytes that it would take of the pool.
        bytes: u64,
    },
}

pub(super) fn reasons(problem: &Problem, picks: &[u8], request: &Request<'_>) -> Vec<Reason> {
    let reason = |(index, stage): (usize, &Stage)| {
        let (own, price) = (&stage.offers[usize::from(picks[index])].price, |offer: usize| &stage.offers[offer].price);
        let quicker = (0..stage.offers.len()).filter(|&offer| price(offer).seconds < own.seconds);
        let Some(quickest) = quicker.min_by(|&a, &b| price(a).seconds.total_cmp(&price(b).seconds)) else {
            return if stage.offers.len() == 1 { Reason::OnlySeat } else { Reason::Quickest };
        };
        let mut moved = picks.to_vec();
        moved[index] = quickest as u8;
        let total = problem.total(&moved);
        // A device's own pool comes after the host's, and is the more telling.
        (0..problem.budgets.len()).rfind(|&pool| total.bytes(pool) > problem.budgets[pool]).map_or(
            Reason::Neighbours,
            |pool| Reason::NoRoom {
                quickest: request.seats[index][quickest],
                pool: PoolId::new(pool),
                seconds: own.seconds - price(quickest).seconds,
                bytes: price(quickest).bytes(pool),
            },
        )
    };
    problem.stages.iter().enumerate().map(reason).collect()
}
