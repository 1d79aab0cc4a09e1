//! When each step of a plan will run.

use std::ops::Range;

use raddle_backend::Command;
use raddle_ir::{Extents, Kernel, Node, View};

use crate::machine::DeviceId;
use crate::plan::Plan;
use crate::planner::Planner;
use crate::seat::Seat;

/// The predicted course of one run, in seconds from its submission.
#[derive(Clone, Debug, PartialEq)]
pub struct Forecast {
    /// When each step runs.
    pub steps: Vec<Range<f64>>,
    /// How much of that time goes into reading paged weights from the disk.
    pub paging: f64,
}

impl Forecast {
    /// When the run is complete.
    pub fn seconds(&self) -> f64 {
        self.steps.iter().map(|step| step.end).fold(0.0, f64::max)
    }
}

impl Planner {
    /// Predicts a run of one of this planner's plans, with `live` rows that each attend to `context` positions.
    pub fn forecast(&self, plan: &Plan, live: &Extents, context: u32) -> Forecast {
        let mut steps: Vec<Range<f64>> = Vec::new();
        let mut queues: Vec<Option<f64>> = vec![None; plan.devices.len()];
        let mut paging = 0.0;
        for step in &plan.steps {
            let (rates, queue) = (self.machine.rates(step.device), &mut queues[step.device.index()]);
            let handed_over = step.waits.iter().map(|wait| {
                steps[wait.index()].end + self.machine.hand_over_seconds(plan.steps[wait.index()].device, step.device)
            });
            // A queue's first step waits for the host.
            let start = handed_over.fold(queue.unwrap_or(rates.hand_over_seconds()), f64::max);
            let kernels = step.nodes.iter().zip(step.dispatches()).map(|(&node, dispatch)| {
                let reading = self.paging_seconds(&plan.graph[node], step.device, &dispatch.kernel, live);
                paging += reading;
                reading + rates.kernel_seconds(&dispatch.kernel, live, context)
            });
            let copies = step.commands.iter().filter_map(|command| match command {
                Command::Copy { ty, from, .. } => Some(ty.map_or(from.bytes, |ty| ty.bytes(live))),
                Command::Dispatch(_) | Command::Barrier => None,
            });
            let work = kernels.sum::<f64>() + rates.link_seconds(copies.sum::<u64>() as f64);
            let end = start + rates.seconds_after(start - queue.unwrap_or(0.0), work);
            steps.push(start..*queue.insert(end));
        }
        Forecast { steps, paging }
    }

    /// How long a kernel waits for the disk, if its weights are paged.
    pub(crate) fn paging_seconds(&self, node: &Node, device: DeviceId, kernel: &Kernel, live: &Extents) -> f64 {
        let is_paged = self.seats[node.stage.index()] == Seat::Paged(device);
        let is_matrix = |input: &View| self.uses.get(input.tensor.index()).is_some_and(Option::is_some);
        let paged = node.inputs.iter().enumerate().filter(|(_, input)| is_paged && is_matrix(input));
        self.machine
            .rates(device)
            .link_seconds(paged.map(|(position, _)| kernel.touched_bytes(position, live, 1)).sum())
    }
}
