//! An open device as a [`Backend`].

use std::sync::Arc;

use raddle_backend::{
    ALIGNMENT, Backend, Bindings, Capabilities, Command, DeviceInfo, Executable, Execution, Fault, Memory, Support,
    Timing, Usage,
};
use raddle_gpu::{Features, Limits, Options, Pipelines, Script, Unavailable};
use raddle_ir::{HomeLayout, Kernel, MatrixUse, TensorType};

use crate::adapter::Adapter;
use crate::cache::PipelineCache;
use crate::device::Device;
use crate::executable::Recording;
use crate::memory::Heaps;
use crate::pipeline::Pipeline;
use crate::queue::Queue;

/// A Vulkan device, opened from an [`Adapter`].
pub struct Vulkan {
    info: DeviceInfo,
    pipelines: Pipelines<Pipeline>,
    cache: PipelineCache,
    context: Arc<Context>,
}

/// What a backend shares with its executables.
pub(crate) struct Context {
    pub(crate) queue: Queue,
    pub(crate) heaps: Heaps,
    pub(crate) limits: Limits,
    pub(crate) device: Arc<Device>,
}

impl Vulkan {
    pub(crate) fn open(adapter: &Adapter, options: &Options) -> Result<Self, Unavailable> {
        let (features, limits) = options.resolve(&adapter.info)?;
        let device = Device::new(adapter, features)?;
        let heaps = Heaps::new(&device, &adapter.info, options.memory)?;
        let info = adapter.info.device_info(Capabilities {
            execution: Execution::Queued,
            binding_limit: limits.binding,
            allocation_limit: limits.allocation,
            reads_uploads: true,
            writes_readbacks: heaps.is_unified(),
            stays_mapped: true,
            coherent: heaps.is_coherent(),
            runs_on_host: false,
        });
        let cache = PipelineCache::new(&device, options.cache.as_deref())?;
        let context = Arc::new(Context { queue: Queue::new(&device)?, heaps, limits, device });
        let vulkan = Self { info, pipelines: Pipelines::default(), cache, context };
        vulkan.validated(())?;
        Ok(vulkan)
    }

    /// What its kernels may use.
    pub fn features(&self) -> &Features {
        &self.context.device.features
    }

    /// `result`, unless the validation layer has objected to anything so far.
    fn validated<T>(&self, result: T) -> Result<T, Fault> {
        self.context.device.instance.log.check().map(|()| result)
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
        raddle_shaders::home_layout(self.features(), ty, usage)
    }

    fn pack(&self, ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        raddle_shaders::pack(ty, rows, group);
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        let Context { queue, heaps, limits, .. } = &*self.context;
        if bytes > limits.allocation {
            return Err(Fault::OutOfMemory);
        }
        let memory = heaps.allocate(bytes.max(1).next_multiple_of(ALIGNMENT), usage)?;
        if usage == Usage::State {
            // SAFETY: an allocation is aligned and not empty, and this one outlives the job.
            queue.run_now(|recorder| unsafe { recorder.zero(memory.slice()) })?;
        }
        self.validated(Box::new(memory) as _)
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        let script = Script::new(self.features(), commands)?;
        let compile = |launch: &_| Pipeline::new(&self.cache.raw, launch);
        let pipelines = self.pipelines.for_script(&script, compile, || self.cache.save())?;
        self.validated(Box::new(Recording::new(&self.context, script, pipelines, memory, timing)?) as _)
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        self.validated(self.context.queue.wait(value)?)
    }
}

impl std::fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Vulkan").field(&self.info).finish()
    }
}
