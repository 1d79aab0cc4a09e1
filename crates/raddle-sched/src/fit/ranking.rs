//! All the picks that fit a problem, the quickest first, by Lawler's method: the rest of a branch, once its best picks
//! are taken out, divides by the first stage in which picks differ from those.

use super::search::Problem;

/// Gives picks with their time.
pub(super) struct Ranking {
    /// Those whose best picks are known, and those that have not been searched yet.
    solved: Vec<(Problem, Vec<u8>, f64)>,
    fresh: Vec<Problem>,
    watched: Vec<usize>,
}

impl Ranking {
    pub(super) fn new(problem: Problem) -> Self {
        Self { solved: Vec::new(), fresh: vec![problem], watched: Vec::new() }
    }
}

impl Iterator for Ranking {
    type Item = (Vec<u8>, f64);

    fn next(&mut self) -> Option<Self::Item> {
        for branch in self.fresh.drain(..) {
            if let Some(picks) = branch.solve(&mut self.watched) {
                let seconds = branch.total(&picks).seconds;
                self.solved.push((branch, picks, seconds));
            }
        }
        let quickest = (0..self.solved.len()).min_by(|&a, &b| self.solved[a].2.total_cmp(&self.solved[b].2))?;
        let (mut branch, picks, seconds) = self.solved.swap_remove(quickest);
        for (stage, &pick) in picks.iter().enumerate() {
            let mut differing = branch.clone();
            differing.stages[stage].offers[usize::from(pick)].price.seconds = f64::INFINITY;
            self.fresh.push(differing);
            let others = (0..).zip(&mut branch.stages[stage].offers).filter(|&(other, _)| other != pick);
            others.for_each(|(_, offer)| offer.price.seconds = f64::INFINITY);
        }
        Some((picks, seconds))
    }
}
