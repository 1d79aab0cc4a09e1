//! The weights whose packing was put off, and the thread that sees to it between runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};

use raddle_backend::{Buffer, Device};
use raddle_ir::Blob;

use super::packing::panicked;
use crate::error::Error;

/// A device's weights are packed in about this many turns, of whole matrices, and each submission to it may wait for
/// one. On two Zen 5 cores a turn takes about as long as a token.
const TURNS: usize = 16;

/// The [deferred](Device::defer) weights of one device, in the order in which they were loaded.
#[derive(Clone)]
pub(super) struct Deferrals {
    pub(super) device: Device,
    pub(super) buffers: Vec<Buffer>,
    pub(super) blobs: Vec<Blob>,
}

impl Deferrals {
    fn pack(&self, is_cancelled: &AtomicBool) -> Result<(), Error> {
        let turn_bytes = self.blobs.iter().map(Blob::len).sum::<usize>() / TURNS;
        let (mut first, mut bytes) = (0, 0);
        for (last, blob) in self.blobs.iter().enumerate().take_while(|_| !is_cancelled.load(Ordering::Relaxed)) {
            bytes += blob.len();
            if bytes >= turn_bytes || last + 1 == self.blobs.len() {
                self.device.settle(&self.buffers[first..=last])?;
                // A run may have read a packed weight from its file again, along with one that was not packed yet.
                self.blobs[..=last].iter().for_each(Blob::release);
                (first, bytes) = (last + 1, 0);
            }
        }
        Ok(())
    }
}

/// What is still to be packed. Dropping it waits only for the turn in progress.
pub(in crate::executor) struct Backlog {
    devices: Vec<Deferrals>,
    thread: Option<JoinHandle<Result<(), Error>>>,
    is_started: bool,
    is_cancelled: Arc<AtomicBool>,
}

impl Backlog {
    pub(super) fn new(mut devices: Vec<Deferrals>) -> Self {
        devices.retain(|deferrals| !deferrals.buffers.is_empty());
        Self { devices, thread: None, is_started: false, is_cancelled: Arc::default() }
    }

    /// Starts the thread, once. If the system refuses it, the weights are read from their files until
    /// [`finish`](Self::finish).
    pub(in crate::executor) fn start(&mut self) {
        if std::mem::replace(&mut self.is_started, true) || self.devices.is_empty() {
            return;
        }
        let (devices, is_cancelled) = (self.devices.clone(), self.is_cancelled.clone());
        let work = move || devices.iter().try_for_each(|deferrals| deferrals.pack(&is_cancelled));
        self.thread = Builder::new().name("raddle pack".to_owned()).spawn(work).ok();
    }

    /// Returns when all is packed.
    pub(in crate::executor) fn finish(&mut self) -> Result<(), Error> {
        let devices = std::mem::take(&mut self.devices);
        match self.thread.take() {
            Some(thread) => thread.join().unwrap_or_else(|panic| Err(panicked(&*panic))),
            None => devices.iter().try_for_each(|deferrals| deferrals.pack(&self.is_cancelled)),
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
