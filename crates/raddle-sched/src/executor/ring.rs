//! A plan, compiled once for each slot of its ring.

use raddle_backend::{Buffer, BufferSpec, Program};
use raddle_ir::InputId;

use super::residents::Residents;
use super::{SessionOptions, Ticket};
use crate::error::Error;
use crate::machine::Machine;
use crate::plan::{Holds, Plan, PlannedBuffer, StepId};

pub(super) struct Ring {
    pub(super) plan: Plan,
    pub(super) slots: Vec<Slot>,
    /// The slot of the next run.
    pub(super) next: usize,
    /// For each of the plan's inputs: whether the run being filled has set it.
    pub(super) is_set: Vec<bool>,
}

/// The inputs, outputs and programs of one run at a time.
pub(super) struct Slot {
    /// One for each step.
    pub(super) programs: Vec<Program>,
    /// One for each of the plan's buffers.
    pub(super) buffers: Vec<Buffer>,
    /// The inputs that have been [left](super::Run::leave) before, and so have every byte written.
    pub(super) filled: Vec<InputId>,
    /// The run whose outputs it holds or will hold.
    pub(super) ticket: Option<Ticket>,
    /// The number of that run in the trace, until its times have been collected.
    pub(super) untraced: Option<usize>,
}

impl Slot {
    pub(super) fn wait(&self) -> Result<(), Error> {
        // The last step is likely to finish last, so starting there sleeps only once.
        Ok(self.programs.iter().rev().filter_map(Program::last_run).try_for_each(|timepoint| timepoint.wait())?)
    }
}

impl Ring {
    pub(super) fn new(
        plan: Plan,
        machine: &Machine,
        residents: &Residents,
        options: SessionOptions,
    ) -> Result<Self, Error> {
        let mut slots: Vec<Slot> = Vec::new();
        let arenas = plan.arena_keys();
        for slot in 0..options.slots {
            let allocate = |planned: &PlannedBuffer, name: String| {
                Ok(machine[planned.device].allocate(BufferSpec { name, bytes: planned.bytes, usage: planned.usage })?)
            };
            let buffers =
                plan.buffers.iter().enumerate().map(|(index, planned)| match (planned.holds, slots.first()) {
                    (Holds::Slot, _) => allocate(planned, format!("{} (slot {slot})", planned.name)),
                    (_, Some(first)) => Ok(first.buffers[index].clone()),
                    (Holds::Arena, None) => match arenas[index].and_then(|key| residents.arenas.get(&key)) {
                        Some(shared) if shared.spec().bytes >= planned.bytes => Ok(shared.clone()),
                        _ => allocate(planned, planned.name.clone()),
                    },
                    (Holds::Weight(tensor, _) | Holds::State(tensor), None) => {
                        residents.get(tensor, planned.device).cloned()
                    }
                });
            let buffers: Vec<Buffer> = buffers.collect::<Result<_, Error>>()?;
            let programs = plan.steps.iter().enumerate().map(|(index, step)| {
                let name = format!("step {}", StepId::new(index));
                machine[step.device].compile(&name, &step.relays, &step.commands, &buffers, options.timing)
            });
            let programs = programs.collect::<Result<_, _>>()?;
            slots.push(Slot { programs, buffers, filled: Vec::new(), ticket: None, untraced: None });
        }
        Ok(Self { is_set: vec![false; plan.inputs.len()], plan, slots, next: 0 })
    }
}
