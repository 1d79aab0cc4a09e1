//! Chooses where a model's parts sit, its context and its micro-batch, within the budgets.

mod context;
mod offload;
mod refusal;
mod search;

use raddle_backend::{DeviceKind, Usage};
use raddle_ir::StageId;
use raddle_model::Model;
use raddle_sched::{
    Budgets, Claim, DeviceId, Forecast, Machine, Part, PartKind, Phase, Plan, Planner, Purpose, Reason, Request, Seat,
    SessionOptions, Shortfall, divide, fit,
};

use super::options::EngineOptions;
use super::shape::Shape;
use crate::devices::Opened;
use crate::error::{Error, Result};

/// The micro-batch, unless memory, streaming or a watchdog wants another.
const USUAL_MICRO_BATCH: u32 = 512;

/// The smallest micro-batch that is chosen.
const LEAST_MICRO_BATCH: u32 = 32;

/// The longest that a GPU may take over a dispatch, which cannot be cut.
const WATCHDOG_SECONDS: f64 = 0.6;

/// What decides the size of an engine's memory, besides its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    pub(super) context: u32,
    pub(super) micro_batch: u32,
}

/// Where one part of the model sits, and why.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seated {
    pub(super) part: Part,
    pub(super) seat: Seat,
    pub(super) reason: Reason,
}

/// A placed model that fits.
pub(super) struct Placement {
    pub(super) shape: Shape,
    pub(super) planner: Planner,
    pub(super) claims: Vec<Claim>,
    /// One for each stage of the planner's graph.
    pub(super) seating: Vec<Seated>,
    /// The prompt's steps, then the reply's.
    pub(super) workload: [Phase; 2],
}

/// A placement, or what keeps it from fitting.
type Attempt = std::result::Result<Placement, Box<Shortfall>>;

/// All that a choice depends on.
#[derive(Clone, Copy)]
pub(super) struct Planning<'a> {
    pub(super) devices: &'a Opened,
    pub(super) budgets: &'a Budgets,
    pub(super) model: &'a Model,
    pub(super) options: &'a EngineOptions,
}

impl Planning<'_> {
    /// The quickest placement that fits, or else the refusal.
    pub(super) fn best(&self) -> Result<Placement> {
        self.plain()?.map_or_else(|| self.searched(), |placement| self.within_watchdog(placement))
    }

    /// The same for a model that is known to have no [plain](Self::plain) placement.
    pub(super) fn searched(&self) -> Result<Placement> {
        self.within_watchdog(self.grow(self.search()?)?)
    }

    /// The placement that `--device` and `-ngl` give by themselves, if it is the one to take and it fits.
    pub(super) fn plain(&self) -> Result<Option<Placement>> {
        let Opened { machine, chosen, cpu, is_named, .. } = self.devices;
        let is_pinned = self.options.gpu_layers.is_some();
        // An integrated GPU may be slower than the processor.
        if !is_named && !is_pinned && machine[chosen[0]].info().kind == DeviceKind::IntegratedGpu {
            return Ok(None);
        }
        let seating = self.asked_seating(self.options.gpu_layers)?;
        let (least, most) = (self.options.least_context(self.model), self.options.most_context(self.model));
        let placement = match self.seated(self.sizes(most), &seating)? {
            Ok(placement) if least == most || !placement.has_slabs() => placement,
            Err(_) if least == most => return Ok(None),
            _ => match self.seated(self.sizes(least), &seating)? {
                Ok(placement) => self.grow(placement)?,
                Err(_) => return Ok(None),
            },
        };
        // A CPU that is named beside GPUs too small for the model is there to take what is left over.
        let gpus = chosen.iter().filter(|&device| device != cpu);
        let room = gpus.map(|&gpu| self.budgets[self.budgets.pool_of(gpu, Usage::Weights)].budget);
        let weights = placement.claims.iter().filter(|claim| claim.purpose <= Purpose::MappedWeights);
        let is_overflow = room.reduce(u64::saturating_add).is_some_and(|room| room < weights.map(|it| it.bytes).sum());
        Ok((is_pinned || !is_overflow).then_some(placement))
    }

    fn asked_seating(&self, gpu_layers: Option<u32>) -> Result<Vec<Seated>> {
        let preferences = offload::preferences(self.devices, self.model.config().layers as usize, gpu_layers)?;
        let seated = |(stage, &device): (usize, &DeviceId)| Seated {
            part: Part { stage: StageId::new(stage), kind: PartKind::Glue },
            seat: Seat::Loaded(device),
            reason: Reason::OnlySeat,
        };
        Ok(preferences.0.iter().enumerate().map(seated).collect())
    }

    fn sizes(&self, context: u32) -> Sizes {
        let micro_batch = if self.options.micro_batch == 0 { USUAL_MICRO_BATCH } else { self.options.micro_batch };
        Sizes { context, micro_batch }
    }

    fn shape(&self, Sizes { context, micro_batch }: Sizes) -> Result<Shape> {
        let micro_batch =
            if self.options.micro_batch == 0 { micro_batch.max(self.options.sequences) } else { micro_batch };
        Shape::new(self.model, self.options, context, micro_batch)
    }

    /// The model with its parts where `seating` has them.
    fn seated(&self, sizes: Sizes, seating: &[Seated]) -> Result<Attempt> {
        let seats = |parts: &[Part]| Vec::from_iter(reseat(seating, parts).iter().map(|it| vec![it.seat]));
        let place = |shape: Shape| -> Result<Attempt> {
            Ok(self.place(&self.devices.machine, shape, &seats, &[])?.map(|placement| {
                let parts = Vec::from_iter(placement.seating.iter().map(|it| it.part));
                Placement { seating: reseat(seating, &parts), ..placement }
            }))
        };
        let (shape, ends) = (self.shape(sizes)?, [seating[0].seat, seating[seating.len() - 1].seat]);
        if ends[0] == ends[1] && !self.devices.machine[ends[0].device()].info().capabilities.runs_on_host {
            match place(shape.with_drawing()?) {
                Ok(Ok(placement)) if !placement.has_ends_on_one_gpu() => {}
                // Drawing takes next to no memory.
                Ok(attempt) => return Ok(attempt),
                Err(_) => {}
            }
        }
        place(shape)
    }

    /// The quickest of the placements that `seats` allows, by the rates of `machine`.
    fn place(
        &self,
        machine: &Machine,
        shape: Shape,
        seats: &dyn Fn(&[Part]) -> Vec<Vec<Seat>>,
        busy: &[DeviceId],
    ) -> Result<Attempt> {
        let ((graph, parts), workload) = (divide(&shape.io.graph), self.workload(&shape)?);
        let (seats, classes, slots) = (&seats(&parts), &shape.classes(), SessionOptions::default().slots);
        let request = Request { graph: &graph, seats, busy, limit: shape.limit, classes, slots, workload: &workload };
        let (snapshots, mut budgets) = (self.snapshots(&shape), self.budgets.clone());
        for ((id, pool), bytes) in self.budgets.pools().zip(self.budgets.taken(&snapshots)) {
            budgets.lower(id, pool.budget.saturating_sub(bytes));
        }
        let with_snapshots = |claims: Vec<Claim>| Vec::from_iter(claims.into_iter().chain(snapshots));
        match fit(machine, &budgets, &request) {
            Ok(fit) => {
                let seats = parts.into_iter().zip(fit.planner.seats()).zip(fit.reasons);
                let seating = seats.map(|((part, &seat), reason)| Seated { part, seat, reason }).collect();
                Ok(Ok(Placement { shape, planner: fit.planner, claims: with_snapshots(fit.claims), seating, workload }))
            }
            Err(raddle_sched::Error::DoesNotFit(shortfall)) => {
                let (claims, budgets) = (with_snapshots(shortfall.claims), self.budgets.clone());
                Ok(Err(Box::new(Shortfall { claims, budgets, seats: shortfall.seats })))
            }
            Err(other) => Err(Error::from(other)),
        }
    }

    /// The host's memory for the snapshots of states, which no plan has a buffer for.
    fn snapshots(&self, shape: &Shape) -> Option<Claim> {
        let (device, bytes) = (self.devices.cpu, shape.snapshot_bytes());
        (bytes > 0).then_some(Claim { device, usage: Usage::Readback, purpose: Purpose::State, bytes })
    }

    fn workload(&self, shape: &Shape) -> Result<[Phase; 2]> {
        let (prompt, reply) =
            (self.options.workload.prompt.clamp(1, shape.context), self.options.workload.reply.max(1));
        let (steps, sequences) =
            (prompt.div_ceil(shape.micro_batch() as u32), shape.limit[shape.io.sequences] as usize);
        let reading = shape.live(prompt.div_ceil(steps) as usize, 1, 1)?;
        let depth = prompt.saturating_add(reply / 2).min(shape.context);
        Ok([
            Phase { live: reading, context: prompt.div_ceil(2), runs: steps.into() },
            Phase { live: shape.live(sequences, sequences, sequences)?, context: depth, runs: reply.into() },
        ])
    }

    /// Halves a micro-batch that is ours to choose, until no dispatch is long enough for a driver to reset its GPU.
    fn within_watchdog(&self, mut placement: Placement) -> Result<Placement> {
        while self.options.micro_batch == 0
            && placement.sizes().micro_batch > LEAST_MICRO_BATCH
            && placement.tries_watchdog()?
        {
            let sizes = Sizes { micro_batch: placement.sizes().micro_batch / 2, ..placement.sizes() };
            match self.seated(sizes, &placement.seating)? {
                Ok(smaller) if smaller.sizes() != placement.sizes() => placement = smaller,
                _ => break,
            }
        }
        Ok(placement)
    }
}

impl Placement {
    pub(super) fn sizes(&self) -> Sizes {
        Sizes { context: self.shape.context, micro_batch: self.shape.micro_batch() as u32 }
    }

    /// Whether other rates might call for another plan of the same seats.
    pub(super) fn depends_on_rates(&self) -> Result<bool> {
        let kind = |seated: &Seated| self.planner.machine()[seated.seat.device()].info().kind;
        Ok(self.seating.iter().any(|seated| kind(seated) == DeviceKind::IntegratedGpu) || self.tries_watchdog()?)
    }

    /// Whether a full micro-batch at the end of the context has a step that a GPU's watchdog might not wait for.
    fn tries_watchdog(&self) -> Result<bool> {
        let (live, machine) = (self.shape.live(self.shape.micro_batch(), 1, 1)?, self.planner.machine());
        if !machine.ids().any(|device| machine.has_watchdog(device)) {
            return Ok(false);
        }
        let (plan, forecast) = self.forecast(&Phase { live, context: self.shape.context, runs: 1.0 })?;
        let mut watched = plan.steps.iter().zip(forecast.steps).filter(|(step, _)| machine.has_watchdog(step.device));
        Ok(watched.any(|(_, time)| time.end - time.start > WATCHDOG_SECONDS))
    }

    /// The plan of one run of `phase`, and its predicted course.
    pub(super) fn forecast(&self, phase: &Phase) -> Result<(Plan, Forecast)> {
        let plan = self.planner.plan(self.shape.capacity(phase.live))?;
        let forecast = self.planner.forecast(&plan, &phase.live, phase.context);
        Ok((plan, forecast))
    }

    /// The predicted time of the whole workload.
    fn seconds(&self) -> Result<f64> {
        self.workload.iter().map(|phase| Ok(phase.runs * self.forecast(phase)?.1.seconds())).sum()
    }

    /// Whether one GPU has every node of the embedding and of the output, as [`Shape::with_drawing`] needs.
    fn has_ends_on_one_gpu(&self) -> bool {
        let ends = [&self.seating[0], &self.seating[self.seating.len() - 1]].map(|it| it.part.stage);
        let nodes = self.planner.placement().nodes();
        let mut devices = nodes.filter(|(_, node, _)| ends.contains(&self.seating[node.stage.index()].part.stage));
        let is_gpu = |device: DeviceId| !self.planner.machine()[device].info().capabilities.runs_on_host;
        devices.next().is_some_and(|(.., gpu)| is_gpu(gpu) && devices.all(|(.., device)| device == gpu))
    }

    fn has_slabs(&self) -> bool {
        context::has_slabs(&self.shape, &self.claims)
    }
}

/// Whether more than the embedding is read from the disk.
fn pages_layers(seating: &[Seated]) -> bool {
    seating.iter().any(|it| it.part.stage.index() > 0 && matches!(it.seat, Seat::Paged(_)))
}

/// `seating` for the `parts` of a like graph. A stage that has more parts there puts them with its last.
fn reseat(seating: &[Seated], parts: &[Part]) -> Vec<Seated> {
    let stages = parts.chunk_by(|a, b| a.stage == b.stage).flat_map(|parts| {
        let old = Vec::from_iter(seating.iter().filter(|old| old.part.stage == parts[0].stage));
        parts.iter().enumerate().map(move |(index, &part)| Seated { part, ..*old[index.min(old.len() - 1)] })
    });
    stages.collect()
}
