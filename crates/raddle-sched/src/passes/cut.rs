//! Cuts steps further: where weights stream in on a transfer queue, and where a GPU's watchdog would lose patience.

use raddle_backend::{Command, Region};
use raddle_ir::{Kernel, PAGE_TOKENS, Reach};

use crate::machine::{DeviceId, Machine};
use crate::plan::{Holds, Plan, Step};

/// The longest that a GPU's step should take. Intel's Linux driver resets the GPU after 0.64 s without a chance to
/// preempt it, and Windows after 2 s.
const LONGEST_STEP_SECONDS: f64 = 0.25;

/// Gives the copies of streamed weights steps of their own on their GPU's transfer queue, begins a step at each node
/// that needs such a copy, and keeps a GPU's steps short by their predicted time at full capacity and context.
pub fn cut(mut plan: Plan, machine: &Machine) -> Plan {
    let mut steps: Vec<Step> = Vec::new();
    // The targets of copies on transfer queues that nothing has used yet.
    let mut incoming: Vec<Region> = Vec::new();
    let mut has_computed = vec![false; plan.devices.len()];
    for Step { device, relays, commands, nodes, .. } in std::mem::take(&mut plan.steps) {
        let is_watched = machine.has_watchdog(device);
        let (mut nodes, mut seconds) = (nodes.into_iter(), 0.0);
        steps.push(Step { relays, ..Step::on(device) });
        for command in commands {
            let (mut queue, mut begins_step, mut node) = (device, false, None);
            match &command {
                Command::Copy { from, to, .. } => {
                    let is_weight = matches!(plan.buffers[from.buffer.index()].holds, Holds::Weight(..));
                    if let Some(transfer) = machine.transfer_queue(device)
                        && is_weight
                        && has_computed[device.index()]
                    {
                        queue = transfer;
                        incoming.push(*to);
                    }
                }
                Command::Dispatch(dispatch) => {
                    let own = worst_seconds(machine, device, &dispatch.kernel);
                    let arrived = incoming.extract_if(.., |region| dispatch.regions.contains(region)).count();
                    let is_too_long = is_watched && seconds > 0.0 && seconds + own > LONGEST_STEP_SECONDS;
                    begins_step = is_too_long || (arrived > 0 && seconds > 0.0);
                    seconds = if begins_step { own } else { seconds + own };
                    (has_computed[device.index()], node) = (true, nodes.next());
                }
                Command::Barrier => {}
            }
            if begins_step || steps.last().is_some_and(|last| last.device != queue) {
                steps.push(Step::on(queue));
            }
            let last = steps.len() - 1;
            steps[last].commands.push(command);
            steps[last].nodes.extend(node);
        }
    }
    Plan { steps, ..plan }
}

/// The predicted time of `kernel` with all its rows live, each attending to all that its page table can name.
fn worst_seconds(machine: &Machine, device: DeviceId, kernel: &Kernel) -> f64 {
    let context = (0..kernel.inputs).find_map(|input| match kernel.access(input).reach {
        Reach::Paged { pages, .. } => Some(kernel.operands[pages].ty.cols.saturating_mul(PAGE_TOKENS)),
        _ => None,
    });
    machine.rates(device).kernel_seconds(kernel, &kernel.capacity, context.unwrap_or(1))
}
