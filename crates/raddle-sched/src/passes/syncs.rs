//! Orders every two accesses that conflict: by barriers within a step, and by waits between steps. It looks only at
//! addresses, so it is right whatever the earlier passes reuse.

use raddle_backend::{Command, Region, Relay};
use raddle_ir::Mode;

use super::clock::Clock;
use crate::plan::{Holds, Plan, StepId};

/// Completes `plan` with the barriers and waits that it needs, and no wait that others imply.
pub fn insert_syncs(mut plan: Plan) -> Plan {
    for step in &mut plan.steps {
        step.commands = with_barriers(std::mem::take(&mut step.commands));
    }
    insert_waits(&mut plan);
    plan
}

fn overlap(a: &Region, b: &Region) -> bool {
    a.buffer == b.buffer && a.offset < b.range().end && b.offset < a.range().end
}

fn with_barriers(commands: Vec<Command>) -> Vec<Command> {
    let mut ordered = Vec::with_capacity(2 * commands.len());
    let mut since_barrier: Vec<(Region, Mode)> = Vec::new();
    for command in commands {
        let conflicts = |(a, mode): (Region, Mode)| {
            since_barrier.iter().any(|(b, other)| mode.conflicts_with(*other) && overlap(&a, b))
        };
        if command.accesses().any(conflicts) {
            ordered.push(Command::Barrier);
            since_barrier.clear();
        }
        since_barrier.extend(command.accesses());
        ordered.push(command);
    }
    ordered
}

/// The steps that have touched a buffer since, and including, its last write.
#[derive(Clone, Default)]
struct Users {
    writer: Option<StepId>,
    readers: Vec<StepId>,
}

/// Queues share ring slots, where a tensor has its buffer to itself, and a transfer queue shares its device's arenas.
fn insert_waits(plan: &mut Plan) {
    let devices = plan.devices.len();
    let mut users = vec![Users::default(); plan.buffers.len()];
    let mut clocks = vec![Clock::new(devices); devices];
    let mut starts: Vec<Clock> = Vec::new();
    let mut latest: Vec<Option<StepId>> = vec![None; devices];
    // What transfer queues have written to arenas, until the arena's own queue has waited for it.
    let mut incoming: Vec<(Region, StepId)> = Vec::new();
    for id in (0..plan.steps.len()).map(StepId::new) {
        let step = &plan.steps[id.index()];
        let mut needed = Vec::new();
        let mut touch = |(region, mode): (Region, Mode), is_ordered: &dyn Fn(StepId) -> bool| {
            if plan.buffers[region.buffer.index()].holds == Holds::Slot {
                let Users { writer, readers } = &mut users[region.buffer.index()];
                needed.extend(writer.filter(|&other| !is_ordered(other)));
                if mode == Mode::Write {
                    needed.extend(readers.drain(..).filter(|&other| !is_ordered(other)));
                    *writer = Some(id);
                } else {
                    readers.push(id);
                }
            }
        };
        // Commands follow their queue's earlier steps anyway, but the host's part of a step does not.
        step.relays.iter().flat_map(Relay::accesses).for_each(|access| touch(access, &|other| other == id));
        let is_same_queue = |other: StepId| plan.steps[other.index()].device == step.device;
        step.commands.iter().flat_map(Command::accesses).for_each(|access| touch(access, &is_same_queue));
        for (region, _) in step.commands.iter().flat_map(Command::accesses) {
            let buffer = &plan.buffers[region.buffer.index()];
            if buffer.holds == Holds::Arena && buffer.device != step.device {
                needed.extend(latest[buffer.device.index()]);
                incoming.push((region, id));
            } else {
                needed.extend(incoming.extract_if(.., |(written, _)| overlap(written, &region)).map(|(_, step)| step));
            }
        }
        latest[step.device.index()] = Some(id);

        // A step can imply only earlier ones, so taking the latest first leaves no wait that another implies.
        needed.sort_unstable_by(|a, b| b.cmp(a));
        let clock = &mut clocks[step.device.index()];
        needed.retain(|&other| {
            let device = plan.steps[other.index()].device;
            let is_new = !clock.includes(device, other);
            clock.wait_for(device, other, &starts[other.index()]);
            is_new
        });
        starts.push(clock.clone());
        plan.steps[id.index()].waits = needed;
    }
}
