//! Placement by the cost model, for a model that does not simply go where it is asked to.

use std::panic::resume_unwind;

use raddle_sched::{DeviceId, Machine, Part, PartKind, PoolId, Purpose, Rates, Seat};

use super::{Attempt, LEAST_MICRO_BATCH, Placement, Planning, Sizes, pages_layers, reseat};
use crate::error::Result;

/// The micro-batches to try where weights stream. A larger one pays for the copies less often, and takes room from
/// the weights that could stay on the GPU.
const STREAMED_MICRO_BATCHES: [u32; 4] = [512, 1024, 2048, 4096];

impl Planning<'_> {
    /// The quickest placement at the least context, or else the refusal.
    pub(super) fn search(&self) -> Result<Placement> {
        let ((machine, gpus), resident) = (self.favouring_named(), self.check()?);
        let spills =
            resident.seating.iter().any(|it| it.part.stage.index() > 0 && it.seat.device() == self.devices.cpu);
        let is_free = self.options.micro_batch == 0;
        // Each other candidate: its micro-batch, and the GPUs that it may stream to.
        let mut others: Vec<(u32, &[DeviceId])> = Vec::new();
        if is_free && pages_layers(&resident.seating) {
            others.push((resident.sizes().micro_batch.min(4 * LEAST_MICRO_BATCH), &[]));
        }
        if self.options.gpu_layers.is_none() && !gpus.is_empty() && spills {
            let largest = self.options.workload.prompt.max(STREAMED_MICRO_BATCHES[0]).div_ceil(2).saturating_mul(4);
            let sizes = if is_free { &STREAMED_MICRO_BATCHES[..] } else { &[self.options.micro_batch] };
            others.extend(sizes.iter().filter(|&&size| !is_free || size < largest).map(|&size| (size, &gpus[..])));
        }
        let attempt = |micro_batch, gpus| self.attempt(&machine, Sizes { micro_batch, ..resident.sizes() }, gpus);
        let others: Vec<Attempt> = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(others.into_iter().map(|(size, gpus)| scope.spawn(move || attempt(size, gpus))));
            threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic))).collect::<Result<_>>()
        })?;
        let mut best = (resident.seconds()?, resident);
        let streams = |it: &Placement| it.seating.iter().any(|it| matches!(it.seat, Seat::Streamed { .. }));
        let usual = best.1.sizes().micro_batch;
        for other in others.into_iter().flatten().filter(|it| it.sizes().micro_batch <= usual || streams(it)) {
            best = std::cmp::min_by(best, (other.seconds()?, other), |a, b| a.0.total_cmp(&b.0));
        }
        self.sparing_commit(&machine, best.1)
    }

    /// Under a commit limit that the weights pass, their copies gain little over the mapped file, and take what the
    /// context and, if the limit is the system's, other programs need. So they get half of it at most.
    fn sparing_commit(&self, machine: &Machine, placement: Placement) -> Result<Placement> {
        if machine.ids().len() > 1
            || !placement.seating.iter().any(|it| it.part.stage.index() > 0 && matches!(it.seat, Seat::Mapped(_)))
        {
            return Ok(placement);
        }
        let needed = self.budgets.taken(placement.claims.iter().filter(|claim| claim.purpose >= Purpose::State));
        let mut budgets = self.budgets.clone();
        budgets.lower(
            PoolId::COMMITTED,
            needed[PoolId::COMMITTED.index()].saturating_add(budgets[PoolId::COMMITTED].budget / 2),
        );
        Ok(Planning { budgets: &budgets, ..*self }.attempt(machine, placement.sizes(), &[])?.unwrap_or(placement))
    }

    /// The quickest placement that streams nothing, or else the refusal. Whether there is one does not depend on the
    /// rates.
    pub(in crate::engine) fn check(&self) -> Result<Placement> {
        let (machine, mut sizes) = (self.favouring_named().0, self.sizes(self.options.least_context(self.model)));
        loop {
            match self.attempt(&machine, sizes, &[])? {
                Ok(placement) => return Ok(placement),
                Err(_) if self.options.micro_batch == 0 && sizes.micro_batch > LEAST_MICRO_BATCH => {
                    sizes.micro_batch /= 4
                }
                Err(shortfall) => return Err(self.refusal(sizes, shortfall)?),
            }
        }
    }

    /// Lets every part choose its seat, but `-ngl` says which are on GPUs.
    pub(super) fn attempt(&self, machine: &Machine, sizes: Sizes, stream_to: &[DeviceId]) -> Result<Attempt> {
        let pins = self.options.gpu_layers.map(|layers| self.asked_seating(Some(layers))).transpose()?;
        let seats = |parts: &[Part]| match &pins {
            Some(pins) => Vec::from_iter(reseat(pins, parts).iter().map(|pin| {
                let alike =
                    machine.ids().filter(|&it| (it == self.devices.cpu) == (pin.seat.device() == self.devices.cpu));
                alike.flat_map(|device| Seat::all_on(machine, device, &[])).collect()
            })),
            None => Vec::from_iter(parts.iter().map(|part| {
                let gpus = if matches!(part.kind, PartKind::Dense | PartKind::Sparse) { stream_to } else { &[] };
                machine.ids().flat_map(|device| Seat::all_on(machine, device, gpus)).collect()
            })),
        };
        let busy = if self.devices.is_named && pins.is_none() { &self.devices.chosen[..] } else { &[] };
        self.place(machine, self.shape(sizes)?, &seats, busy)
    }

    /// The machine as the search is to see it, in which a GPU that the user has named is filled before the CPU even
    /// if it is the slower. And the GPUs that really are the quicker.
    pub(super) fn favouring_named(&self) -> (Machine, Vec<DeviceId>) {
        let (mut machine, mut quicker) = (self.devices.machine.clone(), Vec::new());
        let cpu = *machine.rates(self.devices.cpu);
        for gpu in machine.ids().filter(|&device| device != self.devices.cpu) {
            let own = *machine.rates(gpu);
            if self.devices.is_named && (own.bandwidth < 2.0 * cpu.bandwidth || own.arithmetic < cpu.arithmetic) {
                let [bandwidth, arithmetic, float_arithmetic, attention] =
                    [cpu.bandwidth, cpu.arithmetic, cpu.float_arithmetic, cpu.attention].map(|rate| 2.0 * rate);
                let link = own.link.max(bandwidth);
                machine.set_rates(gpu, Rates { bandwidth, arithmetic, float_arithmetic, attention, link, ..cpu });
            } else if own.arithmetic > cpu.arithmetic {
                quicker.push(gpu);
            }
        }
        (machine, quicker)
    }
}
