//! The Vulkan backend on whatever driver the machine has.

mod discovery;
mod faults;
mod memory;
mod relay;
mod validation;
