//! Gives every storage an address. Memory is reused only where the flow of data already orders its two uses, so
//! reuse never costs a barrier or a wait.

use std::collections::HashMap;

use raddle_backend::{ALIGNMENT, BufferId, Command, Dispatch, Region, Relay, Usage};
use raddle_ir::Mode;

use super::copies::{HostTask, Schedule, Storage, StorageId, Task, Tasks, Transfer};
use super::free_list::FreeList;
use crate::machine::{DeviceId, Machine};
use crate::plan::{Holds, Plan, PlannedBuffer, Step, StepId};

/// The plan for `schedule`, still without its barriers and waits.
pub fn assign_memory(schedule: Schedule, machine: &Machine) -> Plan {
    let mut layout = Layout { schedule: &schedule, buffers: Vec::new(), regions: vec![None; schedule.storages.len()] };
    machine.ids().for_each(|device| layout.pack_arenas(device, machine.capabilities(device).allocation_limit));
    layout.share_slots();
    for id in (0..schedule.storages.len()).map(StorageId::new) {
        if layout.regions[id.index()].is_none() {
            let buffer = layout.add_buffer(layout.storage(id), layout.name(id));
            layout.assign(id, buffer, 0);
        }
    }
    let steps = schedule.steps.iter().map(|tasks| layout.step(tasks)).collect();
    let inputs = schedule.inputs.iter().map(|&(input, id)| (input, layout.region(id))).collect();
    let outputs = schedule.outputs.iter().map(|&id| layout.region(id)).collect();
    let (buffers, devices) =
        (layout.buffers, machine.devices().iter().map(|device| device.info().name.clone()).collect());
    Plan { graph: schedule.graph, capacity: schedule.capacity, devices, buffers, inputs, steps, outputs }
}

struct Layout<'a> {
    schedule: &'a Schedule,
    buffers: Vec<PlannedBuffer>,
    /// By storage.
    regions: Vec<Option<Region>>,
}

impl Layout<'_> {
    fn storage(&self, id: StorageId) -> Storage {
        self.schedule.storages[id.index()]
    }

    fn name(&self, id: StorageId) -> String {
        self.storage(id).tensor.map_or("scratch", |tensor| &self.schedule.graph[tensor].name).to_owned()
    }

    fn region(&self, id: StorageId) -> Region {
        self.regions[id.index()].expect("every storage has been given a region")
    }

    fn add_buffer(&mut self, Storage { device, usage, holds, .. }: Storage, name: String) -> BufferId {
        self.buffers.push(PlannedBuffer { name, device, usage, bytes: 0, holds });
        BufferId::new(self.buffers.len() - 1)
    }

    fn assign(&mut self, id: StorageId, buffer: BufferId, offset: u64) {
        let region = Region { buffer, offset, bytes: self.storage(id).bytes };
        let size = &mut self.buffers[buffer.index()].bytes;
        *size = region.range().end.max(*size);
        self.regions[id.index()] = Some(region);
    }

    /// The storages that `device` uses, in waves: runs of tasks that do not depend on each other. A barrier or the
    /// end of a step will separate each wave from the next.
    fn waves(&self, device: DeviceId) -> Vec<Vec<StorageId>> {
        let mut waves = Vec::new();
        for step in self.schedule.steps.iter().filter(|step| step.device == device) {
            let mut wave: Vec<(StorageId, Mode)> = Vec::new();
            let mut was_stream = false;
            for task in &step.tasks {
                let (accesses, is_stream) = (task.accesses(), self.schedule.streams(task));
                // Weights stream in once what comes before them is done, and may take its place.
                let begins_stream = is_stream && !was_stream;
                was_stream = is_stream;
                let conflicts = |a: &(StorageId, Mode)| wave.iter().any(|b| a.0 == b.0 && a.1.conflicts_with(b.1));
                if begins_stream || accesses.iter().any(conflicts) {
                    waves.push(wave.drain(..).map(|(id, _)| id).collect());
                }
                wave.extend(accesses);
            }
            waves.push(wave.into_iter().map(|(id, _)| id).collect());
        }
        waves
    }

    /// Packs the storages that are private to `device` into arenas of at most `limit` bytes.
    fn pack_arenas(&mut self, device: DeviceId, limit: u64) {
        let mut waves = self.waves(device);
        waves.iter_mut().for_each(|wave| wave.retain(|&id| self.storage(id).holds == Holds::Arena));
        let mut last_waves: HashMap<StorageId, usize> =
            waves.iter().enumerate().flat_map(|(index, wave)| wave.iter().map(move |&id| (id, index))).collect();
        let mut arenas: Vec<(BufferId, FreeList)> = Vec::new();
        for (index, wave) in waves.iter().enumerate() {
            for &id in wave {
                if self.regions[id.index()].is_some() {
                    continue;
                }
                let bytes = self.storage(id).bytes.next_multiple_of(ALIGNMENT);
                let found = arenas.iter_mut().find_map(|(buffer, free)| Some((*buffer, free.take(bytes)?)));
                let (buffer, offset) = found.unwrap_or_else(|| {
                    let buffer = self.add_buffer(self.storage(id), format!("arena {}", arenas.len()));
                    let mut free = FreeList::new(limit.max(bytes));
                    free.take(bytes);
                    arenas.push((buffer, free));
                    (buffer, 0)
                });
                self.assign(id, buffer, offset);
            }
            for id in wave {
                if last_waves.get(id) == Some(&index) {
                    last_waves.remove(id);
                    let Region { buffer, offset, bytes } = self.region(*id);
                    for (_, free) in arenas.iter_mut().filter(|(arena, _)| *arena == buffer) {
                        free.give_back(offset..offset + bytes.next_multiple_of(ALIGNMENT));
                    }
                }
            }
        }
    }

    /// Lets the tensors that pass between devices take over each other's buffers. They take whole buffers, because
    /// mapping, flushing and invalidating do.
    fn share_slots(&mut self) {
        let schedule = self.schedule;
        let mut users: Vec<Vec<StepId>> = vec![Vec::new(); schedule.storages.len()];
        for (index, step) in schedule.steps.iter().enumerate() {
            let relayed = step.relays.iter().flat_map(|relay| match *relay {
                HostTask::Invalidate(id) | HostTask::Flush(id) => [id, id],
                HostTask::Copy(Transfer { from, to, .. }) => [from, to],
            });
            for id in relayed.chain(step.tasks.iter().flat_map(Task::accesses).map(|(id, _)| id)) {
                users[id.index()].push(StepId::new(index));
            }
        }
        // The host has inputs and outputs for the whole run.
        schedule.inputs.iter().map(|(_, id)| id).chain(&schedule.outputs).for_each(|id| users[id.index()].clear());

        let mut tenants: HashMap<(DeviceId, Usage), Vec<StorageId>> = HashMap::new();
        for id in (0..schedule.storages.len()).map(StorageId::new) {
            let storage = self.storage(id);
            let (Holds::Slot, Some(writer)) = (storage.holds, users[id.index()].first()) else { continue };
            let start = &schedule.steps[writer.index()].start;
            let has_left = |tenant: &StorageId| {
                users[tenant.index()].iter().all(|&user| start.includes(schedule.steps[user.index()].device, user))
            };
            let tenants = tenants.entry((storage.device, storage.usage)).or_default();
            let buffer = match tenants.iter().position(has_left) {
                Some(vacant) => self.region(tenants.swap_remove(vacant)).buffer,
                None => self.add_buffer(storage, format!("exchange {}", tenants.len())),
            };
            tenants.push(id);
            self.assign(id, buffer, 0);
        }
    }

    fn step(&self, tasks: &Tasks) -> Step {
        let ends = |&Transfer { tensor, from, to }: &Transfer| {
            (self.name(from), self.schedule.graph[tensor].ty, self.region(from), self.region(to))
        };
        let relay = |task: &HostTask| match task {
            HostTask::Invalidate(id) => Relay::Invalidate(self.region(*id).buffer),
            HostTask::Flush(id) => Relay::Flush(self.region(*id).buffer),
            HostTask::Copy(transfer) => {
                let (name, ty, from, to) = ends(transfer);
                Relay::Copy { name, ty, from, to }
            }
        };
        let mut nodes = Vec::new();
        let command = |task: &Task| match task {
            Task::Run { node, kernel, operands, scratch } => {
                nodes.push(*node);
                Command::Dispatch(Dispatch {
                    name: self.schedule.graph[*node].name.clone(),
                    kernel: kernel.clone(),
                    regions: operands.iter().map(|&id| self.region(id)).collect(),
                    tensors: operands.iter().map(|&id| self.name(id)).collect(),
                    scratch: scratch.map(|id| self.region(id)),
                })
            }
            Task::Copy(transfer) => {
                let (name, ty, from, to) = ends(transfer);
                Command::Copy { name, ty: Some(ty), from, to }
            }
        };
        let commands = tasks.tasks.iter().map(command).collect();
        Step { relays: tasks.relays.iter().map(relay).collect(), commands, nodes, ..Step::on(tasks.device) }
    }
}
