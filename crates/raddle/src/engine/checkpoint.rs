//! Copies of a sequence's recurrent state, which cannot be cut back as a cache can.

use raddle_ir::{Extents, StateId};
use raddle_sched::Session;

use super::shape::Shape;
use crate::error::Result;

/// All that a slot held when its sequence had `len` tokens.
pub(super) struct Checkpoint {
    pub(super) len: usize,
    /// Each state with the slot's first row in it, and the slot's rows.
    parts: Vec<(StateId, u32, Vec<u8>)>,
}

impl Checkpoint {
    /// Sleeps until the steps so far are done, and copies `slot` to the host.
    pub(super) fn take(session: &Session, shape: &Shape, slot: u32, len: usize) -> Result<Self> {
        let (graph, mut parts) = (&shape.io.graph, Vec::new());
        let slots = shape.io.slots.map(|input| input.0);
        for (_, node) in graph.nodes().filter(|(_, node)| node.inputs.iter().any(|input| Some(input.tensor) == slots)) {
            if let Some(state) = node.version.map(|version| graph.storage(version)) {
                let rows = graph[state].ty.rows.count(&Extents::ONES) / shape.cache.slots;
                let (state, first) = (StateId(state), slot * rows);
                parts.push((state, first, session.snapshot(state, first..first + rows)?));
            }
        }
        Ok(Self { len, parts })
    }

    pub(super) fn restore(&self, session: &mut Session) -> Result<()> {
        Ok(self.parts.iter().try_for_each(|(state, first, rows)| session.restore(*state, *first, rows))?)
    }
}
