//! Who is using a buffer: the protocol between host guards and submissions.

use raddle_ir::Mode;
use smallvec::SmallVec;

use crate::sync::Mutex;
use crate::timeline::Timepoint;

/// The buffer is in use by the other side.
pub(crate) struct Busy;

/// Keeps guards and submissions apart. Of two that conflict, a guard that comes after a submission waits for it, and
/// anything else that comes second fails.
#[derive(Default)]
pub(crate) struct Tracker(Mutex<Users>);

#[derive(Default)]
struct Users {
    readers: u32,
    writers: u32,
    /// Submissions that are under way but have no timepoint yet.
    reservations: u32,
    last_uses: SmallVec<[Timepoint; 2]>,
    last_writes: SmallVec<[Timepoint; 2]>,
}

impl Users {
    fn is_guarded_against(&self, mode: Mode) -> bool {
        self.writers > 0 || (self.readers > 0 && mode == Mode::Write)
    }

    fn guards(&mut self, mode: Mode) -> &mut u32 {
        if mode == Mode::Write { &mut self.writers } else { &mut self.readers }
    }
}

impl Tracker {
    /// Registers a guard, and gives the timepoints that it must wait for.
    pub(crate) fn enter(&self, mode: Mode) -> Result<SmallVec<[Timepoint; 2]>, Busy> {
        let mut users = self.0.lock();
        if users.reservations > 0 || users.is_guarded_against(mode) {
            return Err(Busy);
        }
        *users.guards(mode) += 1;
        Ok(if mode == Mode::Write { users.last_uses.clone() } else { users.last_writes.clone() })
    }

    pub(crate) fn leave(&self, mode: Mode) {
        *self.0.lock().guards(mode) -= 1;
    }

    /// Keeps new guards out until [`settle`](Self::settle). A submission reserves all its buffers before it takes a
    /// timepoint, so that it can still back out if one of them is guarded.
    pub(crate) fn reserve(&self, mode: Mode) -> Result<(), Busy> {
        let mut users = self.0.lock();
        if users.is_guarded_against(mode) {
            return Err(Busy);
        }
        users.reservations += 1;
        Ok(())
    }

    /// Ends a reservation, with the submission's timepoint unless it backed out.
    pub(crate) fn settle(&self, mode: Mode, timepoint: Option<&Timepoint>) {
        let mut users = self.0.lock();
        users.reservations -= 1;
        if let Some(timepoint) = timepoint {
            note(&mut users.last_uses, timepoint);
            if mode == Mode::Write {
                note(&mut users.last_writes, timepoint);
            }
        }
    }
}

/// Keeps the latest timepoint of each queue.
fn note(latest: &mut SmallVec<[Timepoint; 2]>, timepoint: &Timepoint) {
    match latest.iter_mut().find(|known| known.timeline.key == timepoint.timeline.key) {
        Some(known) => known.value = known.value.max(timepoint.value),
        None => latest.push(timepoint.clone()),
    }
}
