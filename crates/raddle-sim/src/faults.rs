//! A failure at a chosen call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use raddle_backend::Fault;

/// How a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// With [`Fault::OutOfMemory`].
    OutOfMemory,
    /// With [`Fault::Lost`].
    DeviceLost,
    /// With a panic if the call is a submission or a wait; otherwise with [`Fault::Failed`].
    Panic,
}

/// Counts the calls that can fail, of all the simulators that share it, and fails one of them.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    calls: Arc<AtomicU64>,
    planned: Option<(u64, Failure)>,
}

impl Faults {
    /// Fails the call with the number `call`, counted from 0.
    pub fn at(call: u64, failure: Failure) -> Self {
        Self { planned: Some((call, failure)), ..Self::default() }
    }

    /// How many calls there have been.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    pub(crate) fn check(&self) -> Result<(), Fault> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        match self.planned {
            Some((at, Failure::OutOfMemory)) if at == call => Err(Fault::OutOfMemory),
            Some((at, Failure::DeviceLost)) if at == call => Err(Fault::Lost("as planned".to_owned())),
            Some((at, Failure::Panic)) if at == call => Err(Fault::Failed("it failed as planned".to_owned())),
            _ => Ok(()),
        }
    }
}

/// Panics if `fault` stands for a [`Failure::Panic`].
pub(crate) fn raise(fault: Fault) -> Fault {
    if let Fault::Failed(message) = fault { std::panic::resume_unwind(Box::new(message)) } else { fault }
}
