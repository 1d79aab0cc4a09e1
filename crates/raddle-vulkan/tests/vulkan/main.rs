//! The Vulkan backend on whatever driver the machine has.

mod conformance;
mod discovery;
mod faults;
mod import;
mod memory;
mod replay;
mod validation;

use std::error::Error;

use raddle_backend::Device;
use raddle_vulkan::{Adapter, Options};

fn open(adapter: &Adapter, options: &Options) -> Result<Device, Box<dyn Error>> {
    Ok(Device::new(Box::new(adapter.open_with(options)?), None)?)
}
