//! Notices writes that no event announces: the owner of imported memory can change it behind any guard.
//!
//! What a submission reads there is hashed when it is queued, and again when the host has waited for it.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use raddle_backend::Contents;

use crate::access::Access;
use crate::checker::Checker;
use crate::clocks::Actor;
use crate::report::Hazard;
use crate::rules::Effect;
use crate::wording::Finding;

/// A read of imported memory that the host has not waited for yet.
pub(crate) struct Watch {
    pub(crate) access: Access,
    addresses: Range<u64>,
    hash: u64,
}

/// # Safety
/// The addresses are those of a live imported buffer, and no announced write to them is under way.
unsafe fn hash(addresses: &Range<u64>) -> u64 {
    let mut hasher = DefaultHasher::new();
    let start = std::ptr::with_exposed_provenance(addresses.start as usize);
    // SAFETY: whoever imported the memory promised that it is valid for as long as its buffer lives.
    hasher.write(unsafe { std::slice::from_raw_parts(start, (addresses.end - addresses.start) as usize) });
    hasher.finish()
}

impl Checker {
    /// Starts watching a device's read of imported memory, and stops where an announced write will change it anyway.
    pub(crate) fn update_watches(&mut self, access: &Access, addresses: Range<u64>, effect: &Effect) {
        let Some(buffer) = self.buffers.get(&access.buffer).filter(|buffer| buffer.address.space == 0) else { return };
        match effect {
            Effect::Write(_) => {
                self.watches
                    .retain(|watch| watch.addresses.end <= addresses.start || addresses.end <= watch.addresses.start);
            }
            Effect::Read if buffer.contents == Contents::Imported && access.epoch.actor != Actor::Host => {
                let mut is_settled = true;
                self.shadow.visit(0, addresses.clone(), |_, cell| {
                    is_settled &= cell.write.as_ref().is_none_or(|write| self.clocks.host.includes(write.epoch));
                });
                if is_settled {
                    // SAFETY: the buffer is alive, and every announced write is complete.
                    self.watches.push(Watch { access: access.clone(), hash: unsafe { hash(&addresses) }, addresses });
                }
            }
            _ => {}
        }
    }

    pub(crate) fn check_watches(&mut self) {
        let ended: Vec<Watch> =
            self.watches.extract_if(.., |watch| self.clocks.host.includes(watch.access.epoch)).collect();
        for Watch { access, addresses, hash: before } in ended {
            // SAFETY: freeing the buffer, or announcing a write, would have removed the watch.
            if unsafe { hash(&addresses) } != before {
                let base = self.buffers.get(&access.buffer).map_or(0, |buffer| buffer.address.offset);
                let range = addresses.start - base..addresses.end - base;
                self.report(&access, Finding { hazard: Hazard::WriteBehindGuard, range, earlier: None });
            }
        }
    }
}
