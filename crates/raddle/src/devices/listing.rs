//! What devices the machine has.

use raddle_backend::DeviceKind;

use super::{gpu, open_cpu};
use crate::error::Result;
use crate::memory::HostRoom;

/// The machine's devices.
#[derive(Clone, Debug)]
pub struct Listing {
    /// The CPU, then each GPU once, the best first.
    pub devices: Vec<PhysicalDevice>,
    /// Why no real GPU can be used, and what to do, if none can.
    pub no_gpu: Option<String>,
}

/// One piece of hardware, or one software rasterizer.
#[derive(Clone, Debug)]
pub struct PhysicalDevice {
    /// What it is.
    pub product: String,
    /// Its sort.
    pub kind: DeviceKind,
    /// Its memory, as far as any API tells.
    pub pools: Vec<Pool>,
    /// The ways to reach it.
    pub access: Vec<Access>,
}

/// A pool of memory.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// Whether it is a part of the host's RAM.
    pub is_host: bool,
    /// Its size.
    pub bytes: u64,
    /// How much this process could allocate there now, if the driver tells.
    pub budget: Option<u64>,
}

/// One way to reach a device.
#[derive(Clone, Debug)]
pub struct Access {
    /// Its [`DeviceName`](super::DeviceName).
    pub name: String,
    /// The driver and API.
    pub driver: String,
    /// What it offers that matters to speed or size.
    pub features: Vec<String>,
    /// Why it cannot be used, if it cannot.
    pub obstacle: Option<String>,
}

/// Asks every backend for its devices. It opens no GPU.
pub fn list() -> Result<Listing> {
    let cpu = open_cpu(None)?.info().clone();
    let access = vec![Access { name: cpu.name, driver: "built in".to_owned(), features: Vec::new(), obstacle: None }];
    let pools = Vec::from_iter(cpu.memory_bytes.map(|bytes| Pool {
        is_host: true,
        bytes,
        budget: Some(HostRoom::now().available),
    }));
    let (mut devices, no_gpu) = gpu::survey();
    devices.insert(0, PhysicalDevice { product: cpu.description, kind: cpu.kind, pools, access });
    Ok(Listing { devices, no_gpu })
}
