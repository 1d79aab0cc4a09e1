//! What tests need: an adapter, and a way to lose a device.

use raddle_gpu::testing::found_or_skip;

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
