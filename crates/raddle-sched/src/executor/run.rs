//! Filling a ring slot and submitting it.

use std::time::Instant;

use raddle_backend::{Buffer, PageOwner, Region};
use raddle_ir::{DType, InputId, Origin};

use super::Ticket;
use super::ring::Ring;
use super::trace::Trace;
use crate::error::Error;
use crate::machine::Machine;

/// The Rust type of an input's elements.
pub trait Element: bytemuck::Pod {
    /// The same type in the graph.
    const DTYPE: DType;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for u32 {
    const DTYPE: DType = DType::U32;
}

/// A run that is being filled. Dropping it submits nothing.
pub struct Run<'s> {
    ticket: Ticket,
    ring: &'s mut Ring,
    machine: &'s Machine,
    /// The trace, and when the run was begun.
    trace: Option<(&'s mut Trace, Instant)>,
}

impl<'s> Run<'s> {
    pub(super) fn new(ticket: Ticket, ring: &'s mut Ring, machine: &'s Machine, trace: Option<&'s mut Trace>) -> Self {
        ring.is_set.fill(false);
        Self { ticket, ring, machine, trace: trace.map(|trace| (trace, Instant::now())) }
    }

    /// Writes the live rows of `input` where the devices read them. If the slot's previous run still needs that
    /// memory, it sleeps until then; runs in the ring's other slots go on meanwhile.
    #[track_caller]
    pub fn set<T: Element>(&mut self, input: InputId, values: &[T]) -> Result<(), Error> {
        for (buffer, region) in self.targets::<T>(input, values.len())? {
            buffer.write_bytes(region.offset, bytemuck::cast_slice(values))?;
        }
        self.mark(input);
        Ok(())
    }

    /// Spares the writing of an input whose values do not matter to this run. It holds zeros, or those of earlier runs.
    #[track_caller]
    pub fn leave(&mut self, input: InputId) -> Result<(), Error> {
        if !self.ring.slots[self.ticket.slot].filled.contains(&input) {
            for (buffer, region) in self.places(input) {
                buffer.write_bytes(region.offset, &vec![0; region.bytes as usize])?;
            }
            self.ring.slots[self.ticket.slot].filled.push(input);
        }
        self.mark(input);
        Ok(())
    }

    /// Like [`set`](Self::set), but with no guard: it neither waits nor flushes.
    ///
    /// # Safety
    /// The slot's previous run is complete, and the memory is coherent.
    #[track_caller]
    pub unsafe fn set_unguarded<T: Element>(&mut self, input: InputId, values: &[T]) -> Result<(), Error> {
        for (buffer, region) in self.targets::<T>(input, values.len())? {
            let raw =
                buffer.raw().ok_or_else(|| Error::Usage(format!("{} does not stay mapped", buffer.spec().name)))?;
            // SAFETY: the slot's guards end within this module's calls, and the caller vouches for the devices.
            unsafe { raw.write(region.offset, bytemuck::cast_slice(values)) }?;
        }
        self.mark(input);
        Ok(())
    }

    /// Tells the sanitizer who owns each page that the page table, which has just been set, names. `owners` gives
    /// one for each entry, and is called only under the sanitizer.
    pub fn declare_page_owners(&self, table: InputId, owners: impl Fn() -> Vec<PageOwner>) {
        self.places(table).for_each(|(buffer, _)| buffer.declare_page_owners(&owners));
    }

    /// Queues every step and returns, after waiting only for the run that had the slot before.
    #[track_caller]
    pub fn submit(self) -> Result<Ticket, Error> {
        let Self { ticket, ring: Ring { plan, slots, next, is_set }, machine, trace } = self;
        if let Some(missing) = is_set.iter().position(|is_set| !is_set) {
            return Err(Error::Usage(format!("the input {} was not set", plan.graph[plan.inputs[missing].0.0].name)));
        }
        *next = (*next + 1) % slots.len();
        let slot = &mut slots[ticket.slot];
        slot.wait()?;
        if let Some((trace, begun)) = trace {
            let run = trace.add_run(begun, ticket.live);
            trace.collect(plan, slot)?;
            slot.untraced = Some(run);
        }
        slot.ticket = None;
        for (index, step) in plan.steps.iter().enumerate() {
            let (earlier, rest) = slot.programs.split_at_mut(index);
            let waits = step.waits.iter().filter_map(|wait| earlier[wait.index()].last_run());
            // SAFETY: the plan is verified, so its barriers and waits order this run. Against other runs, the slot's
            // memory is free since the wait above, and the rest is constant or private to one in-order queue.
            unsafe { machine[step.device].submit(&mut rest[0], ticket.live, waits) }?;
        }
        slot.ticket = Some(ticket);
        Ok(ticket)
    }

    fn places(&self, input: InputId) -> impl Iterator<Item = (&Buffer, Region)> {
        let buffers = &self.ring.slots[self.ticket.slot].buffers;
        let regions = self.ring.plan.inputs.iter().filter(move |(id, _)| *id == input);
        regions.map(|&(_, region)| (&buffers[region.buffer.index()], region))
    }

    /// Where `count` elements of `T` go, if they are just what `input` needs.
    fn targets<T: Element>(
        &self,
        input: InputId,
        count: usize,
    ) -> Result<impl Iterator<Item = (&Buffer, Region)>, Error> {
        let graph = &self.ring.plan.graph;
        let info = (input.0.index() < graph.tensors().len()).then(|| &graph[input.0]);
        let info = info.filter(|info| matches!(info.origin, Origin::Input));
        let info = info.ok_or_else(|| Error::Usage(format!("{} is not an input of this graph", input.0)))?;
        let expected = info.ty.rows.count(&self.ticket.live) as usize * info.ty.cols as usize;
        if (info.ty.dtype, expected) != (T::DTYPE, count) {
            let (name, dtype) = (&info.name, info.ty.dtype);
            return Err(Error::Usage(format!(
                "{name} takes {expected} of {dtype} in this run, not {count} of {}",
                T::DTYPE
            )));
        }
        Ok(self.places(input))
    }

    fn mark(&mut self, input: InputId) {
        let Ring { plan, is_set, .. } = &mut *self.ring;
        plan.inputs.iter().zip(is_set).for_each(|((id, _), is_set)| *is_set |= *id == input);
    }
}
