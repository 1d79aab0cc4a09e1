//! Facts about a device as one API sees it.

use std::fmt;

use raddle_backend::{ALIGNMENT, Capabilities, DeviceInfo, DeviceKind};
use raddle_shaders::Features;

use crate::diagnosis::Unavailable;

/// A device as one API sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterInfo {
    /// What users call it: `vulkan:0`, `wgpu:1`.
    pub name: String,
    /// The product.
    pub product: String,
    /// The driver and its version.
    pub driver: String,
    /// The native API and, if known, its version: `Vulkan 1.3`, `Metal`.
    pub api: String,
    /// What sort of hardware it is. [`DeviceKind::Software`] marks a rasterizer that runs on the processor.
    pub kind: DeviceKind,
    /// Equal for all adapters of one physical device, whatever their API or driver.
    pub identity: Identity,
    /// The device's UUID, where the API tells.
    pub uuid: Option<[u8; 16]>,
    /// Its pools of memory, where the API tells.
    pub heaps: Vec<Heap>,
    /// What it offers to kernels.
    pub features: Features,
    /// How large its buffers may be.
    pub limits: Limits,
    /// Why it cannot be opened, if it cannot.
    pub obstacle: Option<Unavailable>,
}

impl AdapterInfo {
    /// Whether the device and the host use the same memory.
    pub fn has_unified_memory(&self) -> bool {
        self.kind != DeviceKind::DiscreteGpu
    }

    /// The largest pool from which its buffers come. With unified memory that may be the host's.
    pub fn main_heap(&self) -> Option<&Heap> {
        let heaps = self.heaps.iter().filter(|heap| heap.kind == HeapKind::Device || self.has_unified_memory());
        heaps.max_by_key(|heap| heap.bytes)
    }

    /// The room for its buffers. An integrated GPU's own pool may be a small carve-out, from which they spill.
    fn memory_bytes(&self) -> Option<u64> {
        let room = |heap: &Heap| heap.budget.unwrap_or(heap.bytes);
        if self.has_unified_memory() {
            self.heaps.iter().map(room).reduce(u64::saturating_add)
        } else {
            self.main_heap().map(room)
        }
    }

    /// What a backend that has opened this adapter says about itself.
    pub fn device_info(&self, capabilities: Capabilities) -> DeviceInfo {
        DeviceInfo {
            name: self.name.clone(),
            description: format!("{} ({}, {})", self.product, self.driver, self.api),
            kind: self.kind,
            memory_bytes: self.memory_bytes(),
            capabilities,
        }
    }
}

/// The key by which adapters are listed: usable ones first, and among those discrete, integrated, then software.
pub fn rank(adapter: &AdapterInfo) -> impl Ord + use<> {
    let kind = match adapter.kind {
        DeviceKind::DiscreteGpu => 0,
        DeviceKind::IntegratedGpu => 1,
        DeviceKind::Software | DeviceKind::Cpu => 2,
    };
    // The order in which a loader enumerates depends on the desktop session, so it decides as little as possible.
    (adapter.obstacle.is_some(), kind, adapter.identity.clone(), adapter.api.clone(), adapter.driver.clone())
}

/// What tells physical devices apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Identity {
    /// Its address on the PCI bus, as `0000:01:00.0`.
    Pci(String),
    /// The product name of a device that is on no such bus, and so is the only one of its kind in the machine.
    Product(String),
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => write!(f, "PCI {address}"),
            Self::Product(product) => f.write_str(product),
        }
    }
}

/// A pool of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heap {
    /// Whose it is.
    pub kind: HeapKind,
    /// Its size.
    pub bytes: u64,
    /// How much of it this process could still allocate when it was described, if the driver tells.
    pub budget: Option<u64>,
}

/// Whose a pool of memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapKind {
    /// The device reaches it at full speed. With unified memory it is still a part of the host's RAM.
    Device,
    /// It is the host's RAM, which the device reaches more slowly.
    Host,
}

/// How large buffers may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most bytes in one binding.
    pub binding: u64,
    /// The most bytes in one buffer.
    pub allocation: u64,
}

impl Limits {
    /// WebGPU's defaults.
    pub const MINIMAL: Self = Self { binding: 128 << 20, allocation: 256 << 20 };

    /// The largest limits within these that are multiples of [`ALIGNMENT`] and in which a binding fits a buffer.
    #[must_use]
    pub fn aligned(self) -> Self {
        let allocation = self.allocation / ALIGNMENT * ALIGNMENT;
        Self { binding: (self.binding / ALIGNMENT * ALIGNMENT).min(allocation), allocation }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn adapter(kind: DeviceKind) -> AdapterInfo {
        let heap = |kind, bytes| Heap { kind, bytes, budget: Some(bytes / 2) };
        AdapterInfo {
            name: String::new(),
            product: String::new(),
            driver: String::new(),
            api: String::new(),
            kind,
            identity: Identity::Product(String::new()),
            uuid: None,
            heaps: vec![heap(HeapKind::Device, 512), heap(HeapKind::Host, 8192), heap(HeapKind::Device, 256)],
            features: Features::MINIMAL,
            limits: Limits::MINIMAL,
            obstacle: None,
        }
    }

    #[test]
    fn only_an_integrated_gpu_counts_the_hosts_pool() {
        let sizes = |adapter: AdapterInfo| (adapter.main_heap().unwrap().bytes, adapter.memory_bytes().unwrap());
        assert_eq!(sizes(adapter(DeviceKind::DiscreteGpu)), (512, 256));
        assert_eq!(sizes(adapter(DeviceKind::IntegratedGpu)), (8192, 4480));
    }
}
