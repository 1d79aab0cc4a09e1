//! Turning weights into their home layouts and writing them into their buffers, on many threads.

use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Scope, ScopedJoinHandle};

use raddle_backend::{Buffer, Fault, MemoryKind};
use raddle_ir::{Blob, HomeLayout, TensorType};

use crate::error::Error;
use crate::executor::staging::{Uploader, upload_chunks};
use crate::machine::{DeviceId, Machine};

/// The least work for which another thread is started.
const BYTES_PER_THREAD: u64 = 8 << 20;

/// Each thread has two staging buffers, and this many of them fill any link.
const MOST_THREADS: usize = 16;

/// A weight on its way into a device.
pub(super) struct Weight<'a> {
    pub(super) device: DeviceId,
    pub(super) ty: TensorType,
    pub(super) blob: &'a Blob,
    pub(super) home: Option<HomeLayout>,
}

impl Weight<'_> {
    /// The size of a group in the file and in the buffer. Rows that stay as they are move as words.
    fn group_bytes(&self) -> (usize, usize) {
        self.home
            .map_or((4, 4), |home| (self.ty.row_bytes() as usize * home.group_rows as usize, home.group_bytes as usize))
    }

    /// The size of its buffer, in which the last group is padded.
    pub(super) fn bytes(&self) -> u64 {
        let (from, to) = self.group_bytes();
        (self.blob.len().div_ceil(from) * to) as u64
    }

    /// Writes `range` of `buffer`, which is whole groups, and releases the file's pages on the way.
    fn write(&self, uploader: &mut Uploader, buffer: &Buffer, range: Range<u64>) -> Result<(), Error> {
        let (backend, (from, to), start) = (uploader.device().backend(), self.group_bytes(), range.start as usize);
        uploader.write(buffer, range, to as u64, |offset, target| {
            let first = (start + offset) / to;
            let part = self.blob.slice(first * from..self.blob.len().min((first + target.len() / to) * from));
            let part = part.expect("the buffer has a group for each of the blob's");
            if self.home.is_some() {
                let groups = part.bytes().chunks(from).zip(target.chunks_mut(to));
                groups.for_each(|(rows, group)| backend.pack(&self.ty, rows, group));
            } else {
                target[..part.len()].copy_from_slice(part.bytes());
            }
            part.release();
        })
    }
}

impl Drop for Weight<'_> {
    fn drop(&mut self) {
        // The system maps the neighbours of a page that is read, also those that another thread has just released.
        self.blob.release();
    }
}

/// What one thread writes at a go.
struct Job<'a> {
    weight: Arc<Weight<'a>>,
    buffer: Buffer,
    range: Range<u64>,
}

/// One thread's ways into the devices.
struct Packer<'a>(Vec<Uploader<'a>>);

impl<'a> Packer<'a> {
    fn new(machine: &'a Machine) -> Self {
        Self(machine.devices().iter().map(Uploader::new).collect())
    }

    fn run(&mut self, Job { weight, buffer, range }: Job) -> Result<(), Error> {
        weight.write(&mut self.0[weight.device.index()], &buffer, range)
    }

    fn finish(self) -> Result<(), Error> {
        self.0.into_iter().try_for_each(Uploader::finish)
    }

    /// Runs jobs until there are no more.
    fn serve(mut self, jobs: &Mutex<Receiver<Job>>) -> Result<(), Error> {
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
        std::iter::from_fn(next).try_for_each(|job| self.run(job))?;
        self.finish()
    }
}

/// Threads that write weights, while their caller allocates the next ones.
pub(super) struct Crew<'scope, 'a> {
    machine: &'a Machine,
    jobs: SyncSender<Job<'a>>,
    workers: Vec<ScopedJoinHandle<'scope, Result<(), Error>>>,
    /// For the jobs that no worker takes.
    own: Packer<'a>,
}

impl<'scope, 'a: 'scope> Crew<'scope, 'a> {
    /// Starts as many threads as `bytes` of weights are worth, which may be none.
    pub(super) fn start(scope: &'scope Scope<'scope, '_>, machine: &'a Machine, bytes: u64) -> Self {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let threads = (bytes / BYTES_PER_THREAD).min(threads as u64) as usize;
        let (jobs, backlog) = sync_channel(2 * threads);
        let backlog = Arc::new(Mutex::new(backlog));
        let start = |backlog: Arc<_>| {
            thread::Builder::new().spawn_scoped(scope, move || Packer::new(machine).serve(&backlog)).ok()
        };
        let workers = std::iter::repeat_n(backlog, threads).map_while(start).collect();
        Self { machine, jobs, workers, own: Packer::new(machine) }
    }

    /// Has `weight` written into `buffer`. It waits only while the crew is behind.
    pub(super) fn write(&mut self, weight: Weight<'a>, buffer: &Buffer) -> Result<(), Error> {
        // Only one guard at a time can write a buffer, but any number of copies can.
        let whole = 0..weight.bytes();
        let ranges: Vec<_> = match buffer.kind() {
            MemoryKind::DeviceLocal => {
                upload_chunks(&self.machine[weight.device], whole, weight.group_bytes().1 as u64).collect()
            }
            _ => vec![whole],
        };
        let weight = Arc::new(weight);
        let mut jobs = ranges.into_iter().map(|range| Job { weight: weight.clone(), buffer: buffer.clone(), range });
        jobs.try_for_each(|job| self.jobs.send(job).or_else(|unsent| self.own.run(unsent.0)))
    }

    /// Waits until all is written.
    pub(super) fn finish(self) -> Result<(), Error> {
        drop(self.jobs);
        let join = |worker: ScopedJoinHandle<_>| worker.join().unwrap_or_else(|panic| Err(panicked(&*panic)));
        // Every worker must be joined here, or the scope would pass its panic on.
        let outcomes: Vec<_> = self.workers.into_iter().map(join).collect();
        outcomes.into_iter().chain([self.own.finish()]).collect()
    }
}

pub(super) fn panicked(payload: &(dyn std::any::Any + Send)) -> Error {
    let (device, step) = ("the host".to_owned(), "packing weights".to_owned());
    raddle_backend::Error { device, step, fault: Fault::from_panic(payload) }.into()
}

#[cfg(test)]
mod tests {
    use raddle_backend::{BufferSpec, Usage};
    use raddle_ir::{DType, MatrixUse};
    use raddle_sim::{Failure, Faults, Pace, Sim, SimOptions};

    use super::*;
    use crate::executor::staging::download;

    /// Sends a weight of several chunks through a crew, and reads it back.
    fn round_trip(blob: &Blob, faults: Faults) -> Result<Vec<u8>, Error> {
        let sim = Sim::new(SimOptions { pace: Pace::Late, faults, ..SimOptions::staged("gpu") });
        let (machine, id, mut found) = (Machine::new(vec![Box::new(sim)])?, DeviceId::new(0), Vec::new());
        let (device, ty) = (&machine[id], TensorType::new(DType::F32, blob.len() as u32 / 1000, 250));
        let weight = Weight { device: id, ty, blob, home: device.backend().home_layout(&ty, MatrixUse::MatMul) };
        let buffer =
            device.allocate(BufferSpec { name: String::new(), bytes: weight.bytes(), usage: Usage::Weights })?;
        thread::scope(|scope| {
            let mut crew = Crew::start(scope, &machine, u64::MAX);
            let sent = crew.write(weight, &buffer);
            crew.finish().and(sent)
        })?;
        download(device, &buffer, 0..blob.len() as u64, &mut found)?;
        Ok(found)
    }

    #[test]
    fn every_chunk_lands_in_its_place_and_no_fault_is_lost() {
        let blob = Blob::new(Vec::from_iter(0..1_750_000u32));
        // The simulator's home layout has each row backwards.
        let expected: Vec<u8> = blob.bytes().chunks(1000).flat_map(|row| row.iter().rev().copied()).collect();
        assert!(round_trip(&blob, Faults::default()).unwrap() == expected);
        for call in 0..16 {
            let error = round_trip(&blob, Faults::at(call, Failure::OutOfMemory)).expect_err("a fault was lost");
            assert!(error.to_string().contains("out of memory"), "{error}");
        }
    }
}
