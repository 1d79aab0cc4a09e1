//! The wgpu backend on whatever driver the machine has.

mod conformance;
mod discovery;
mod faults;
mod memory;

use raddle_backend::Device;
use raddle_wgpu::{Options, testing};

fn open(options: &Options) -> Option<Device> {
    Some(Device::new(Box::new(testing::adapter()?.open_with(options).unwrap()), None).unwrap())
}
