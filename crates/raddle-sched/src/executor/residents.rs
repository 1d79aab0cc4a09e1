//! The buffers that all the plans of a session share: weights, states and arenas.

use std::collections::HashMap;
use std::ops::Range;

use raddle_backend::{Buffer, Device};
use raddle_ir::{Origin, StateId, TensorId, TensorType};

use super::staging::{Uploader, download};
use crate::error::Error;
use crate::machine::DeviceId;
use crate::planner::Planner;

/// Some bytes of a slab, and its device.
type Part<'a> = (&'a Device, &'a Buffer, Range<u64>);

#[derive(Default)]
pub(super) struct Residents {
    pub(super) tensors: HashMap<(TensorId, DeviceId), Buffer>,
    /// Each device's first, second, ... arena, for the plans that the planner expects.
    pub(super) arenas: HashMap<(DeviceId, usize), Buffer>,
}

impl Residents {
    pub(super) fn get(&self, tensor: TensorId, device: DeviceId) -> Result<&Buffer, Error> {
        self.tensors.get(&(tensor, device)).ok_or_else(|| Error::Usage(format!("{tensor} is not loaded on {device}")))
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
            let found = planner
                .machine
                .ids()
                .find_map(|device| Some((&planner.machine[device], self.tensors.get(&(slab, device))?)));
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
