//! Picks one offer for each stage, so that their memory fits and their time is least.
//!
//! This is a knapsack along a chain. Stage by stage, the search keeps the partial picks that no other beats in both
//! time and memory, which is exact. Where those are too many, it treats amounts of memory that are close as equal.

use std::collections::BTreeMap;
use std::rc::Rc;

use smallvec::SmallVec;

/// The most partial picks that are kept.
const WIDTH: usize = 768;

/// Time, and bytes for each pool.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Price {
    /// Infinite for what is impossible.
    pub(super) seconds: f64,
    /// Empty for none.
    pub(super) bytes: Vec<u64>,
}

impl Price {
    pub(super) fn bytes(&self, pool: usize) -> u64 {
        self.bytes.get(pool).copied().unwrap_or(0)
    }
}

/// One way to seat a stage.
#[derive(Clone, Debug)]
pub(super) struct Offer {
    pub(super) price: Price,
    /// A bit for each of the problem's [`entries`](Problem::entries) that it needs.
    pub(super) entries: u64,
}

/// What a stage costs more, depending on an earlier one.
#[derive(Clone, Debug)]
pub(super) struct Tie {
    pub(super) earlier: usize,
    /// By that stage's offer, then by this one's.
    pub(super) prices: Vec<Vec<Price>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stage {
    pub(super) offers: Vec<Offer>,
    pub(super) ties: Vec<Tie>,
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub(super) stages: Vec<Stage>,
    /// What is paid once, if any picked offer needs it.
    pub(super) entries: Vec<Price>,
    /// The entries that some picked offer must need.
    pub(super) required: u64,
    /// By pool.
    pub(super) budgets: Vec<u64>,
}

/// The picks for the stages so far.
struct Label {
    /// All but the last.
    earlier: Rc<[u8]>,
    last: Option<u8>,
    entries: u64,
    seconds: f64,
    /// For each pool that is watched.
    bytes: SmallVec<[u64; 3]>,
}

impl Label {
    fn picks(&self) -> Rc<[u8]> {
        self.earlier.iter().copied().chain(self.last).collect()
    }
}

impl Problem {
    /// The offer to take for each stage, if any picks fit. Most pools are far from full, and watching one multiplies
    /// the work, so a pool joins the `watched` only once it has overflowed.
    pub(super) fn solve(&self, watched: &mut Vec<usize>) -> Option<Vec<u8>> {
        loop {
            let picks = self.search(watched)?;
            let total = self.total(&picks);
            match (0..self.budgets.len()).find(|&pool| total.bytes(pool) > self.budgets[pool]) {
                Some(pool) => watched.push(pool),
                None => return Some(picks),
            }
        }
    }

    pub(super) fn total(&self, picks: &[u8]) -> Price {
        let (mut total, mut entries) = (Price { seconds: 0.0, bytes: vec![0; self.budgets.len()] }, 0);
        for (stage, &pick) in picks.iter().enumerate() {
            for price in self.prices(&picks[..stage], entries, pick.into()) {
                total.seconds += price.seconds;
                total.bytes.iter_mut().zip(&price.bytes).for_each(|(sum, bytes)| *sum = sum.saturating_add(*bytes));
            }
            entries |= self.stages[stage].offers[usize::from(pick)].entries;
        }
        total
    }

    /// What it costs to take `offer` for the stage after `picks`, which have paid for `entries`.
    fn prices<'a>(&'a self, picks: &'a [u8], entries: u64, offer: usize) -> impl Iterator<Item = &'a Price> {
        let Stage { offers, ties } = &self.stages[picks.len()];
        let new = offers[offer].entries & !entries;
        let entries = self.entries.iter().enumerate().filter(move |(bit, _)| new >> bit & 1 == 1).map(|(_, it)| it);
        let ties = ties.iter().map(move |tie| &tie.prices[usize::from(picks[tie.earlier])][offer]);
        std::iter::once(&offers[offer].price).chain(ties).chain(entries)
    }

    /// The quickest picks that fit the `watched` pools.
    fn search(&self, watched: &[usize]) -> Option<Vec<u8>> {
        let least = |stage: &Stage, pool| stage.offers.iter().map(|offer| offer.price.bytes(pool)).min().unwrap_or(0);
        let bytes = watched.iter().map(|_| 0).collect();
        let mut labels = vec![Label { earlier: Rc::default(), last: None, entries: 0, seconds: 0.0, bytes }];
        let mut blur = 0.0;
        for (index, stage) in self.stages.iter().enumerate() {
            let later = &self.stages[index + 1..];
            let room = |&pool: &usize| {
                self.budgets[pool].checked_sub(later.iter().map(|it| least(it, pool)).fold(0, u64::saturating_add))
            };
            let room: Vec<u64> = watched.iter().map(room).collect::<Option<_>>()?;
            // Two labels can be compared only if the later stages cannot tell them apart.
            let mut open: Vec<usize> = later.iter().flat_map(|it| &it.ties).map(|tie| tie.earlier).collect();
            open.retain(|&earlier| earlier <= index);
            let mut groups: BTreeMap<(u64, SmallVec<[u8; 16]>), Vec<Label>> = BTreeMap::new();
            for label in &labels {
                let earlier = label.picks();
                for (pick, offer) in (0..).zip(&stage.offers) {
                    let (mut seconds, mut bytes) = (label.seconds, label.bytes.clone());
                    for price in self.prices(&earlier, label.entries, pick.into()) {
                        seconds += price.seconds;
                        bytes
                            .iter_mut()
                            .zip(watched)
                            .for_each(|(sum, &pool)| *sum = sum.saturating_add(price.bytes(pool)));
                    }
                    if seconds.is_finite() && bytes.iter().zip(&room).all(|(bytes, room)| bytes <= room) {
                        let entries = label.entries | offer.entries;
                        let key = (entries, open.iter().map(|&at| earlier.get(at).copied().unwrap_or(pick)).collect());
                        let label = Label { earlier: earlier.clone(), last: Some(pick), entries, seconds, bytes };
                        groups.entry(key).or_default().push(label);
                    }
                }
            }
            for group in groups.values_mut() {
                group.sort_unstable_by(|a, b| a.seconds.total_cmp(&b.seconds).then_with(|| a.bytes.cmp(&b.bytes)));
            }
            loop {
                let slack: Vec<u64> = watched.iter().map(|&pool| (blur * self.budgets[pool] as f64) as u64).collect();
                groups.values_mut().for_each(|group| keep_unbeaten(group, &slack));
                if blur >= 1.0 || groups.values().map(Vec::len).sum::<usize>() <= WIDTH {
                    break;
                }
                blur = f64::max(1.5 * blur, 1.0 / 4096.0);
            }
            labels = groups.into_values().flatten().collect();
        }
        labels.retain(|label| label.entries & self.required == self.required);
        labels.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).map(|label| label.picks().to_vec())
    }
}

/// Of labels in the order of their time, drops those that a quicker one beats in every pool, give or take `slack`.
/// The leanest in each pool stays, so that blurring does not lose the picks that barely fit.
fn keep_unbeaten(labels: &mut Vec<Label>, slack: &[u64]) {
    let leanest = |pool: usize| (0..labels.len()).min_by_key(|&label| labels[label].bytes[pool]);
    let leanest: Vec<usize> = (0..slack.len()).filter_map(leanest).collect();
    let mut kept: Vec<Label> = Vec::new();
    for (index, label) in labels.drain(..).enumerate() {
        let beats = |quicker: &Label| {
            let mut pools = quicker.bytes.iter().zip(&label.bytes).zip(slack);
            pools.all(|((&theirs, &own), &slack)| theirs <= own.saturating_add(slack))
        };
        if leanest.contains(&index) || !kept.iter().rev().any(beats) {
            kept.push(label);
        }
    }
    *labels = kept;
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// A chain in which offer `i` is on device `i`, which has pool `i`, but for the last and slowest offer.
    fn problem(rng: &mut Rng, stages: usize) -> Problem {
        let in_pool = |pool: usize, seconds: f64, bytes: u64| Price {
            seconds,
            bytes: (0..2).map(|it| if it == pool { bytes } else { 0 }).collect(),
        };
        let slowness = [1.0, 1.0 + 3.0 * rng.f64(), 5.0 + 20.0 * rng.f64()];
        let stage = |index: usize| {
            let (bytes, work, hand_over) = (rng.u64(1000..9000), 0.5 + rng.f64(), 0.3 * rng.f64());
            let offer = |it: usize| {
                let price = in_pool(it, slowness[it] * work * bytes as f64 / 5000.0, bytes);
                Offer { price, entries: 1 << it }
            };
            let crossing = |from, to| in_pool(0, if from == to { 0.0 } else { hand_over }, 0);
            let prices = (0..3).map(|from| (0..3).map(|to| crossing(from, to)).collect()).collect();
            let ties = Vec::from_iter(index.checked_sub(1).map(|earlier| Tie { earlier, prices }));
            Stage { offers: (0..3).map(offer).collect(), ties }
        };
        let stages: Vec<Stage> = (0..stages).map(stage).collect();
        let budgets = (0..2).map(|_| rng.u64(1000..2500) * stages.len() as u64).collect();
        Problem { stages, entries: (0..3).map(|it| in_pool(it, 0.0, 500)).collect(), required: 0, budgets }
    }

    /// With eleven stages of unequal sizes, the unbeaten picks are more than the search keeps.
    #[test]
    fn blurring_stays_within_a_twentieth_of_the_best() {
        let mut rng = Rng::with_seed(5);
        for _ in 0..4 {
            let problem = problem(&mut rng, 11);
            let fits = |total: &Price| total.bytes.iter().zip(&problem.budgets).all(|(bytes, budget)| bytes <= budget);
            let picks = |number: u32| Vec::from_iter((0..11).map(|stage| (number / 3u32.pow(stage) % 3) as u8));
            let all = (0..3u32.pow(11)).map(|number| problem.total(&picks(number)));
            let best = all.filter(fits).map(|total| total.seconds).fold(f64::INFINITY, f64::min);
            let found = problem.total(&problem.solve(&mut Vec::new()).unwrap());
            assert!(fits(&found) && found.seconds <= 1.05 * best, "{found:?} against {best}");
        }
    }
}
