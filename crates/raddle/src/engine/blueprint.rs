//! Everything about an engine that is settled before a weight is loaded.

use raddle_backend::Timing;
use raddle_model::Model;
use raddle_sched::{Plan, Planner};

use super::offload::preferences;
use super::options::{DEFAULT_CONTEXT, EngineOptions};
use super::shape::Shape;
use crate::devices::Opened;
use crate::error::Result;

/// A model placed on open devices. It can be planned without touching the weights, or become an
/// [`Engine`](super::Engine).
pub struct Blueprint {
    pub(super) planner: Planner,
    pub(super) shape: Shape,
    pub(super) timing: Timing,
}

impl Blueprint {
    /// Opens the devices that `options` name, and places `model` on them.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::on(&Opened::open(&options.devices, options.threads)?, model, options)
    }

    /// Places `model` on devices that are open already, in place of those that `options` name.
    pub fn on(devices: &Opened, model: &Model, options: &EngineOptions) -> Result<Self> {
        let config = model.config();
        let context = options.context.unwrap_or(DEFAULT_CONTEXT.min(config.context));
        let shape = Shape::new(model, options, context)?;
        let preferences = preferences(devices, config.layers as usize, options.gpu_layers)?;
        let place = |shape: &Shape| Planner::new(&shape.io.graph, &devices.machine, &preferences, shape.limit);
        let drawing = shape.with_drawing()?;
        let (planner, shape) = match place(&drawing) {
            Ok(planner) if has_ends_on_one_gpu(&planner) => (planner, drawing),
            _ => (place(&shape)?, shape),
        };
        Ok(Self { planner, shape, timing: options.timing })
    }

    /// The plan that a step of `tokens` tokens of one sequence would use.
    pub fn plan(&self, tokens: usize) -> Result<Plan> {
        Ok(self.planner.plan(self.shape.capacity(self.shape.live(tokens, 1, 1)?))?)
    }
}

/// Whether one GPU has every node of the embedding and of the output, as [`Shape::with_drawing`] needs.
fn has_ends_on_one_gpu(planner: &Planner) -> bool {
    let (placed, machine) = (planner.placement(), planner.machine());
    let ends = [0, placed.graph.stages().len() - 1];
    let mut devices =
        placed.nodes().filter(|(_, node, _)| ends.contains(&node.stage.index())).map(|(.., device)| device);
    let gpu = devices.next().filter(|&device| !machine[device].info().capabilities.runs_on_host);
    gpu.is_some_and(|gpu| devices.all(|device| device == gpu))
}
