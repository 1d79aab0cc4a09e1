//! Everything about an engine that is settled before a weight is loaded.

use raddle_model::Model;
use raddle_sched::{Budgets, Plan, PoolId};

use super::options::EngineOptions;
use super::planning::{Placement, Planning};
use super::report::Report;
use crate::devices::measure::{Measure, measure, recall};
use crate::devices::{Facts, Opened};
use crate::error::Result;
use crate::memory::Reservation;

/// A model placed on open devices, within their memory. It can be planned without touching the weights, or become
/// an [`Engine`](super::Engine). It leaves room for the engines that the process has when it is made, and keeps none
/// for itself until it is loaded.
pub struct Blueprint {
    pub(super) placement: Placement,
    pub(super) budgets: Budgets,
    pub(super) options: EngineOptions,
    /// The context that enough memory would give.
    pub(super) most_context: u32,
    facts: Facts,
}

/// When the devices' speeds are measured, if the cache does not have them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rated {
    IfItMatters,
    Always,
}

impl Blueprint {
    /// Opens the devices that `options` name, and places `model` on them.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::on(&Opened::open(&options.devices, options.threads)?, model, options)
    }

    /// Places `model` on devices that are open already, in place of those that `options` name. If it cannot fit, the
    /// error is [`Error::DoesNotFit`](crate::Error::DoesNotFit), and nothing has been allocated.
    ///
    /// Where the choice depends on the devices' speeds, the first process to need them takes a few seconds for each
    /// device to measure them.
    pub fn on(devices: &Opened, model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::within(&mut devices.clone(), model, options, &[], Rated::IfItMatters)
    }

    /// Like [`on`](Self::on), but with measured speeds in any case, for the predictions of the [report](Self::report).
    pub fn measured(devices: &Opened, model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::within(&mut devices.clone(), model, options, &[], Rated::Always)
    }

    /// `learned` has the budgets that failed allocations have shown.
    pub(super) fn within(
        devices: &mut Opened,
        model: &Model,
        options: &EngineOptions,
        learned: &[(PoolId, u64)],
        rated: Rated,
    ) -> Result<Self> {
        let current_budgets = |devices: &Opened| {
            let mut budgets = devices.budgets(&options.memory_limits)?;
            learned.iter().for_each(|&(pool, budget)| budgets.lower(pool, budget));
            Ok::<_, crate::Error>(budgets)
        };
        let (most_context, facts) = (options.most_context(model), devices.facts);
        let finish = |placement, budgets| Self { placement, budgets, options: options.clone(), most_context, facts };
        let mut needs_search = false;
        if rated == Rated::IfItMatters
            && let Ok(budgets) = current_budgets(devices)
        {
            match (Planning { devices, budgets: &budgets, model, options }).plain()? {
                Some(placement) if !placement.depends_on_rates()? => return Ok(finish(placement, budgets)),
                placement => needs_search = placement.is_none(),
            }
        }
        devices.widen()?;
        let budgets = current_budgets(devices)?;
        if devices.facts == Facts::Measured && !recall(&mut devices.machine, &budgets) {
            // A refusal must not wait for the measurements.
            Planning { devices, budgets: &budgets, model, options }.check()?;
            measure(&mut devices.machine, &budgets, Measure::IfUnknown)?;
        }
        let planning = Planning { devices, budgets: &budgets, model, options };
        let placement = if needs_search { planning.searched() } else { planning.best() }?;
        Ok(finish(placement, budgets))
    }

    pub(super) fn reserve(&self) -> Reservation {
        Reservation::new(self.placement.planner.machine(), self.facts, &self.budgets, &self.placement.claims)
    }

    /// The plan that a step of `tokens` tokens of one sequence would use.
    pub fn plan(&self, tokens: usize) -> Result<Plan> {
        let Placement { planner, shape, .. } = &self.placement;
        Ok(planner.plan(shape.capacity(shape.live(tokens, 1, 1)?))?)
    }

    /// The memory of each pool, the predicted speeds, and the reason for each choice.
    pub fn report(&self) -> Result<Report> {
        Report::new(self)
    }

    /// If some weights have no room in memory: how many, and what reading them from the disk will cost.
    pub fn warning(&self) -> Result<Option<String>> {
        super::report::paging_warning(&self.placement)
    }
}
