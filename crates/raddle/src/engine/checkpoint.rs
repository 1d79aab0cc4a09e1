//! Copies of a sequence's windows and recurrent states, which cannot be cut back or shared as pages can.

use raddle_ir::StateId;
use raddle_sched::Session;

use super::prefixes::PAGE;
use super::shape::Shape;
use crate::error::Result;

/// All that a slot held when its sequence had `len` tokens.
pub(super) struct Checkpoint {
    pub(super) len: usize,
    /// Each state with the number of rows that a slot has in it, and those of them that are in use.
    parts: Vec<(StateId, u32, Vec<u8>)>,
}

impl Checkpoint {
    /// Sleeps until the steps so far are done, and copies `slot` to the host.
    pub(super) fn take(session: &Session, shape: &Shape, slot: u32, len: usize) -> Result<Self> {
        // A recurrent state is one row, and a window's ring has one for each page until it wraps.
        let in_use = |rows: u32| slot * rows..slot * rows + rows.min(len.div_ceil(PAGE) as u32);
        let copy = |(state, rows)| Ok((state, rows, session.snapshot(state, in_use(rows))?));
        Ok(Self { len, parts: shape.slot_states().map(copy).collect::<Result<_>>()? })
    }

    pub(super) fn bytes(&self) -> usize {
        self.parts.iter().map(|(.., bytes)| bytes.len()).sum()
    }

    /// Copies it to any slot.
    pub(super) fn restore(&self, session: &mut Session, slot: u32) -> Result<()> {
        Ok(self.parts.iter().try_for_each(|(state, rows, bytes)| session.restore(*state, slot * rows, bytes))?)
    }
}
