//! What would fit, for a model that does not.

use raddle_backend::Usage;
use raddle_ir::DType;
use raddle_sched::{Claim, PoolId, Purpose, Reason, Seat, Shortfall, Size, divide};

use super::context::{CONTEXT_STEP, activations, largest};
use super::{Planning, Seated, Sizes, pages_layers};
use crate::engine::options::EngineOptions;
use crate::error::{Error, Result};

impl Planning<'_> {
    /// The error for `shortfall`, which the leanest placement has at `sizes`.
    pub(super) fn refusal(&self, sizes: Sizes, shortfall: Box<Shortfall>) -> Result<Error> {
        let parts = divide(&self.shape(sizes)?.io.graph).1.into_iter().zip(&shortfall.seats);
        let lean = Vec::from_iter(parts.map(|(part, &seat)| Seated { part, seat, reason: Reason::OnlySeat }));
        let activations = activations(&shortfall.claims);
        let fits = |planning: &Planning<'_>, context: u32, seating: &[Seated]| {
            let claims = planning.residents(Sizes { context, ..sizes }, seating)?.1;
            Ok(self.budgets.hold(&[claims, activations.clone()].concat()))
        };
        let step = if sizes.context > 8 * CONTEXT_STEP { CONTEXT_STEP } else { CONTEXT_STEP / 8 };
        let most_context = |seating: &[Seated]| {
            let context = largest(0, sizes.context - 1, step, |context| fits(self, context, seating))?;
            let mut guesses = self.contexts_across_pools(Sizes { context: context.max(step), ..sizes }, seating)?;
            guesses.retain(|&guess| guess / step * step > context);
            for guess in guesses.into_iter().map(|guess| guess.min(sizes.context - 1) / step * step) {
                let found = self.attempt(&self.favouring_named().0, Sizes { context: guess, ..sizes }, &[])?;
                if found.is_ok_and(|found| pages_layers(seating) || !pages_layers(&found.seating)) {
                    return Ok(guess.max(context));
                }
            }
            Ok::<_, Error>(context)
        };

        let mut remedies = Vec::new();
        let mapped = |seat: Seat| if let Seat::Paged(device) = seat { Seat::Mapped(device) } else { seat };
        let in_memory =
            lean.iter().map(|it| if it.part.stage.index() > 0 { Seated { seat: mapped(it.seat), ..*it } } else { *it });
        let in_memory = Vec::from_iter(in_memory);
        let (quick, slow) = (most_context(&in_memory)?, most_context(&lean)?);
        remedies.extend((quick > 0).then(|| format!("-c {quick}")));
        remedies.extend((slow > quick).then(|| format!("-c {slow}, slowly, with weights read from the disk")));
        let smaller_cache =
            Planning { options: &EngineOptions { kv_type: DType::Q8_0, ..self.options.clone() }, ..*self };
        if self.options.kv_type != DType::Q8_0 && fits(&smaller_cache, sizes.context, &lean).unwrap_or(false) {
            remedies.push("--kv-type q8_0".to_owned());
        }
        if let Some(layers) = self.options.gpu_layers.map(|layers| layers.min(self.model.config().layers)) {
            let with_layers = |layers: u32| {
                let Ok(mut seating) = self.asked_seating(Some(layers)) else { return Ok(false) };
                let on_cpu = seating.iter_mut().filter(|it| it.seat.device() == self.devices.cpu);
                on_cpu.for_each(|it| {
                    it.seat = *Seat::all_on(&self.devices.machine, it.seat.device(), &[]).last().unwrap_or(&it.seat)
                });
                fits(self, sizes.context, &seating)
            };
            let most = largest(0, layers.saturating_sub(1), 1, with_layers)?;
            if most < layers && with_layers(most)? {
                remedies.push(format!("-ngl {most}, or no -ngl"));
            }
        }
        remedies.extend(self.smaller_model(&shortfall.claims));
        remedies.extend(remedies.is_empty().then(|| "more memory, or fewer devices".to_owned()));
        Ok(Error::DoesNotFit { context: sizes.context, shortfall, remedies })
    }

    /// Contexts that may fit, the largest first, if the cache spread into the room that `seating` leaves in other pools.
    /// It moves by whole layers, so some of that room is lost.
    fn contexts_across_pools(&self, sizes: Sizes, seating: &[Seated]) -> Result<Vec<u32>> {
        let pools = self.physical_pools();
        if pools.len() == 1 || self.options.gpu_layers.is_some() {
            return Ok(Vec::new());
        }
        let claims = self.residents(sizes, seating)?.1;
        let taken = self.budgets.taken(&claims);
        let unused: f64 = pools.iter().map(|&pool| self.budgets[pool].budget as f64 - taken[pool.index()] as f64).sum();
        let cache: u64 = claims.iter().filter(|it| it.purpose == Purpose::State).map(|it| it.bytes).sum();
        let context = |share: f64| (f64::from(sizes.context) * (1.0 + share * unused / cache as f64)) as u32;
        Ok([0.85, 0.6, 0.3].map(context).into())
    }

    /// The host's RAM, and each discrete GPU's memory.
    fn physical_pools(&self) -> Vec<PoolId> {
        let machine = &self.devices.machine;
        let discrete =
            machine.ids().filter(|&it| machine[it].heap(Usage::Weights).is_some_and(|heap| !heap.is_host_memory));
        let mut pools = Vec::from_iter(discrete.map(|device| self.budgets.pool_of(device, Usage::Weights)));
        pools.push(PoolId::RESIDENT);
        pools.dedup();
        pools
    }

    /// How much smaller a model would have to be, if this one is too large for all the memory together.
    fn smaller_model(&self, claims: &[Claim]) -> Option<String> {
        let room = self.physical_pools().into_iter().map(|pool| self.budgets[pool].budget).fold(0, u64::saturating_add);
        let bytes = |is_counted: fn(&&Claim) -> bool| claims.iter().filter(is_counted).map(|it| it.bytes).sum::<u64>();
        let (weights, others) = (bytes(|it| it.purpose < Purpose::State), bytes(|it| it.purpose >= Purpose::State));
        (room < weights.saturating_add(others)).then(|| match room.checked_sub(others) {
            Some(left) => format!("weights of up to {}, where these are {}", Size(left), Size(weights)),
            None => format!("a model that needs no more than {} at this context", Size(room)),
        })
    }
}
