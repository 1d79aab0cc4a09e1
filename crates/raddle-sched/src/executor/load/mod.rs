//! Allocates what a session holds for good, and streams the weights into it.

mod backlog;
mod packing;

use raddle_backend::{Buffer, BufferSpec, Device, Usage};
use raddle_ir::{Blob, Extents, MatrixUse, Origin};

pub(super) use self::backlog::Backlog;
use self::backlog::Deferrals;
use self::packing::{Crew, Weight};
use super::residents::Residents;
use crate::budget::{Claim, Purpose};
use crate::error::Error;
use crate::footprint::Resident;
use crate::planner::Planner;

/// When weights are put into their home layouts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Packing {
    /// Before the session is given out, so that its first run is as quick as any.
    #[default]
    AtLoad,
    /// From the second run on, between runs, on devices that can read a weight from its file meanwhile, as the CPU
    /// can. The results are the same, and the first comes sooner.
    Deferred,
}

/// How far a session has been loaded.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The bytes of weights that have been read from their files.
    pub done: u64,
    /// Those to read in all.
    pub total: u64,
    /// What is allocated next. If loading fails for want of memory, this was refused.
    pub next: Claim,
}

/// Whatever takes no reading is allocated first, so that a lack of memory tends to show at once.
pub(super) fn load(
    planner: &Planner,
    packing: Packing,
    progress: &mut dyn FnMut(Progress),
) -> Result<(Residents, Backlog), Error> {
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

    let none = |device: &Device| Deferrals { device: device.clone(), buffers: Vec::new(), blobs: Vec::new() };
    let mut deferrals = Vec::from_iter(machine.devices().iter().map(none));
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
            let deferred = match packing {
                Packing::AtLoad => None,
                Packing::Deferred => defer(planner, resident, &mut deferrals[resident.claim.device.index()])?,
            };
            let buffer = deferred.map_or_else(|| provide(planner, resident, &mut crew), Ok)?;
            loaded.tensors.insert((resident.tensor, resident.claim.device), buffer);
            done += copied(&resident.claim);
            Ok(())
        });
        let written = crew.finish();
        sent.and(written)
    })?;
    Ok((loaded, Backlog::new(deferrals)))
}

/// The buffer of a matrix whose packing its device can put off, which is then added to `deferrals`.
fn defer(planner: &Planner, resident: &Resident, deferrals: &mut Deferrals) -> Result<Option<Buffer>, Error> {
    let (info, usage) = (&planner.placed.graph[resident.tensor], planner.uses[resident.tensor.index()]);
    let (Origin::Weight(blob), Some(_), Some(MatrixUse::MatMul)) = (&info.origin, resident.home, usage) else {
        return Ok(None);
    };
    let Some(buffer) = deferrals.device.defer(&info.name, &info.ty, blob)? else { return Ok(None) };
    touch(blob);
    deferrals.buffers.push(buffer.clone());
    deferrals.blobs.push(blob.clone());
    Ok(Some(buffer))
}

/// Has the system read and map `blob` now, in order, rather than in the middle of a run.
fn touch(blob: &Blob) {
    // Linux maps this much around a page that is read.
    const NEIGHBOURHOOD: usize = 64 << 10;
    std::hint::black_box(blob.bytes().iter().step_by(NEIGHBOURHOOD).fold(0, |all, byte| all | byte));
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
        if claim.purpose == Purpose::MappedWeights {
            touch(blob);
        }
        return Ok(shared);
    }
    let weight = Weight { device: claim.device, ty: info.ty, blob, home };
    let buffer = allocate(weight.bytes())?;
    crew.write(weight, &buffer)?;
    Ok(buffer)
}
