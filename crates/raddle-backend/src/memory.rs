//! Memory as a backend provides it.

use std::any::Any;
use std::ptr::NonNull;

use raddle_ir::Mode;

use crate::error::Fault;

/// Every region starts at a multiple of this within its buffer, and every allocation is a multiple of it, so a
/// binding may be rounded up to it. It is the most that Vulkan and WebGPU allow a device to ask for.
pub const ALIGNMENT: u64 = 256;

/// What a buffer is for. The backend chooses the [`MemoryKind`] from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    /// Written once, then read by kernels. If the host can map it, weights are packed straight into it.
    Weights,
    /// Read and written by kernels over many runs. **It must start as zeros.**
    State,
    /// Read and written by kernels within a run.
    Work,
    /// Written by the host and read by the device. The host must be able to map it.
    Upload,
    /// Written by the device and read by the host. The host must be able to map it, and should read it at full speed.
    Readback,
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    /// Only the device can reach it.
    DeviceLocal,
    /// The host can map it, and each side sees the other's writes once they are ordered.
    HostCoherent,
    /// The host can map it, but must flush what it wrote and invalidate before it reads.
    HostNonCoherent,
    /// The process's ordinary memory.
    Host,
}

/// Where memory is physically, so that the sanitizer sees two handles on the same bytes as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// Zero for the process's address space; otherwise any number unique to the underlying allocation.
    pub space: u64,
    /// The first byte's place in that space.
    pub offset: u64,
}

/// One allocation. Dropping it frees it; it keeps alive whatever it needs for that.
///
/// # Safety
/// A pointer from [`host_ptr`](Self::host_ptr) or [`map`](Self::map) must be aligned to 4 and valid for the whole
/// allocation, whose bytes may be anything but must not be uninitialised. No two live allocations may overlap,
/// unless both are over read-only blobs.
pub unsafe trait Memory: Any + Send + Sync {
    /// Where it lives.
    fn kind(&self) -> MemoryKind;

    /// Its address, if the host has it mapped for as long as it lives.
    fn host_ptr(&self) -> Option<NonNull<u8>>;

    /// Maps all of it for the host. Only memory that is mappable but has no [`host_ptr`](Self::host_ptr) needs this.
    ///
    /// # Safety
    /// It is not mapped, and no submitted work uses it until [`unmap`](Self::unmap).
    unsafe fn map(&self, _mode: Mode) -> Result<NonNull<u8>, Fault> {
        Err(Fault::Invalid("the host cannot map this memory".to_owned()))
    }

    /// Undoes [`map`](Self::map).
    ///
    /// # Safety
    /// It is mapped, and the pointer is not used again.
    unsafe fn unmap(&self) {}

    /// Makes the host's writes visible to the device, and gives the number of bytes, from the start, for which it
    /// really did so. Called only on [`MemoryKind::HostNonCoherent`].
    fn flush(&self) -> Result<u64, Fault> {
        Ok(0)
    }

    /// Makes the device's writes visible to the host; otherwise like [`flush`](Self::flush).
    fn invalidate(&self) -> Result<u64, Fault> {
        Ok(0)
    }

    /// Where it is physically. A backend that carves buffers from larger allocations should say so here.
    fn address(&self) -> Address {
        match self.host_ptr() {
            Some(ptr) => Address { space: 0, offset: ptr.expose_provenance().get() as u64 },
            None => Address { space: std::ptr::from_ref(self).addr() as u64, offset: 0 },
        }
    }
}
