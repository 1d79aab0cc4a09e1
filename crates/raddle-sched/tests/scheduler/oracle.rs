//! A brute-force judge of plans. It has no clocks and no intervals: it lists every action and every word that each
//! touches, closes the order under transitivity, and compares all pairs.

use std::collections::BTreeMap;

use raddle_backend::{BufferId, Command, Region, Relay};
use raddle_ir::{DType, Extents, InputId, Mode, TensorType};
use raddle_sched::{Holds, Machine, Plan};
use raddle_sim::Value;

/// Which runs of a plan to consider.
#[derive(Clone, Copy)]
pub enum Runs<'a> {
    /// Any, with all rows live and indices that may name any row.
    All,
    /// Just this one.
    One(Extents, &'a [(InputId, Value)]),
}

/// A buffer and the number of a 4-byte word in it.
type Word = (BufferId, u64);

#[derive(Clone, Copy, PartialEq)]
enum Deed<'a> {
    Read(&'a str),
    Write(&'a str),
    /// Shows the other side what the host's side (`true`) or the device's wrote.
    Publish(bool),
}

#[derive(Clone, Copy)]
struct Touch<'a> {
    action: usize,
    deed: Deed<'a>,
    by_host_side: bool,
}

struct History<'a> {
    plan: &'a Plan,
    /// For each action, whether each earlier one happens before it.
    before: Vec<Vec<bool>>,
    touches: BTreeMap<Word, Vec<Touch<'a>>>,
}

impl<'a> History<'a> {
    fn act(&mut self, after: impl IntoIterator<Item = usize>) -> usize {
        let mut before = vec![false; self.before.len()];
        for earlier in after {
            before.iter_mut().zip(&self.before[earlier]).for_each(|(own, inherited)| *own |= inherited);
            before[earlier] = true;
        }
        self.before.push(before);
        self.before.len() - 1
    }

    fn touch(&mut self, action: usize, deed: Deed<'a>, by_host_side: bool, region: Region) {
        let buffer = &self.plan.buffers[region.buffer.index()];
        if let (Holds::Weight(..), Deed::Read(_)) = (buffer.holds, deed) {
            return;
        }
        let end = region.range().end.min(buffer.bytes);
        for word in region.offset / 4..end.div_ceil(4) {
            self.touches.entry((region.buffer, word)).or_default().push(Touch { action, deed, by_host_side });
        }
    }

    fn publish(&mut self, action: usize, host_writes: bool, buffer: BufferId) {
        self.touch(action, Deed::Publish(host_writes), true, Region { buffer, offset: 0, bytes: u64::MAX });
    }

    fn precedes(&self, a: &Touch, b: &Touch) -> bool {
        self.before[b.action].get(a.action) == Some(&true)
    }
}

/// Whether some of these runs has a race, or a read that may not see the tensor that it names.
pub fn is_faulty(plan: &Plan, machine: &Machine, runs: Runs<'_>) -> bool {
    let history = unfold(plan, machine, runs);
    history.touches.iter().any(|(&(buffer, _), touches)| {
        let buffer = &plan.buffers[buffer.index()];
        let is_write = |touch: &&Touch| matches!(touch.deed, Deed::Write(_));
        let has_race = touches.iter().enumerate().any(|(index, b)| {
            touches[..index].iter().any(|a| (is_write(&a) || is_write(&b)) && !history.precedes(a, b))
        });
        let misreads = |read: &Touch| {
            let Deed::Read(name) = read.deed else { return false };
            let Some(write) = touches.iter().filter(is_write).rfind(|write| history.precedes(write, read)) else {
                return matches!(buffer.holds, Holds::Arena | Holds::Slot);
            };
            let shows = |it: &Touch| {
                it.deed == Deed::Publish(write.by_host_side)
                    && history.precedes(write, it)
                    && history.precedes(it, read)
            };
            let is_coherent = machine[buffer.device].info().capabilities.coherent;
            let is_visible = is_coherent || write.by_host_side == read.by_host_side || touches.iter().any(shows);
            write.deed != Deed::Write(name) || !is_visible
        };
        has_race || touches.iter().any(misreads)
    })
}

fn unfold<'a>(plan: &'a Plan, machine: &Machine, runs: Runs<'_>) -> History<'a> {
    let live = if let Runs::One(live, _) = runs { live } else { plan.capacity };
    let live_part = |region: Region, ty: TensorType| Region { bytes: ty.bytes(&live), ..region };
    let mut history = History { plan, before: Vec::new(), touches: BTreeMap::new() };

    let fill = history.act([]);
    let flush = history.act([fill]);
    for &(input, region) in &plan.inputs {
        let info = &plan.graph[input.0];
        history.touch(fill, Deed::Write(&info.name), true, live_part(region, info.ty));
        history.publish(flush, true, region.buffer);
    }

    // For each device: the last thing that its relay did, and the end of its last step.
    let (mut relays, mut queues) = (vec![flush; plan.devices.len()], vec![flush; plan.devices.len()]);
    let mut ends: Vec<usize> = Vec::new();
    for step in &plan.steps {
        let (relay, queue) = (&mut relays[step.device.index()], &mut queues[step.device.index()]);
        *relay = history.act(step.waits.iter().map(|wait| ends[wait.index()]).chain([*relay]));
        for task in &step.relays {
            *relay = history.act([*relay]);
            match task {
                Relay::Copy { name, ty, from, to } => {
                    history.touch(*relay, Deed::Read(name), true, live_part(*from, *ty));
                    history.touch(*relay, Deed::Write(name), true, live_part(*to, *ty));
                }
                Relay::Flush(buffer) => history.publish(*relay, true, *buffer),
                Relay::Invalidate(buffer) => history.publish(*relay, false, *buffer),
            }
        }

        let on_host = machine[step.device].info().capabilities.runs_on_host;
        let mut barrier = history.act([*relay, *queue]);
        let mut nodes = step.nodes.iter();
        for command in &step.commands {
            let action =
                history.act(barrier..if *command == Command::Barrier { history.before.len() } else { barrier + 1 });
            match command {
                Command::Barrier => barrier = action,
                Command::Copy { name, ty, from, to } => {
                    history.touch(action, Deed::Read(name), on_host, live_part(*from, ty.unwrap()));
                    history.touch(action, Deed::Write(name), on_host, live_part(*to, ty.unwrap()));
                }
                Command::Dispatch(dispatch) => {
                    let (kernel, node) = (&dispatch.kernel, &plan.graph[*nodes.next().unwrap()]);
                    let given = |view: &raddle_ir::View| match runs {
                        Runs::One(_, inputs) => {
                            inputs.iter().find(|(id, value)| id.0 == view.tensor && value.dtype == DType::U32)
                        }
                        Runs::All => None,
                    };
                    let indices: Vec<_> = node.inputs.iter().map(|view| Some(given(view)?.1.indices())).collect();
                    for (position, (&region, name)) in dispatch.regions.iter().zip(&dispatch.tensors).enumerate() {
                        let (operand, rows) =
                            (kernel.operands[position], kernel.operands[position].ty.rows.count(&live));
                        let bytes = operand.bytes(&live) / u64::from(rows);
                        let touched = kernel.footprint(position, &live, |input| indices[input].as_deref());
                        let whole = || (0..rows).map(|row| (row, kernel.access(position).mode)).collect();
                        for (row, mode) in touched.unwrap_or_else(whole) {
                            let deed = if mode == Mode::Write { Deed::Write(name) } else { Deed::Read(name) };
                            history.touch(
                                action,
                                deed,
                                on_host,
                                Region { offset: region.offset + u64::from(row) * bytes, bytes, ..region },
                            );
                        }
                    }
                    dispatch
                        .scratch
                        .into_iter()
                        .for_each(|region| history.touch(action, Deed::Write("scratch"), on_host, region));
                }
            }
        }
        *queue = history.act(barrier..history.before.len());
        ends.push(*queue);
    }

    let invalidate = history.act(ends.into_iter().chain([flush]));
    let read = history.act([invalidate]);
    for (&tensor, &region) in plan.graph.outputs().iter().zip(&plan.outputs) {
        let info = &plan.graph[tensor];
        history.publish(invalidate, false, region.buffer);
        history.touch(read, Deed::Read(&info.name), true, live_part(region, info.ty));
    }
    history
}
