//! Stands in for the GPU backends in a build without them.

use raddle_backend::Backend;

use super::description::Gpu;
use super::listing::PhysicalDevice;
use super::selection::DeviceName;

const REASON: &str = "this build has no GPU backend: build with the feature vulkan or wgpu";

pub(super) fn described(_gpu: &Gpu) -> Result<Box<dyn Backend>, String> {
    open_best()
}

pub(super) fn open_others(_best: DeviceName) -> Vec<Box<dyn Backend>> {
    Vec::new()
}

pub(super) fn open(_name: DeviceName) -> Result<Box<dyn Backend>, String> {
    open_best()
}

pub(super) fn open_best() -> Result<Box<dyn Backend>, String> {
    Err(REASON.to_owned())
}

pub(super) fn survey() -> (Vec<PhysicalDevice>, Option<String>) {
    (Vec::new(), Some(REASON.to_owned()))
}
