//! What makes an access a hazard, given the history of its bytes, and what it adds to that history.

use std::sync::Arc;

use raddle_backend::{MemoryKind, Usage};
use raddle_ir::Mode;

use crate::access::Access;
use crate::checker::Tracked;
use crate::clocks::{Clock, Clocks};
use crate::report::Hazard;
use crate::shadow::{Cell, Words};

/// What an access does to its bytes.
pub(crate) enum Effect {
    Read,
    /// With the words written, if they are known.
    Write(Option<Arc<Words>>),
    /// A flush or an invalidation: it shows the other side what the host's side, or the device's, wrote.
    Publish {
        host_writes: bool,
    },
    Free,
}

/// What is wrong with `access` to the bytes of `cell`, and the earlier access that it collides with.
pub(crate) fn examine<'c>(
    cell: &'c Cell,
    access: &Access,
    clock: &Clock,
    effect: &Effect,
    buffer: &Tracked,
    clocks: &Clocks,
) -> Option<(Hazard, Option<&'c Access>)> {
    let conflicting = cell.write.iter().chain(cell.reads.iter().filter(|_| access.mode == Mode::Write));
    let mut unordered = conflicting.filter(|earlier| !clock.includes(earlier.epoch));
    // Freeing one handle leaves the work that uses another alone.
    if let Some(earlier) = unordered.find(|earlier| !matches!(effect, Effect::Free) || earlier.buffer == access.buffer)
    {
        let hazard = match (earlier.mode, access.mode) {
            _ if matches!(effect, Effect::Free) => Hazard::FreeInUse,
            _ if earlier.epoch == access.epoch => Hazard::Alias,
            (Mode::Read, _) => Hazard::WriteAfterRead,
            (Mode::Write, Mode::Read) => Hazard::ReadAfterWrite,
            (Mode::Write, Mode::Write) => Hazard::WriteAfterWrite,
        };
        return Some((hazard, Some(earlier)));
    }
    if !matches!(effect, Effect::Read) {
        return None;
    }
    let Some(write) = &cell.write else { return (!cell.is_defined).then_some((Hazard::NeverWritten, None)) };
    let crosses =
        buffer.kind == MemoryKind::HostNonCoherent && write.is_host_side(clocks) != access.is_host_side(clocks);
    let hazard = if write.epoch.actor != access.epoch.actor && !clock.shows(write.epoch) {
        Hazard::MissingFlush
    } else if crosses && !cell.publications.iter().any(|&publication| clock.includes(publication)) {
        if write.is_host_side(clocks) { Hazard::MissingFlush } else { Hazard::MissingInvalidate }
    } else if write.tensor().zip(access.tensor()).is_some_and(|(written, read)| written != read) {
        Hazard::Alias
    } else {
        return None;
    };
    Some((hazard, Some(write)))
}

/// Notes `access`, which begins at the physical offset `start`, in the history of `cell`.
pub(crate) fn record(cell: &mut Cell, access: &Access, effect: &Effect, start: u64, buffer: &Tracked, clocks: &Clocks) {
    match effect {
        Effect::Write(words) => {
            let words = words.clone().map(|words| (words, start));
            *cell = Cell { is_defined: true, write: Some(access.clone()), words, ..Cell::default() };
            return;
        }
        Effect::Free => return,
        Effect::Publish { host_writes }
            if cell.write.as_ref().is_some_and(|write| write.is_host_side(clocks) == *host_writes) =>
        {
            if !cell.publications.iter().any(|earlier| earlier.actor == access.epoch.actor) {
                cell.publications.push(access.epoch);
            }
        }
        Effect::Publish { .. } | Effect::Read => {}
    }
    // Nothing can race any more with what the host has waited for. Forgetting it lets a pool's pages be one cell again.
    cell.reads.retain(|read| read.epoch.actor != access.epoch.actor && !clocks.host.includes(read.epoch));
    cell.reads.push(access.clone());
    if matches!(buffer.usage, Usage::State | Usage::Weights) && buffer.kind != MemoryKind::HostNonCoherent {
        cell.write.take_if(|write| clocks.host.includes(write.epoch) && clocks.host.shows(write.epoch));
    }
}
