//! What tests need: an adapter, and ways to plant faults.

use parking_lot::Mutex;
use raddle_backend::Fault;
use raddle_gpu::testing::{Countdown, found_or_skip};

use crate::adapter::{Adapter, adapters};
use crate::backend::Wgpu;

/// The best adapter, which may be a software rasterizer. Without one it says what is skipped, and gives `None`.
///
/// # Panics
/// If there is none and the variable `CI` is set.
pub fn adapter() -> Option<Adapter> {
    let best = adapters().map(|mut adapters| adapters.swap_remove(0));
    found_or_skip("wgpu", best.and_then(|best| best.info.obstacle.clone().map_or(Ok(best), Err)))
}

/// Something to call, while no guard is held, in order to lose `backend`'s device.
pub fn device_loss(backend: &Wgpu) -> impl FnOnce() + use<> {
    let device = backend.context.device.clone();
    move || device.destroy()
}

/// `adapter`, with its submissions checked as on Metal and DirectX 12.
pub fn with_receipts(adapter: Adapter) -> Adapter {
    Adapter { hides_loss: true, ..adapter }
}

/// Makes the `n`-th pass or copy, from zero, that `adapter`'s devices encode from now on stop short of its end, with no
/// word from wgpu. Only [receipts](with_receipts) show it.
pub fn cut_pass(adapter: &Adapter, n: usize) {
    adapter.sabotage.passes.set(n);
}

/// Makes the `n`-th use of wgpu, from zero, by `adapter`'s devices from now on fail so.
pub fn fail_call(adapter: &Adapter, n: usize, failure: Failure) {
    *adapter.sabotage.failure.lock() = failure;
    adapter.sabotage.calls.set(n);
}

/// Withdraws what was planted, and tells whether any of it was still to come.
pub fn disarm(adapter: &Adapter) -> bool {
    adapter.sabotage.calls.clear() | adapter.sabotage.passes.clear()
}

/// A failure for [`fail_call`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Failure {
    /// wgpu is out of memory.
    #[default]
    OutOfMemory,
    /// The device is destroyed under the call.
    DeviceLost,
    /// wgpu panics.
    Panic,
}

/// The faults that are planted in an adapter.
#[derive(Debug, Default)]
pub(crate) struct Sabotage {
    passes: Countdown,
    calls: Countdown,
    failure: Mutex<Failure>,
}

impl Sabotage {
    pub(crate) fn drops_pass(&self) -> bool {
        self.passes.tick()
    }

    pub(crate) fn before_calls(&self, device: &wgpu::Device) -> Result<(), Fault> {
        match self.calls.tick().then(|| *self.failure.lock()) {
            None => {}
            Some(Failure::OutOfMemory) => return Err(Fault::OutOfMemory),
            Some(Failure::DeviceLost) => device.destroy(),
            Some(Failure::Panic) => std::panic::resume_unwind(Box::new("as planted")),
        }
        Ok(())
    }
}
