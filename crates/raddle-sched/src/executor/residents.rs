//! The buffers that all the plans of a session share: weights and states.

use std::collections::HashMap;
use std::ops::Range;

use raddle_backend::{Buffer, BufferSpec, Device, Usage};
use raddle_ir::{Blob, Extents, HomeLayout, Origin, StateId, TensorId, TensorInfo, TensorType};

use super::staging::{Uploader, download};
use crate::error::Error;
use crate::machine::DeviceId;
use crate::planner::Planner;

/// The least work for which packing starts another thread.
const BYTES_PER_THREAD: usize = 1 << 20;

/// Some bytes of a slab, and its device.
type Part<'a> = (&'a Device, &'a Buffer, Range<u64>);

pub(super) struct Residents(HashMap<(TensorId, DeviceId), Buffer>);

impl Residents {
    pub(super) fn load(planner: &Planner) -> Result<Self, Error> {
        let (placed, machine) = (&planner.placed, &planner.machine);
        let mut uploaders: Vec<Uploader> = machine.devices().iter().map(Uploader::new).collect();
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let mut buffers = HashMap::new();
        for (_, node, device) in placed.nodes() {
            for tensor in placed.graph.operands(node) {
                let info = &placed.graph[tensor];
                let buffer = match &info.origin {
                    _ if buffers.contains_key(&(tensor, device)) => continue,
                    Origin::Weight(blob) => {
                        load_weight(&mut uploaders[device.index()], info, blob, placed.home(tensor, device), threads)?
                    }
                    Origin::State => allocate(&machine[device], info, info.ty.bytes(&Extents::ONES), Usage::State)?,
                    Origin::Input | Origin::Result | Origin::Version(_) => continue,
                };
                buffers.insert((tensor, device), buffer);
            }
        }
        uploaders.into_iter().try_for_each(Uploader::finish)?;
        Ok(Self(buffers))
    }

    pub(super) fn get(&self, tensor: TensorId, device: DeviceId) -> Result<&Buffer, Error> {
        self.0.get(&(tensor, device)).ok_or_else(|| Error::Usage(format!("{tensor} is not loaded on {device}")))
    }

    pub(super) fn snapshot(&self, planner: &Planner, state: StateId, rows: Range<u32>) -> Result<Vec<u8>, Error> {
        let row_bytes = state_type(planner, state)?.row_bytes();
        let mut snapshot = Vec::new();
        for (device, buffer, range) in
            self.locate(planner, state, u64::from(rows.start) * row_bytes..u64::from(rows.end) * row_bytes)?
        {
            download(device, buffer, range, &mut snapshot)?;
        }
        Ok(snapshot)
    }

    pub(super) fn restore(
        &self,
        planner: &Planner,
        state: StateId,
        first: u32,
        mut snapshot: &[u8],
    ) -> Result<(), Error> {
        let (row_bytes, bytes) = (state_type(planner, state)?.row_bytes(), snapshot.len() as u64);
        if !bytes.is_multiple_of(row_bytes) {
            return Err(Error::Usage(format!("a snapshot of {bytes} bytes is not whole rows of {row_bytes}")));
        }
        let start = u64::from(first) * row_bytes;
        for (device, buffer, range) in self.locate(planner, state, start..start + bytes)? {
            let part;
            (part, snapshot) = snapshot.split_at((range.end - range.start) as usize);
            let mut uploader = Uploader::new(device);
            uploader
                .write(buffer, range, 4, |offset, target| target.copy_from_slice(&part[offset..][..target.len()]))?;
            uploader.finish()?;
        }
        Ok(())
    }

    /// The parts of its slabs that hold `bytes` of a state.
    fn locate<'a>(&'a self, planner: &'a Planner, state: StateId, bytes: Range<u64>) -> Result<Vec<Part<'a>>, Error> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for &slab in planner.slabs.get(&state.0).map_or(&[state.0][..], Vec::as_slice) {
            let found =
                planner.machine.ids().find_map(|device| Some((&planner.machine[device], self.0.get(&(slab, device))?)));
            let (device, buffer) = found.ok_or_else(|| Error::Usage(format!("no node uses the state {}", state.0)))?;
            let end = start + buffer.spec().bytes;
            parts.push((device, buffer, bytes.start.clamp(start, end) - start..bytes.end.clamp(start, end) - start));
            start = end;
        }
        if bytes.start > bytes.end || bytes.end > start {
            return Err(Error::Usage(format!("bytes {bytes:?} are not within the {start} of the state {}", state.0)));
        }
        parts.retain(|(.., range)| !range.is_empty());
        Ok(parts)
    }
}

fn state_type(planner: &Planner, state: StateId) -> Result<TensorType, Error> {
    let found =
        planner.placed.graph.tensors().find(|(id, info)| *id == state.0 && matches!(info.origin, Origin::State));
    found.map(|(_, info)| info.ty).ok_or_else(|| Error::Usage(format!("{} is not a state of this graph", state.0)))
}

fn allocate(device: &Device, info: &TensorInfo, bytes: u64, usage: Usage) -> Result<Buffer, Error> {
    Ok(device.allocate(BufferSpec { name: info.name.clone(), bytes, usage })?)
}

/// Streams a weight into its device, releasing the file's pages on the way, unless it can be used where it lies.
fn load_weight(
    uploader: &mut Uploader,
    info: &TensorInfo,
    blob: &Blob,
    home: Option<HomeLayout>,
    threads: usize,
) -> Result<Buffer, Error> {
    let device = uploader.device();
    if let Some(shared) = home.is_none().then(|| device.share(&info.name, blob)).flatten() {
        return Ok(shared);
    }
    // Rows that stay as they are move as words, and the last one is padded.
    let (from, to) = home
        .map_or((4, 4), |home| (info.ty.row_bytes() as usize * home.group_rows as usize, home.group_bytes as usize));
    let bytes = (blob.len().div_ceil(from) * to) as u64;
    let buffer = allocate(device, info, bytes, Usage::Weights)?;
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
