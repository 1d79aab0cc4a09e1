//! Decides in which memory each tensor lives, and copies only where a reader cannot reach it there.

use std::collections::HashMap;
use std::fmt;

use raddle_backend::{DeviceKind, Usage};
use raddle_ir::{Extents, Graph, InputId, Kernel, Mode, NodeId, Op, Origin, TensorId};

use super::clock::Clock;
use super::place::{Placed, unsupported};
use super::split::Splits;
use crate::error::Error;
use crate::machine::{DeviceId, Machine};
use crate::plan::{Holds, StepId};

raddle_ir::id_type!(
    /// A storage's place in its schedule.
    StorageId,
    "m"
);

/// Steps with all their work, over storages that have no addresses yet.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(super) graph: Graph,
    pub(super) capacity: Extents,
    pub(super) storages: Vec<Storage>,
    pub(super) inputs: Vec<(InputId, StorageId)>,
    pub(super) steps: Vec<Tasks>,
    pub(super) outputs: Vec<StorageId>,
}

/// Room for one tensor, or for a dispatch's scratch, in one sort of memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Storage {
    pub(super) tensor: Option<TensorId>,
    pub(super) device: DeviceId,
    pub(super) usage: Usage,
    pub(super) bytes: u64,
    pub(super) holds: Holds,
}

#[derive(Clone, Debug)]
pub(super) struct Tasks {
    pub(super) device: DeviceId,
    pub(super) start: Clock,
    pub(super) relays: Vec<HostTask>,
    pub(super) tasks: Vec<Task>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub(super) tensor: TensorId,
    pub(super) from: StorageId,
    pub(super) to: StorageId,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum HostTask {
    Invalidate(StorageId),
    Copy(Transfer),
    Flush(StorageId),
}

#[derive(Clone, Debug)]
pub(super) enum Task {
    Run { node: NodeId, kernel: Kernel, operands: Vec<StorageId>, scratch: Option<StorageId> },
    Copy(Transfer),
}

impl Task {
    pub(super) fn accesses(&self) -> Vec<(StorageId, Mode)> {
        match self {
            Self::Run { kernel, operands, scratch, .. } => {
                let operands = operands.iter().enumerate().map(|(position, &id)| (id, kernel.access(position).mode));
                operands.chain(scratch.map(|id| (id, Mode::Write))).collect()
            }
            Self::Copy(transfer) => vec![(transfer.from, Mode::Read), (transfer.to, Mode::Write)],
        }
    }
}

impl Schedule {
    /// Whether `task` copies a weight to its GPU.
    pub(super) fn streams(&self, task: &Task) -> bool {
        matches!(task, Task::Copy(transfer) if matches!(self.storages[transfer.from.index()].holds, Holds::Weight(..)))
    }
}

/// Each step with its tasks.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |id: StorageId| {
            let Storage { device, usage, .. } = self.storages[id.index()];
            format!("{id}:{device}:{usage:?}")
        };
        for (index, step) in self.steps.iter().enumerate() {
            writeln!(f, "{} on {}", StepId::new(index), step.device)?;
            for relay in &step.relays {
                match *relay {
                    HostTask::Invalidate(id) => writeln!(f, "  host: invalidate {}", place(id))?,
                    HostTask::Copy(Transfer { from, to, .. }) => {
                        writeln!(f, "  host: copy {} {}", place(from), place(to))?
                    }
                    HostTask::Flush(id) => writeln!(f, "  host: flush {}", place(id))?,
                }
            }
            for task in &step.tasks {
                let name = if let Task::Run { node, .. } = task { &self.graph[*node].name } else { "copy" };
                let places: Vec<String> = task.accesses().into_iter().map(|(id, _)| place(id)).collect();
                writeln!(f, "  {name} {}", places.join(" "))?;
            }
        }
        Ok(())
    }
}

/// Gives every operand a storage that its device can reach. Between a processor and a GPU that keeps its buffers
/// mapped, one side works in the other's memory; only otherwise does the host copy.
pub fn insert_copies(placed: Placed, splits: &Splits, machine: &Machine, capacity: Extents) -> Result<Schedule, Error> {
    let mut is_output = vec![false; placed.graph.tensors().len()];
    placed.graph.outputs().iter().for_each(|output| is_output[output.index()] = true);
    let mut router = Router {
        placed: &placed,
        machine,
        capacity,
        consumers: placed.graph.consumers(),
        is_output,
        storages: Vec::new(),
        inputs: Vec::new(),
        readable: HashMap::new(),
        exported: HashMap::new(),
    };
    let mut steps = Vec::new();
    for split in &splits.0 {
        let mut step =
            Tasks { device: split.device, start: split.start.clone(), relays: Vec::new(), tasks: Vec::new() };
        split.nodes.iter().try_for_each(|&node| router.run(node, &mut step))?;
        steps.push(step);
    }
    let outputs = placed.graph.outputs().iter().map(|output| router.exported[output]).collect();
    let Router { storages, inputs, .. } = router;
    Ok(Schedule { graph: placed.graph, capacity, storages, inputs, steps, outputs })
}

struct Router<'a> {
    placed: &'a Placed,
    machine: &'a Machine,
    capacity: Extents,
    consumers: Vec<Vec<NodeId>>,
    is_output: Vec<bool>,
    storages: Vec<Storage>,
    inputs: Vec<(InputId, StorageId)>,
    /// Where a device's kernels find a tensor.
    readable: HashMap<(TensorId, DeviceId), StorageId>,
    /// Where the host and other devices find a result.
    exported: HashMap<TensorId, StorageId>,
}

impl Router<'_> {
    fn run(&mut self, id: NodeId, step: &mut Tasks) -> Result<(), Error> {
        let (graph, device) = (&self.placed.graph, step.device);
        let (node, kernel) = (&graph[id], self.placed.kernel(id, self.capacity));
        let support = self.machine.support(device, &kernel);
        let bytes = support.ok_or_else(|| unsupported(graph, id, self.machine, [device].into_iter()))?.scratch_bytes;
        let scratch = Storage { tensor: None, device, usage: Usage::Work, bytes, holds: Holds::Arena };
        let scratch = (bytes > 0).then(|| self.add(scratch));
        let mut operands: Vec<StorageId> =
            node.inputs.iter().map(|input| self.fetch(graph.storage(input.tensor), step)).collect();
        let (home, export) = node.result.map(|result| self.settle(&node.op, result, device)).unzip();
        operands.extend(home);
        step.tasks.push(Task::Run { node: id, kernel, operands, scratch });
        step.tasks.extend(export.flatten().map(Task::Copy));
        Ok(())
    }

    fn add(&mut self, storage: Storage) -> StorageId {
        self.storages.push(storage);
        StorageId::new(self.storages.len() - 1)
    }

    fn store(&mut self, tensor: TensorId, device: DeviceId, usage: Usage) -> StorageId {
        let (ty, home) = (self.placed.graph[tensor].ty, self.placed.home(tensor, device));
        let bytes = home.map_or(ty.bytes(&self.capacity), |home| home.bytes(ty.rows.count(&self.capacity)));
        let holds = match usage {
            Usage::Readback if self.placed.pinned.contains_key(&tensor) => Holds::Weight(tensor, None),
            Usage::Weights => Holds::Weight(tensor, home),
            Usage::State => Holds::State(tensor),
            Usage::Work => Holds::Arena,
            Usage::Upload | Usage::Readback => Holds::Slot,
        };
        self.add(Storage { tensor: Some(tensor), device, usage, bytes, holds })
    }

    /// Chooses where `op` writes `result` on `device`, and the copy that must follow if others cannot reach it there.
    fn settle(&mut self, op: &Op, result: TensorId, device: DeviceId) -> (StorageId, Option<Transfer>) {
        let mut others: Vec<DeviceId> =
            self.consumers[result.index()].iter().map(|user| self.placed.devices[user.index()]).collect();
        let is_reused = others.contains(&device);
        others.retain(|&other| other != device);
        others.dedup();
        let is_output = self.is_output[result.index()];
        let is_exported = is_output || !others.is_empty();

        // A discrete GPU reaches readback memory across its bus. That suits only a kernel that is itself a copy, and is
        // what lets `KeepRows` leave rows behind.
        let is_near = |device: DeviceId| self.machine[device].info().kind != DeviceKind::DiscreteGpu;
        let suits_readback = is_near(device) || (matches!(op, Op::KeepRows | Op::Concat) && !is_reused);
        let own = self.machine.capabilities(device);
        let sole_reader = match others[..] {
            [other] if own.runs_on_host && !is_output => Some((other, self.machine.capabilities(other))),
            _ => None,
        };
        let (owner, usage) = match sole_reader.filter(|(_, reader)| reader.stays_mapped && !reader.runs_on_host) {
            _ if !is_exported => (device, Usage::Work),
            // Upload memory may be uncached, so it suits only what its writer never reads back.
            Some((other, _)) if !is_reused => (other, Usage::Upload),
            Some((other, reader)) if reader.writes_readbacks && reader.coherent && is_near(other) => {
                (other, Usage::Readback)
            }
            // A buffer that is mapped only on demand cannot serve its device and the host at the same time.
            _ if own.writes_readbacks && suits_readback && (own.stays_mapped || !is_reused) => {
                (device, Usage::Readback)
            }
            _ => (device, Usage::Work),
        };
        let home = self.store(result, owner, usage);
        self.readable.insert((result, device), home);
        let copy = (is_exported && usage == Usage::Work).then(|| self.store(result, device, Usage::Readback));
        self.exported.insert(result, copy.unwrap_or(home));
        (home, copy.map(|to| Transfer { tensor: result, from: home, to }))
    }

    /// Makes `tensor` readable for the step's device.
    fn fetch(&mut self, tensor: TensorId, step: &mut Tasks) -> StorageId {
        let device = step.device;
        if let Some(&storage) = self.readable.get(&(tensor, device)) {
            return storage;
        }
        let mut storage = match self.placed.graph[tensor].origin {
            Origin::Weight(_) => match self.placed.pinned.get(&tensor) {
                Some(&gpu) => self.store(tensor, gpu, Usage::Readback),
                None => self.store(tensor, device, Usage::Weights),
            },
            Origin::State | Origin::Version(_) => self.store(tensor, device, Usage::State),
            Origin::Input => {
                let slot = self.store(tensor, device, Usage::Upload);
                self.inputs.push((InputId(tensor), slot));
                slot
            }
            Origin::Result => self.import(tensor, step),
        };
        let is_upload = self.storages[storage.index()].usage == Usage::Upload;
        let is_streamed = self.placed.pinned.get(&tensor) == Some(&device);
        if is_streamed || (is_upload && !self.machine.capabilities(device).reads_uploads) {
            let from = std::mem::replace(&mut storage, self.store(tensor, device, Usage::Work));
            step.tasks.push(Task::Copy(Transfer { tensor, from, to: storage }));
        }
        self.readable.insert((tensor, device), storage);
        storage
    }

    /// Brings another device's result within reach of the step's device.
    fn import(&mut self, tensor: TensorId, step: &mut Tasks) -> StorageId {
        let mut storage = self.exported[&tensor];
        let owner = self.storages[storage.index()].device;
        let (source, reader) = (self.machine.capabilities(owner), self.machine.capabilities(step.device));
        if owner != step.device {
            step.relays.extend((!source.coherent).then_some(HostTask::Invalidate(storage)));
            if reader.runs_on_host && source.stays_mapped {
                return storage;
            }
            let from = std::mem::replace(&mut storage, self.store(tensor, step.device, Usage::Upload));
            step.relays.push(HostTask::Copy(Transfer { tensor, from, to: storage }));
        }
        step.relays.extend((!reader.coherent).then_some(HostTask::Flush(storage)));
        storage
    }
}
