//! Simulated memory, which really hides from each side what the memory model lets it hide.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use raddle_backend::{Capabilities, Charge, Fault, Memory, MemoryKind, Usage};
use raddle_ir::Mode;

use crate::faults::Faults;

/// What fresh memory holds: a NaN, and an index that misses.
const GARBAGE: u32 = u32::MAX;

pub(crate) struct SimMemory {
    kind: MemoryKind,
    stays_mapped: bool,
    device_side: Box<[AtomicU32]>,
    /// The host's cache of non-coherent memory.
    host_side: Option<Box<[AtomicU32]>>,
    pub(crate) is_mapped: Arc<AtomicBool>,
    faults: Faults,
    _charge: Charge,
}

impl SimMemory {
    pub(crate) fn new(bytes: u64, usage: Usage, capabilities: &Capabilities, faults: Faults, charge: Charge) -> Self {
        let kind = match usage {
            _ if capabilities.runs_on_host => MemoryKind::Host,
            Usage::Upload | Usage::Readback if capabilities.coherent => MemoryKind::HostCoherent,
            Usage::Upload | Usage::Readback => MemoryKind::HostNonCoherent,
            Usage::Weights | Usage::State | Usage::Work => MemoryKind::DeviceLocal,
        };
        let words =
            || (0..bytes / 4).map(|_| AtomicU32::new(if usage == Usage::State { 0 } else { GARBAGE })).collect();
        Self {
            kind,
            stays_mapped: kind != MemoryKind::DeviceLocal && capabilities.stays_mapped,
            device_side: words(),
            host_side: (kind == MemoryKind::HostNonCoherent).then(words),
            is_mapped: Arc::default(),
            faults,
            _charge: charge,
        }
    }

    pub(crate) fn device_ptr(&self) -> NonNull<u8> {
        NonNull::from(&*self.device_side).cast()
    }

    fn host_view(&self) -> &[AtomicU32] {
        self.host_side.as_ref().unwrap_or(&self.device_side)
    }

    fn transfer(&self, from: &[AtomicU32], to: &[AtomicU32]) -> Result<u64, Fault> {
        self.faults.check()?;
        for (word, target) in from.iter().map(|word| word.load(Ordering::Relaxed)).zip(to) {
            // Leaving equal words alone lets readers go on while another reader invalidates.
            if target.load(Ordering::Relaxed) != word {
                target.store(word, Ordering::Relaxed);
            }
        }
        Ok(size_of_val(from) as u64)
    }
}

// SAFETY: both sides are initialised words that this value owns, and atomics may be written through shared pointers.
unsafe impl Memory for SimMemory {
    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.stays_mapped.then(|| NonNull::from(self.host_view()).cast())
    }

    unsafe fn map(&self, _mode: Mode) -> Result<NonNull<u8>, Fault> {
        self.faults.check()?;
        if self.kind == MemoryKind::DeviceLocal || self.is_mapped.swap(true, Ordering::AcqRel) {
            return Err(Fault::Invalid("this memory is device-local or mapped already".to_owned()));
        }
        Ok(NonNull::from(self.host_view()).cast())
    }

    unsafe fn unmap(&self) {
        self.is_mapped.store(false, Ordering::Release);
    }

    fn flush(&self) -> Result<u64, Fault> {
        self.transfer(self.host_view(), &self.device_side)
    }

    fn invalidate(&self) -> Result<u64, Fault> {
        self.transfer(&self.device_side, self.host_view())
    }
}
