//! An open device as a [`Backend`].

use std::sync::Arc;

use raddle_backend::{
    Backend, Bindings, Capabilities, Command, DeviceInfo, Executable, Execution, Fault, Heap, Memory, Support, Timing,
    Usage,
};
use raddle_gpu::{Features, MemoryPath, Options, Pipelines, Script, Unavailable};
use raddle_ir::{Blob, HomeLayout, Kernel, MatrixUse, TensorType};

use crate::adapter::Adapter;
use crate::cache::PipelineCache;
use crate::context::Context;
use crate::device::Device;
use crate::elements;
use crate::import::{Importer, PAGE_BYTES};
use crate::memory::Heaps;
use crate::pipeline::{Elements, Pipeline};
use crate::queue::Queue;
use crate::transfer::TransferQueue;

/// A Vulkan device, opened from an [`Adapter`].
pub struct Vulkan {
    info: DeviceInfo,
    features: Features,
    elements: Elements,
    pipelines: Pipelines<Pipeline>,
    cache: PipelineCache,
    importer: Importer,
    context: Arc<Context>,
}

impl Vulkan {
    pub(crate) fn open(adapter: &Adapter, options: &Options) -> Result<Self, Unavailable> {
        let (features, limits) = options.resolve(&adapter.info)?;
        let device = Device::new(adapter, features)?;
        let heaps = Arc::new(Heaps::new(&device, &adapter.info, options.memory)?);
        let info = adapter.info.device_info(Capabilities {
            execution: Execution::Queued,
            binding_limit: limits.binding,
            allocation_limit: limits.allocation,
            reads_uploads: true,
            writes_readbacks: options.memory != MemoryPath::Staged,
            stays_mapped: true,
            coherent: heaps.is_coherent(),
            runs_on_host: false,
        });
        let cache = PipelineCache::new(&device, options.cache.as_deref());
        let context = Arc::new(Context { queue: Queue::new(&device, device.hardware.compute)?, heaps, limits, device });
        let (mut features, elements) = (context.device.features.clone(), elements::check(&context, &cache)?);
        // Kernels that were only chosen for a speed that they turn out not to have are left out.
        features.lane_elements &= elements == Elements::InLanes || !adapter.info.features.lane_elements;
        let vulkan = Self {
            info,
            features,
            elements,
            pipelines: Pipelines::default(),
            cache,
            importer: Importer::new(adapter, options),
            context,
        };
        vulkan.context.validated(())?;
        Ok(vulkan)
    }

    /// What its kernels may use.
    pub fn features(&self) -> &Features {
        &self.features
    }
}

// SAFETY: the shaders touch only what they declare; a recording has a barrier at its start, at each `Command::Barrier`
// and, to the host, at its end; and a wait returns only when the work is complete or the device is lost.
unsafe impl Backend for Vulkan {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        raddle_gpu::support(self.features(), kernel)
    }

    fn home_layout(&self, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
        raddle_shaders::home_layout(self.features(), ty, usage).filter(|_| !self.importer.keeps_layout(usage))
    }

    fn pack(&self, ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        raddle_shaders::pack(ty, rows, group);
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        self.context.allocate(bytes, usage)
    }

    fn import(&self, blob: &Blob) -> Option<Box<dyn Memory>> {
        let fits = (blob.len() + 2 * PAGE_BYTES) as u64 <= self.context.limits.allocation;
        Some(Box::new(fits.then(|| self.importer.import(&self.context.heaps, blob))??))
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        Some(self.context.heaps.pool(usage))
    }

    fn transfer_queue(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(TransferQueue::new(&self.info, &self.context)?))
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        let script = Script::new(self.features(), commands)?;
        let compile = |launch: &_| Pipeline::new(&self.cache, launch, self.elements);
        let pipelines = self.pipelines.for_script(&script, compile)?;
        self.context.record(script, pipelines, memory, timing)
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        self.context.wait(value)
    }

    fn is_running(&self, value: u64) -> bool {
        self.context.queue.is_running(value)
    }
}

impl std::fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Vulkan").field(&self.info).finish()
    }
}
