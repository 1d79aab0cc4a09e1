//! Moving bytes between the host and buffers that it may not be able to map.

use std::ops::Range;

use raddle_backend::{Buffer, BufferId, BufferSpec, Command, Device, MemoryKind, Program, Region, Timing, Usage};
use raddle_ir::Extents;

use crate::error::Error;

/// The most that is written at once, unless a single group is larger. Many threads may each be staging two.
const UPLOAD_BYTES: u64 = 2 << 20;

/// The most that is read at once.
const DOWNLOAD_BYTES: u64 = 32 << 20;

/// Writes to a device's buffers, after its earlier work and before its later work. Through two staging buffers,
/// the host fills one chunk while the device copies the last.
pub(super) struct Uploader<'d> {
    device: &'d Device,
    /// Each staging buffer and its copy, the least recently used first.
    stages: [Option<(Buffer, Program)>; 2],
}

impl<'d> Uploader<'d> {
    pub(super) fn new(device: &'d Device) -> Self {
        Self { device, stages: [None, None] }
    }

    pub(super) fn device(&self) -> &'d Device {
        self.device
    }

    /// Has `fill` write `range` of `target` in chunks that are multiples of `unit`; it is told each one's offset in
    /// the range.
    pub(super) fn write(
        &mut self,
        target: &Buffer,
        range: Range<u64>,
        unit: u64,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<(), Error> {
        for chunk in upload_chunks(self.device, range.clone(), unit) {
            let (bytes, offset) = (chunk.end - chunk.start, (chunk.start - range.start) as usize);
            if target.kind() != MemoryKind::DeviceLocal {
                let mut guard = target.write(chunk)?;
                fill(offset, &mut guard);
                guard.finish()?;
                continue;
            }
            let staging = match self.stages[0].take() {
                Some((staging, last_copy)) if staging.spec().bytes >= bytes => wait(&last_copy).map(|()| staging)?,
                outgrown => {
                    outgrown.map_or(Ok(()), |(_, last_copy)| wait(&last_copy))?;
                    // Chunks of whole groups differ a little, and each allocation takes the driver a millisecond.
                    let bytes =
                        bytes.next_power_of_two().min(self.device.info().capabilities.allocation_limit).max(bytes);
                    self.device.allocate(BufferSpec { name: "staging".to_owned(), bytes, usage: Usage::Upload })?
                }
            };
            let mut guard = staging.write(0..bytes)?;
            fill(offset, &mut guard);
            guard.finish()?;
            let program = copy(self.device, (&staging, 0), (target, chunk.start), bytes)?;
            self.stages[0] = Some((staging, program));
            self.stages.reverse();
        }
        Ok(())
    }

    /// Waits for the last copies.
    pub(super) fn finish(self) -> Result<(), Error> {
        self.stages.iter().flatten().try_for_each(|(_, last_copy)| wait(last_copy))
    }
}

/// Appends `range` of `source`, as the device's work so far leaves it, to `bytes`.
pub(super) fn download(device: &Device, source: &Buffer, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<(), Error> {
    for chunk in chunks(device, range, 4, DOWNLOAD_BYTES) {
        let size = chunk.end - chunk.start;
        let staging =
            device.allocate(BufferSpec { name: "staging".to_owned(), bytes: size, usage: Usage::Readback })?;
        let _copy = copy(device, (source, chunk.start), (&staging, 0), size)?;
        bytes.extend_from_slice(&staging.read(0..size)?);
    }
    Ok(())
}

/// The chunks in which an [`Uploader`] writes `range`.
pub(super) fn upload_chunks(device: &Device, range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    chunks(device, range, unit, UPLOAD_BYTES)
}

fn chunks(device: &Device, range: Range<u64>, unit: u64, most: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let size = (most.min(device.info().capabilities.allocation_limit) / unit).max(1) * unit;
    range.clone().step_by(size as usize).map(move |start| start..range.end.min(start + size))
}

/// Queues a copy between two of `device`'s buffers, each given with an offset.
pub(crate) fn copy(device: &Device, from: (&Buffer, u64), to: (&Buffer, u64), bytes: u64) -> Result<Program, Error> {
    let name = format!("a copy from {} to {}", from.0.spec().name, to.0.spec().name);
    let region = |index: usize, offset: u64| Region { buffer: BufferId::new(index), offset, bytes };
    let command = Command::Copy { name: name.clone(), ty: None, from: region(0, from.1), to: region(1, to.1) };
    let mut program = device.compile(&name, &[], &[command], &[from.0.clone(), to.0.clone()], Timing::Off)?;
    // SAFETY: it is one command, and weights, states and staging buffers are used by this device's queue alone.
    unsafe { device.submit(&mut program, Extents::ONES, []) }?;
    Ok(program)
}

fn wait(program: &Program) -> Result<(), Error> {
    Ok(program.last_run().map_or(Ok(()), |timepoint| timepoint.wait())?)
}
