//! Allocates what a session holds for good, and streams the weights into it.

mod packing;

use raddle_backend::{Buffer, BufferSpec, Usage};
use raddle_ir::{Extents, Origin};

use self::packing::{Crew, Weight};
use super::residents::Residents;
use crate::budget::{Claim, Purpose};
use crate::error::Error;
use crate::footprint::Resident;
use crate::planner::Planner;

/// How far a session has been loaded.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The bytes of weights that have been copied from their files.
    pub done: u64,
    /// Those to copy in all.
    pub total: u64,
    /// What is allocated next. If loading fails for want of memory, this was refused.
    pub next: Claim,
}

/// Whatever takes no reading is allocated first, so that a lack of memory tends to show at once.
pub(super) fn load(planner: &Planner, progress: &mut dyn FnMut(Progress)) -> Result<Residents, Error> {
    let (graph, machine, mut residents) = (&planner.placed.graph, &planner.machine, planner.residents());
    let copied = |claim: &Claim| if claim.purpose == Purpose::Weights { claim.bytes } else { 0 };
    let (mut loaded, mut done) = (Residents::default(), 0);
    let total = residents.iter().map(|resident| copied(&resident.claim)).sum();
    // One thread may have to pack a whole weight, and should not be left alone with a huge one at the end.
    residents.sort_by_key(|Resident { claim, .. }| (claim.purpose != Purpose::State, copied(claim) < total / 32));
    for ((device, number), bytes) in planner.arenas() {
        progress(Progress {
            done,
            total,
            next: Claim { device, usage: Usage::Work, purpose: Purpose::Activations, bytes },
        });
        let spec = BufferSpec { name: format!("arena {number}"), bytes, usage: Usage::Work };
        loaded.arenas.insert((device, number), machine[device].allocate(spec)?);
    }

    std::thread::scope(|scope| {
        let mut crew = Crew::start(scope, machine, total);
        let sent = residents.iter().enumerate().try_for_each(|(index, resident)| {
            progress(Progress { done, total, next: resident.claim });
            // The disk reads the next weight while this one is packed and copied.
            if let Some(next) = residents.get(index + 1).filter(|next| next.claim.purpose != Purpose::PagedWeights)
                && let Origin::Weight(blob) = &graph[next.tensor].origin
            {
                blob.prefetch();
            }
            loaded.tensors.insert((resident.tensor, resident.claim.device), provide(planner, resident, &mut crew)?);
            done += copied(&resident.claim);
            Ok(())
        });
        let written = crew.finish();
        sent.and(written)
    })?;
    Ok(loaded)
}

/// The buffer of a state or a weight. A weight that cannot be used where it lies is handed to `crew` to be written.
fn provide<'scope, 'a: 'scope>(
    planner: &'a Planner,
    resident: &Resident,
    crew: &mut Crew<'scope, 'a>,
) -> Result<Buffer, Error> {
    let Resident { tensor, home, claim, .. } = *resident;
    let (info, device) = (&planner.placed.graph[tensor], &planner.machine[claim.device]);
    let allocate = |bytes| device.allocate(BufferSpec { name: info.name.clone(), bytes, usage: claim.usage });
    let Origin::Weight(blob) = &info.origin else { return Ok(allocate(info.ty.bytes(&Extents::ONES))?) };
    let may_stay = home.is_none() && claim.usage == Usage::Weights && !blob.is_derived();
    if let Some(shared) = may_stay.then(|| device.share(&info.name, blob)).flatten() {
        return Ok(shared);
    }
    let weight = Weight { device: claim.device, ty: info.ty, blob, home };
    let buffer = allocate(weight.bytes())?;
    crew.write(weight, &buffer)?;
    Ok(buffer)
}
