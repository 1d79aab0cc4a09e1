//! Runs a plan on names instead of numbers.
//!
//! Actions are taken in the plan's order, and each must be ordered after every earlier one that it conflicts with.
//! If all are, then every legal timing gives each read the same write as this one does, so it is enough to check
//! here that the write is the right one. An indirect access counts as touching its whole tensor.

use std::collections::HashMap;

use raddle_backend::{BufferId, Command, Dispatch, Region, Relay};
use raddle_ir::{Mode, Node, TensorId, TensorType};

use super::shadow::Shadow;
use super::{Rule, Violation, require};
use crate::machine::{DeviceId, Machine};
use crate::plan::{Holds, Plan, Step};

/// For each actor, how many of its actions are complete. The actors are each device's queue, each device's relay,
/// and the host.
type Knowledge = Vec<u32>;

/// An actor's `number`-th action.
#[derive(Clone, Copy)]
struct Action<'a> {
    actor: usize,
    number: u32,
    name: &'a str,
    /// Whether it goes through the host's caches.
    side: Side,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Host,
    Device,
}

#[derive(Clone, Default)]
struct Cell<'a> {
    /// The tensor that these bytes are a part of, and the offset at which it starts.
    content: Option<(TensorId, u64)>,
    write: Option<Action<'a>>,
    /// Since that write: each actor's last read, and the flushes or invalidations that show it to the other side.
    reads: Vec<Action<'a>>,
    publications: Vec<Action<'a>>,
}

pub(super) fn check(plan: &Plan, machine: &Machine) -> Result<(), Violation> {
    let devices = machine.ids().len();
    let initial = |holds| match holds {
        Holds::Weight(tensor, _) | Holds::State(tensor) => Some((tensor, 0)),
        Holds::Arena | Holds::Slot => None,
    };
    let memory =
        plan.buffers.iter().map(|buffer| Shadow::new(Cell { content: initial(buffer.holds), ..Cell::default() }));
    let mut run = Run { plan, machine, memory: memory.collect(), counts: vec![0; 2 * devices + 1] };

    let host = 2 * devices;
    for &(input, region) in &plan.inputs {
        let known = run.counts.clone();
        let action = run.next(host, "the host", Side::Host);
        run.write(action, &known, region, Some(input.0))?;
        run.publish(action, &run.counts.clone(), region.buffer)?;
    }
    let mut relays = vec![run.counts.clone(); devices];
    // Earlier runs may still be using the arenas, as only their own queues know.
    for device in machine.ids() {
        let earlier = run.next(device.index(), "an earlier run", run.side(device));
        let arenas = plan.buffers.iter().zip(&mut run.memory).filter(|(it, _)| it.holds == Holds::Arena);
        for (_, shadow) in arenas.filter(|(buffer, _)| buffer.device == device) {
            *shadow = Shadow::new(Cell { write: Some(earlier), ..Cell::default() });
        }
    }
    let mut completions: Vec<Knowledge> = Vec::new();
    for step in &plan.steps {
        let known = &mut relays[step.device.index()];
        step.waits.iter().for_each(|wait| learn(known, &completions[wait.index()]));
        run.relay(step, devices + step.device.index(), known)?;
        completions.push(run.commands(step, known.clone())?);
    }

    // The next run may use an arena as soon as its own queue is done with this one.
    let last_step = |device: DeviceId| plan.steps.iter().rposition(|step| step.device == device);
    for queue in machine.ids().filter(|&queue| last_step(queue).is_some()) {
        let awaited = last_step(machine.owner(queue)).map(|last| completions[last][queue.index()]);
        require(awaited == Some(run.counts[queue.index()]), Rule::RunsApart, || {
            format!("{} could still be copying when the next run begins", machine[queue].info().name)
        })?;
    }

    // The host reads the outputs once every step is complete.
    let action = run.next(host, "the host", Side::Host);
    let known = run.counts.clone();
    for (&tensor, &region) in plan.graph.outputs().iter().zip(&plan.outputs) {
        run.publish(action, &known, region.buffer)?;
        run.read(action, &known, region, Some(tensor))?;
    }
    // The next run takes each of a state's buffers to hold its last version.
    let versions = plan.graph.nodes().filter_map(|(_, node)| node.version);
    let last_versions: HashMap<TensorId, TensorId> =
        versions.map(|version| (plan.graph.storage(version), version)).collect();
    for (index, buffer) in plan.buffers.iter().enumerate() {
        if let Holds::State(state) = buffer.holds {
            let held = run.content(Region { buffer: BufferId::new(index), offset: 0, bytes: buffer.bytes });
            let is_current = held.as_ref() == last_versions.get(&state).or(Some(&state));
            require(is_current, Rule::RunsApart, || format!("{} is not current for the next run", buffer.name))?;
        }
    }
    Ok(())
}

fn learn(known: &mut Knowledge, other: &Knowledge) {
    known.iter_mut().zip(other).for_each(|(known, other)| *known = (*known).max(*other));
}

fn is_complete(action: &Action, known: &Knowledge) -> bool {
    action.number <= known[action.actor]
}

struct Run<'a> {
    plan: &'a Plan,
    machine: &'a Machine,
    memory: Vec<Shadow<Cell<'a>>>,
    /// How many actions each actor has taken.
    counts: Knowledge,
}

impl<'a> Run<'a> {
    fn next(&mut self, actor: usize, name: &'a str, side: Side) -> Action<'a> {
        self.counts[actor] += 1;
        Action { actor, number: self.counts[actor], name, side }
    }

    fn owner(&self, buffer: BufferId) -> &raddle_backend::Capabilities {
        &self.machine[self.plan.buffers[buffer.index()].device].info().capabilities
    }

    fn side(&self, device: DeviceId) -> Side {
        if self.machine[device].info().capabilities.runs_on_host { Side::Host } else { Side::Device }
    }

    /// The host's part of a step: one action after another.
    fn relay(&mut self, step: &'a Step, actor: usize, known: &mut Knowledge) -> Result<(), Violation> {
        for relay in &step.relays {
            match *relay {
                Relay::Copy { ref name, ty, from, to } => {
                    let action = self.next(actor, name, Side::Host);
                    self.copy(action, known, Some(ty), from, to)?;
                }
                Relay::Flush(buffer) => {
                    let action = self.next(actor, "a flush", Side::Host);
                    self.sync(action, known, buffer, Side::Host)?;
                }
                Relay::Invalidate(buffer) => {
                    let action = self.next(actor, "an invalidation", Side::Host);
                    self.sync(action, known, buffer, Side::Device)?;
                }
            }
            known[actor] = self.counts[actor];
        }
        Ok(())
    }

    /// The device's part of a step. Gives what is known once it is complete.
    fn commands(&mut self, step: &'a Step, mut known: Knowledge) -> Result<Knowledge, Violation> {
        let (actor, side) = (step.device.index(), self.side(step.device));
        let mut nodes = step.nodes.iter().map(|&node| &self.plan.graph[node]);
        known[actor] = self.counts[actor];
        for command in &step.commands {
            match command {
                Command::Barrier => known[actor] = self.counts[actor],
                Command::Copy { name, ty, from, to } => {
                    let action = self.next(actor, name, side);
                    self.copy(action, &known, *ty, *from, *to)?;
                }
                Command::Dispatch(dispatch) => {
                    let action = self.next(actor, &dispatch.name, side);
                    nodes.next().map_or(Ok(()), |node| self.dispatch(action, &known, node, dispatch))?;
                }
            }
        }
        known[actor] = self.counts[actor];
        Ok(known)
    }

    /// A dispatch is not ordered after itself, so a result or scratch that overlaps another operand is a race.
    fn dispatch(
        &mut self,
        action: Action<'a>,
        known: &Knowledge,
        node: &Node,
        dispatch: &Dispatch,
    ) -> Result<(), Violation> {
        for (position, &region) in dispatch.regions.iter().enumerate() {
            match (node.inputs.get(position), dispatch.kernel.access(position).mode) {
                (Some(input), Mode::Read) => self.read(action, known, region, Some(input.tensor)).map(drop)?,
                (Some(input), Mode::Write) => {
                    let (held, name) = (self.content(region), &self.plan.graph[input.tensor].name);
                    self.write(action, known, region, node.version)?;
                    let is_home = self.plan.buffers[region.buffer.index()].holds
                        == Holds::State(self.plan.graph.storage(input.tensor));
                    let detail =
                        || format!("{} updates {region}, which does not hold that version of {name}", action.name);
                    require(held == Some(input.tensor) && is_home, Rule::RightValue, detail)?;
                }
                (None, _) => self.write(action, known, region, node.result)?,
            }
        }
        dispatch.scratch.map_or(Ok(()), |region| self.write(action, known, region, None))
    }

    fn copy(
        &mut self,
        action: Action<'a>,
        known: &Knowledge,
        ty: Option<TensorType>,
        from: Region,
        to: Region,
    ) -> Result<(), Violation> {
        let content = self.read(action, known, from, None)?;
        // The type decides how many rows are copied in a run that is not full.
        let is_typed = ty.is_none_or(|ty| ty == self.plan.graph[content].ty);
        require(is_typed, Rule::RightValue, || format!("the copy of {} is typed for another tensor", action.name))?;
        self.write(action, known, to, Some(content))
    }

    /// The tensor that `region` holds from its start, if it holds just one.
    fn content(&mut self, region: Region) -> Option<TensorId> {
        let mut contents = self.memory[region.buffer.index()].runs(region.range()).map(|cell| cell.content);
        let first = contents.next()?.filter(|&(_, start)| start == region.offset)?;
        contents.all(|content| content == Some(first)).then_some(first.0)
    }

    /// Reads `region`, which must hold `expected`, or with `None`, any one tensor.
    fn read(
        &mut self,
        action: Action<'a>,
        known: &Knowledge,
        region: Region,
        expected: Option<TensorId>,
    ) -> Result<TensorId, Violation> {
        let (coherent, stays_mapped) = (self.owner(region.buffer).coherent, self.owner(region.buffer).stays_mapped);
        for cell in self.memory[region.buffer.index()].runs(region.range()) {
            // Memory that is mapped on demand cannot even be read by both sides at once.
            let excluded = cell.reads.iter().filter(|read| !stays_mapped && read.side != action.side);
            ordered(&action, "reads", known, region, cell.write.iter().chain(excluded))?;
            let is_shown = cell.publications.iter().any(|publication| is_complete(publication, known));
            let is_visible = coherent || is_shown || cell.write.is_none_or(|write| write.side == action.side);
            require(is_visible, Rule::Visible, || {
                format!("{} reads {region} with no flush or invalidation", action.name)
            })?;
            cell.reads.retain(|read| read.actor != action.actor);
            cell.reads.push(action);
        }
        let held = self.content(region);
        held.filter(|&held| expected.is_none_or(|expected| expected == held)).ok_or_else(|| {
            let name =
                |tensor: Option<TensorId>| tensor.map(|tensor| format!("{} ({tensor})", self.plan.graph[tensor].name));
            let (expected, held) =
                (name(expected).unwrap_or("a tensor".to_owned()), name(held).unwrap_or("no one tensor".to_owned()));
            Violation {
                rule: Rule::RightValue,
                detail: format!("{} needs {expected} in {region}, which holds {held}", action.name),
            }
        })
    }

    fn write(
        &mut self,
        action: Action<'a>,
        known: &Knowledge,
        region: Region,
        tensor: Option<TensorId>,
    ) -> Result<(), Violation> {
        let shadow = &mut self.memory[region.buffer.index()];
        for cell in shadow.runs(region.range()) {
            ordered(&action, "writes", known, region, cell.write.iter().chain(&cell.reads))?;
        }
        let content = tensor.map(|tensor| (tensor, region.offset));
        shadow.fill(region.range(), Cell { content, write: Some(action), ..Cell::default() });
        Ok(())
    }

    /// What a guard does: it flushes and invalidates.
    fn publish(&mut self, action: Action<'a>, known: &Knowledge, buffer: BufferId) -> Result<(), Violation> {
        [Side::Host, Side::Device].into_iter().try_for_each(|writer| self.sync(action, known, buffer, writer))
    }

    /// Shows what `writer`'s side has written in `buffer` to the other side.
    fn sync(&mut self, action: Action<'a>, known: &Knowledge, buffer: BufferId, writer: Side) -> Result<(), Violation> {
        let region = Region { buffer, offset: 0, bytes: self.plan.buffers[buffer.index()].bytes };
        for cell in self.memory[buffer.index()].runs(region.range()) {
            ordered(&action, "publishes", known, region, cell.write.iter())?;
            cell.reads.retain(|read| read.actor != action.actor);
            cell.reads.push(action);
            if cell.write.is_some_and(|write| write.side == writer) {
                cell.publications.push(action);
            }
        }
        Ok(())
    }
}

fn ordered<'a>(
    action: &Action,
    verb: &str,
    known: &Knowledge,
    region: Region,
    mut earlier: impl Iterator<Item = &'a Action<'a>>,
) -> Result<(), Violation> {
    earlier.find(|other| !is_complete(other, known)).map_or(Ok(()), |other| {
        let detail = format!("{} {verb} {region}, but no barrier or wait orders it after {}", action.name, other.name);
        Err(Violation { rule: Rule::Ordered, detail })
    })
}
