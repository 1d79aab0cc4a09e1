//! Allocates what a session holds for good, and streams the weights into it.

use raddle_backend::{Buffer, BufferSpec, Usage};
use raddle_ir::{Blob, Extents, HomeLayout, Origin, TensorInfo};

use super::residents::Residents;
use super::staging::Uploader;
use crate::budget::{Claim, Purpose};
use crate::error::Error;
use crate::footprint::Resident;
use crate::planner::Planner;

/// The least work for which packing starts another thread.
const BYTES_PER_THREAD: usize = 1 << 20;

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
    residents.sort_by_key(|resident| resident.claim.purpose != Purpose::State);
    let copied = |claim: &Claim| if claim.purpose == Purpose::Weights { claim.bytes } else { 0 };
    let (mut loaded, mut done) = (Residents::default(), 0);
    let total = residents.iter().map(|resident| copied(&resident.claim)).sum();
    for ((device, number), bytes) in planner.arenas() {
        progress(Progress {
            done,
            total,
            next: Claim { device, usage: Usage::Work, purpose: Purpose::Activations, bytes },
        });
        let spec = BufferSpec { name: format!("arena {number}"), bytes, usage: Usage::Work };
        loaded.arenas.insert((device, number), machine[device].allocate(spec)?);
    }

    let mut uploaders: Vec<Uploader> = machine.devices().iter().map(Uploader::new).collect();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    for (index, &Resident { tensor, home, claim, .. }) in residents.iter().enumerate() {
        progress(Progress { done, total, next: claim });
        // The disk reads the next weight while this one is packed and copied.
        if let Some(next) = residents.get(index + 1).filter(|next| next.claim.purpose != Purpose::PagedWeights)
            && let Origin::Weight(blob) = &graph[next.tensor].origin
        {
            blob.prefetch();
        }
        let (info, uploader) = (&graph[tensor], &mut uploaders[claim.device.index()]);
        let buffer = match &info.origin {
            Origin::Weight(blob) => load_weight(uploader, info, blob, home, claim.usage, threads)?,
            _ => allocate(uploader, info, info.ty.bytes(&Extents::ONES), claim.usage)?,
        };
        loaded.tensors.insert((tensor, claim.device), buffer);
        done += copied(&claim);
    }
    uploaders.into_iter().try_for_each(Uploader::finish)?;
    Ok(loaded)
}

fn allocate(uploader: &Uploader, info: &TensorInfo, bytes: u64, usage: Usage) -> Result<Buffer, Error> {
    Ok(uploader.device().allocate(BufferSpec { name: info.name.clone(), bytes, usage })?)
}

/// Streams a weight into its device, releasing the file's pages on the way, unless it can be used where it lies.
fn load_weight(
    uploader: &mut Uploader,
    info: &TensorInfo,
    blob: &Blob,
    home: Option<HomeLayout>,
    usage: Usage,
    threads: usize,
) -> Result<Buffer, Error> {
    let device = uploader.device();
    let may_stay = home.is_none() && usage == Usage::Weights && !blob.is_derived();
    if let Some(shared) = may_stay.then(|| device.share(&info.name, blob)).flatten() {
        return Ok(shared);
    }
    // Rows that stay as they are move as words, and the last one is padded.
    let (from, to) = home
        .map_or((4, 4), |home| (info.ty.row_bytes() as usize * home.group_rows as usize, home.group_bytes as usize));
    let bytes = (blob.len().div_ceil(from) * to) as u64;
    let buffer = allocate(uploader, info, bytes, usage)?;
    let convert = |first_group: usize, target: &mut [u8]| {
        let range = first_group * from..blob.len().min((first_group + target.len() / to) * from);
        let part = blob.slice(range).expect("the target has a group for each of the blob's");
        let source = part.bytes();
        if home.is_some() {
            source
                .chunks(from)
                .zip(target.chunks_mut(to))
                .for_each(|(rows, group)| device.backend().pack(&info.ty, rows, group));
        } else {
            target[..source.len()].copy_from_slice(source);
        }
        part.release();
    };
    uploader.write(&buffer, 0..bytes, to as u64, |offset, target| {
        let groups = (target.len() / to).div_ceil(threads).max(BYTES_PER_THREAD.div_ceil(to));
        let mut shares = (offset / to..).step_by(groups).zip(target.chunks_mut(groups * to));
        std::thread::scope(|scope| {
            let own = shares.next();
            shares.for_each(|(first, target)| drop(scope.spawn(move || convert(first, target))));
            own.into_iter().for_each(|(first, target)| convert(first, target));
        });
    })?;
    Ok(buffer)
}
