//! Using weights where they lie in the host's memory, through `VK_EXT_external_memory_host`.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;

use ash::{ext, vk};
use raddle_backend::{Fault, Memory, MemoryKind, Usage};
use raddle_gpu::{BINDING_GRANULE, Features, Imports, MemoryPath, Options};
use raddle_ir::{Blob, BlobSource, MatrixUse};

use crate::adapter::Adapter;
use crate::device::Device;
use crate::memory::{Heaps, VulkanMemory};
use crate::queue::Queue;

pub(crate) const HOST_PAGES: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// The smallest page of any system, so a range that is rounded out to it stays within mapped pages.
pub(crate) const PAGE_BYTES: usize = 4096;

/// Each import takes one of the driver's allocations, which a norm's weights are not worth.
const SMALLEST_BYTES: usize = 64 << 10;

/// Decides what a device imports.
pub(crate) struct Importer {
    wanted: Imports,
    /// The adapter, if it may import at all.
    adapter: Option<Adapter>,
    is_trusted: OnceLock<bool>,
}

impl Importer {
    pub(crate) fn new(adapter: &Adapter, options: &Options) -> Self {
        let may_import =
            adapter.hardware.can_import && options.memory != MemoryPath::Staged && options.imports != Imports::Nothing;
        Self { wanted: options.imports, adapter: may_import.then(|| adapter.clone()), is_trusted: OnceLock::new() }
    }

    /// Whether a weight that is used so keeps its file's layout.
    pub(crate) fn keeps_layout(&self, usage: MatrixUse) -> bool {
        self.wanted == Imports::All || (self.adapter.is_some() && usage == MatrixUse::Table)
    }

    pub(crate) fn import(&self, heaps: &Heaps, blob: &Blob) -> Option<VulkanMemory> {
        let adapter = self.adapter.as_ref().filter(|_| blob.len() >= SMALLEST_BYTES && !blob.is_derived())?;
        self.is_trusted.get_or_init(|| reads_imports(adapter) == Ok(true)).then(|| heaps.import(blob))?
    }
}

/// Whether the device can read imported pages that are read-only, as those of a weight file are. Vulkan has no way to
/// say so to the driver, which may take them, and fail only when it pins them for writing at their first use. So this
/// tries on a logical device of its own, whose loss does no harm.
fn reads_imports(adapter: &Adapter) -> Result<bool, Fault> {
    let device = Device::new(adapter, Features::MINIMAL)?;
    let heaps = Heaps::new(&device, &adapter.info, MemoryPath::Native)?;
    let Some(source) = heaps.import(&Blob::new(&SAMPLE)) else { return Ok(false) };
    let target = heaps.allocate(PAGE_BYTES as u64, Usage::Readback)?;
    let queue = Queue::new(&device, device.hardware.compute)?;
    // SAFETY: both are allocations of a page, and outlive the job.
    queue.run_now(|recorder| unsafe { recorder.copy(source.slice(), target.slice(), PAGE_BYTES as u64) })?;
    if target.kind() == MemoryKind::HostNonCoherent {
        target.invalidate()?;
    }
    // SAFETY: the page is mapped, and the copy is complete.
    Ok(target.host_ptr().is_some_and(|copy| unsafe { copy.cast::<[u8; PAGE_BYTES]>().as_ref() } == &SAMPLE.0))
}

/// A page of the program's own file, which is mapped read-only.
static SAMPLE: Page = Page([0xa5; _]);

#[repr(align(4096))]
struct Page([u8; PAGE_BYTES]);

impl BlobSource for &'static Page {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The whole pages that a blob touches.
pub(crate) struct HostPages {
    pub(crate) start: NonNull<u8>,
    pub(crate) bytes: u64,
    /// What bindings of the blob reach.
    pub(crate) used: Range<u64>,
    /// The types that they can be imported as, as a set of bits.
    pub(crate) memory_types: u32,
    pub(crate) blob: Blob,
}

impl HostPages {
    /// `None` if the blob is not aligned for a binding, or the driver does not take its pages. `device` can import.
    pub(crate) fn around(device: &Device, blob: &Blob) -> Option<Self> {
        let first = blob.bytes().as_ptr().cast_mut();
        let skipped = first.addr() % PAGE_BYTES;
        let start = NonNull::new(first.wrapping_sub(skipped))?;
        let used = skipped as u64..((skipped + blob.len()) as u64).next_multiple_of(BINDING_GRANULE);
        let alignment = device.hardware.properties.limits.min_storage_buffer_offset_alignment.max(BINDING_GRANULE);
        used.start.is_multiple_of(alignment).then_some(())?;
        let api = ext::external_memory_host::Device::new(&device.instance.raw, &device.raw);
        let mut found = vk::MemoryHostPointerPropertiesEXT::default();
        // SAFETY: the extension is enabled, and the address is that of a mapped page.
        let ask = |raw: &ash::Device| unsafe {
            (api.fp().get_memory_host_pointer_properties_ext)(
                raw.handle(),
                HOST_PAGES,
                start.as_ptr().cast(),
                &mut found,
            )
            .result()
        };
        device.call("vkGetMemoryHostPointerPropertiesEXT", ask).ok()?;
        let bytes = used.end.next_multiple_of(PAGE_BYTES as u64);
        Some(Self { start, bytes, used, memory_types: found.memory_type_bits, blob: blob.clone() })
    }
}
