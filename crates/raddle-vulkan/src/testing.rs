//! What tests need: an adapter, and ways to plant the faults that checkers must find.
//!
//! Each call of [`adapter`] makes a new Vulkan instance, so what is planted there affects no other test.

use std::sync::atomic::{AtomicI32, Ordering};

use ash::prelude::VkResult;
use ash::vk;
use raddle_gpu::Unavailable;
use raddle_gpu::testing::{Countdown, found_or_skip};

use crate::adapter::{Adapter, list};
use crate::validation::{self, Validation};

/// The best adapter, which may be a software rasterizer. Without one it says what is skipped, and gives `None`.
///
/// # Panics
/// If there is none and the variable `CI` is set.
pub fn adapter() -> Option<Adapter> {
    found_or_skip("Vulkan", best(Validation::from_environment()))
}

/// As [`adapter`], with the validation layer off whatever the environment says, for hazards that are planted for others
/// to find.
pub fn unvalidated_adapter() -> Option<Adapter> {
    found_or_skip("Vulkan", best(Validation::Off))
}

/// As [`adapter`], with the validation layer on whatever the environment says, and skipping if the layer is missing.
pub fn validated_adapter() -> Option<Adapter> {
    let found = best(Validation::On).map_err(|why| match why {
        Unavailable::Failed(fault) if fault == validation::missing_layer() => Unavailable::MissingFeature {
            product: "this system".to_owned(),
            feature: "the Khronos validation layer (Debian's vulkan-validationlayers)".to_owned(),
        },
        other => other,
    });
    found_or_skip("Vulkan's validation layer", found)
}

fn best(validation: Validation) -> Result<Adapter, Unavailable> {
    let adapter = list(validation)?.swap_remove(0);
    adapter.info.obstacle.clone().map_or(Ok(adapter), Err)
}

/// `adapter` with a transfer queue: if it has only one queue, that one takes both parts.
pub fn with_transfer_queue(mut adapter: Adapter) -> Adapter {
    adapter.hardware.transfer.get_or_insert(adapter.hardware.compute);
    adapter
}

/// Takes what the validation layer has said about `adapter`'s devices, which then no longer fails any call.
pub fn take_validation_messages(adapter: &Adapter) -> Vec<String> {
    adapter.instance.log.take()
}

/// Makes `adapter`'s devices leave out the `n`-th barrier, from zero, that they record from now on. Those at the start
/// and the end of each program count; those within a dispatch do not.
///
/// # Safety
/// The program that loses its barrier races with itself, and its results may be anything.
pub unsafe fn drop_barrier(adapter: &Adapter, n: usize) {
    adapter.instance.sabotage.barriers.set(n);
}

/// Makes the `n`-th call, from zero, that `adapter` and its devices make to the driver from now on fail with `error`.
/// Waits are spared, since the work would go on.
pub fn fail_call(adapter: &Adapter, n: usize, error: DriverError) {
    let code = match error {
        DriverError::OutOfMemory => vk::Result::ERROR_OUT_OF_DEVICE_MEMORY,
        DriverError::DeviceLost => vk::Result::ERROR_DEVICE_LOST,
        DriverError::Unknown => vk::Result::ERROR_UNKNOWN,
    };
    adapter.instance.sabotage.error.store(code.as_raw(), Ordering::Relaxed);
    adapter.instance.sabotage.calls.set(n);
}

/// Withdraws what was planted, and tells whether any of it was still to come.
pub fn disarm(adapter: &Adapter) -> bool {
    let Sabotage { barriers, calls, .. } = &adapter.instance.sabotage;
    barriers.clear() | calls.clear()
}

/// An error for [`fail_call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverError {
    /// `VK_ERROR_OUT_OF_DEVICE_MEMORY`.
    OutOfMemory,
    /// `VK_ERROR_DEVICE_LOST`.
    DeviceLost,
    /// `VK_ERROR_UNKNOWN`.
    Unknown,
}

/// The faults that are planted in an instance.
#[derive(Default)]
pub(crate) struct Sabotage {
    barriers: Countdown,
    calls: Countdown,
    error: AtomicI32,
}

impl Sabotage {
    pub(crate) fn drops_barrier(&self) -> bool {
        self.barriers.tick()
    }

    pub(crate) fn before_call(&self) -> VkResult<()> {
        if self.calls.tick() { Err(vk::Result::from_raw(self.error.load(Ordering::Relaxed))) } else { Ok(()) }
    }
}
