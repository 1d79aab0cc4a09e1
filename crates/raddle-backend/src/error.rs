//! What can go wrong on a device.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a backend reports. The [`Device`](crate::Device) adds where it happened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// An allocation failed.
    #[error("out of memory: use a smaller model, context or micro-batch, or put fewer layers on this device")]
    OutOfMemory,
    /// The device has stopped working and must be opened again.
    #[error("the device was lost: {0}")]
    Lost(String),
    /// The buffer is held by a guard.
    #[error("a host guard holds {0}: drop the guard first")]
    Guarded(String),
    /// The caller broke a rule of the interface.
    #[error("{0}")]
    Invalid(String),
    /// Anything else: the driver's or the panic's message.
    #[error("{0}")]
    Failed(String),
}

impl Fault {
    /// Makes a call into a backend, whose panic must not take a thread that others wait for.
    pub(crate) fn catch(call: impl FnOnce() -> Result<(), Self>) -> Result<(), Self> {
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| Err(Self::from_panic(&*panic)))
    }

    /// The fault for a panic that [`std::panic::catch_unwind`] caught.
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::Failed(format!("the backend panicked: {}", message.unwrap_or("no message")))
    }
}

/// A [`Fault`] and its place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{device}, {step}: {fault}")]
pub struct Error {
    /// The device's name.
    pub device: String,
    /// What it was doing.
    pub step: String,
    /// What went wrong.
    pub fault: Fault,
}
