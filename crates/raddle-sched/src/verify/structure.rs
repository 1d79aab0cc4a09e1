//! The checks that look at one command at a time.

use raddle_backend::{ALIGNMENT, BufferId, Command, Dispatch, Region, Relay, Usage};
use raddle_ir::{Mode, NodeId, TensorType};

use super::{Rule, Violation, require};
use crate::machine::{DeviceId, Machine};
use crate::plan::{Holds, Plan, PlannedBuffer, StepId};

/// Who touches a region.
#[derive(Clone, Copy, PartialEq)]
enum Toucher {
    Host,
    Kernel(DeviceId),
    CopyEngine(DeviceId),
}

pub(super) fn check(plan: &Plan, machine: &Machine) -> Result<(), Violation> {
    let checker = Checker { plan, machine };
    let mut devices = plan.buffers.iter().map(|buffer| buffer.device).chain(plan.steps.iter().map(|step| step.device));
    let unknown = devices.find(|device| device.index() >= machine.ids().len());
    require(unknown.is_none(), Rule::Reachable, || format!("the machine has no device {unknown:?}"))?;

    let mut runs = vec![0; plan.graph.nodes().len()];
    for (index, step) in plan.steps.iter().enumerate() {
        let id = StepId::new(index);
        let late = step.waits.iter().find(|&&wait| wait >= id);
        require(late.is_none(), Rule::NoDeadlock, || {
            format!("{id} waits for {late:?}, which is not queued before it")
        })?;
        let is_labelled =
            step.nodes.len() == step.dispatches().count() && step.nodes.iter().all(|node| node.index() < runs.len());
        require(is_labelled, Rule::Faithful, || format!("{id} does not name a node for each dispatch"))?;
        for (&node, dispatch) in step.nodes.iter().zip(step.dispatches()) {
            runs[node.index()] += 1;
            checker.dispatch(node, dispatch, step.device)?;
        }
        for command in &step.commands {
            if let Command::Copy { name, ty, from, to } = command {
                checker.copy(name, *ty, *from, *to, Toucher::CopyEngine(step.device))?;
            }
        }
        for relay in &step.relays {
            match *relay {
                Relay::Copy { ref name, ty, from, to } => checker.copy(name, Some(ty), from, to, Toucher::Host)?,
                Relay::Flush(buffer) | Relay::Invalidate(buffer) => {
                    checker.region("a relay", Region { buffer, offset: 0, bytes: 0 }, 0, Mode::Read, Toucher::Host)?;
                }
            }
        }
    }
    for ((_, node), runs) in plan.graph.nodes().zip(runs) {
        require(runs == 1, Rule::Faithful, || format!("{} runs {runs} times", node.name))?;
    }
    require(plan.outputs.len() == plan.graph.outputs().len(), Rule::Faithful, || "an output is missing".to_owned())?;
    let inputs = plan.inputs.iter().map(|&(input, region)| (input.0, region, Mode::Write));
    let outputs = plan.graph.outputs().iter().zip(&plan.outputs).map(|(&tensor, &region)| (tensor, region, Mode::Read));
    inputs.chain(outputs).try_for_each(|(tensor, region, mode)| {
        let info = &plan.graph[tensor];
        checker.region(&info.name, region, info.ty.bytes(&plan.capacity), mode, Toucher::Host)
    })
}

struct Checker<'a> {
    plan: &'a Plan,
    machine: &'a Machine,
}

impl Checker<'_> {
    fn buffer(&self, id: BufferId) -> Option<&PlannedBuffer> {
        self.plan.buffers.get(id.index())
    }

    fn dispatch(&self, node: NodeId, dispatch: &Dispatch, device: DeviceId) -> Result<(), Violation> {
        let Dispatch { name, kernel, regions, scratch, .. } = dispatch;
        let (graph, capacity) = (&self.plan.graph, self.plan.capacity);
        // A weight's layout is whatever the buffer that is bound for it was filled with.
        let home = |tensor| match self
            .buffer(regions.get(graph.operands(&graph[node]).position(|it| it == tensor)?)?.buffer)?
            .holds
        {
            Holds::Weight(_, home) => home,
            _ => None,
        };
        let is_faithful =
            *kernel == graph.kernel(&graph[node], capacity, home) && regions.len() == kernel.operands.len();
        require(is_faithful, Rule::Faithful, || format!("{name} is not the kernel of {}", graph[node].name))?;
        let Some(support) = self.machine.backend_support(device, kernel) else {
            return require(false, Rule::Faithful, || format!("{device} does not support {name}"));
        };
        for (position, (operand, &region)) in kernel.operands.iter().zip(regions).enumerate() {
            self.region(name, region, operand.bytes(&capacity), kernel.access(position).mode, Toucher::Kernel(device))?;
        }
        match *scratch {
            Some(region) => self.region(name, region, support.scratch_bytes, Mode::Write, Toucher::Kernel(device)),
            None => require(support.scratch_bytes == 0, Rule::InBounds, || format!("{name} has no scratch")),
        }
    }

    fn copy(&self, name: &str, ty: Option<TensorType>, from: Region, to: Region, by: Toucher) -> Result<(), Violation> {
        require(from.buffer != to.buffer, Rule::Reachable, || format!("{name} is copied within {}", to.buffer))?;
        let bytes = ty.map_or(from.bytes, |ty| ty.bytes(&self.plan.capacity));
        self.region(name, from, bytes, Mode::Read, by)?;
        self.region(name, to, bytes, Mode::Write, by)
    }

    fn region(&self, user: &str, region: Region, bytes: u64, mode: Mode, by: Toucher) -> Result<(), Violation> {
        let is_sized = region.bytes == bytes && region.offset.is_multiple_of(ALIGNMENT);
        let Some(buffer) = self.buffer(region.buffer).filter(|buffer| is_sized && region.range().end <= buffer.bytes)
        else {
            return require(false, Rule::InBounds, || {
                format!("{user} needs {bytes} aligned bytes in a buffer, but has {region}")
            });
        };
        let owner = &self.machine[buffer.device].info().capabilities;
        let is_mappable = matches!(buffer.usage, Usage::Upload | Usage::Readback);
        let is_weight = matches!(buffer.holds, Holds::Weight(..));
        // A transfer queue reaches what its device's copies do, but no state. The flow tells whether it keeps apart.
        let by = match by {
            Toucher::CopyEngine(queue) if !matches!(buffer.holds, Holds::State(_) | Holds::Slot) => {
                Toucher::CopyEngine(self.machine.owner(queue))
            }
            by => by,
        };
        let is_reachable = match by {
            Toucher::Host => is_mappable,
            Toucher::Kernel(device) | Toucher::CopyEngine(device) if device != buffer.device => {
                self.machine[device].info().capabilities.runs_on_host && is_mappable && owner.stays_mapped
            }
            Toucher::Kernel(_) => match buffer.usage {
                Usage::Upload => owner.reads_uploads && mode == Mode::Read,
                Usage::Readback => owner.writes_readbacks,
                Usage::Weights | Usage::State | Usage::Work => true,
            },
            Toucher::CopyEngine(_) => match (buffer.usage, mode) {
                (Usage::Upload, Mode::Write) => false,
                (Usage::Readback, Mode::Read) => is_weight && owner.stays_mapped && owner.coherent,
                _ => true,
            },
        };
        let is_bindable =
            !matches!(by, Toucher::Kernel(device) if bytes > self.machine[device].info().capabilities.binding_limit);
        require(is_reachable && is_bindable, Rule::Reachable, || {
            format!("{user} cannot {mode:?} {region}, in {}", buffer.name)
        })?;

        let stays_apart = match buffer.holds {
            Holds::Weight(..) => mode == Mode::Read,
            Holds::State(_) | Holds::Arena => {
                by == Toucher::Kernel(buffer.device) || by == Toucher::CopyEngine(buffer.device)
            }
            Holds::Slot => true,
        };
        require(stays_apart, Rule::RunsApart, || format!("{user} would race with another run on {}", buffer.name))
    }
}
