//! An open device as a [`Backend`].

use std::sync::Arc;

use raddle_backend::{
    ALIGNMENT, Backend, Bindings, Capabilities, Command, DeviceInfo, Executable, Execution, Fault, Heap, Memory,
    Support, Timing, Usage,
};
use raddle_gpu::{CacheFolder, Features, MemoryPath, Options, Pipelines, Script, Unavailable};
use raddle_ir::{HomeLayout, Kernel, MatrixUse, TensorType};

use crate::adapter::Adapter;
use crate::context::Context;
use crate::executable::Replay;
use crate::memory::{WgpuMemory, buffer_usages};
use crate::pipeline::{Pipeline, cache_in};
use crate::timeline::Timeline;
use crate::{native, timestamps};

/// A wgpu device, opened from an [`Adapter`].
pub struct Wgpu {
    info: DeviceInfo,
    adapter: wgpu::Adapter,
    features: Features,
    pipelines: Pipelines<Pipeline>,
    cache: Option<CacheFolder>,
    timeline: Arc<Timeline>,
    pub(crate) context: Arc<Context>,
}

impl Wgpu {
    pub(crate) fn open(adapter: &Adapter, options: &Options) -> Result<Self, Unavailable> {
        let (features, limits) = options.resolve(&adapter.info)?;
        let mut extras = timestamps::FEATURES | wgpu::Features::PIPELINE_CACHE;
        let wants_mapping = adapter.info.has_unified_memory() && options.memory != MemoryPath::Staged;
        extras.set(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS, wants_mapping);
        let context = Arc::new(Context::new(adapter, &features, limits, extras)?);
        let is_unified = context.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        let info = adapter.info.device_info(Capabilities {
            execution: Execution::Queued,
            binding_limit: limits.binding,
            allocation_limit: limits.allocation,
            reads_uploads: is_unified,
            writes_readbacks: is_unified,
            stays_mapped: false,
            coherent: true,
            runs_on_host: false,
        });
        let cache = options.cache.as_deref().and_then(|folder| cache_in(&context, folder));
        let timeline = Arc::new(Timeline::new(adapter, &context)?);
        Ok(Self {
            info,
            adapter: adapter.raw.clone(),
            features,
            pipelines: Pipelines::default(),
            cache,
            timeline,
            context,
        })
    }

    /// What its kernels may use.
    pub fn features(&self) -> &Features {
        &self.features
    }
}

// SAFETY: the shaders touch only what they declare; WebGPU orders all commands and submissions; and a wait returns only
// when the work is complete, or the device has failed and none of its memory can be mapped again.
unsafe impl Backend for Wgpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        raddle_gpu::support(&self.features, kernel)
    }

    fn home_layout(&self, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
        raddle_shaders::home_layout(&self.features, ty, usage)
    }

    fn pack(&self, ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        raddle_shaders::pack(ty, rows, group);
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        if bytes > self.context.limits.allocation {
            return Err(Fault::OutOfMemory);
        }
        let usages = buffer_usages(usage, self.context.device.features());
        Ok(Box::new(WgpuMemory::new(&self.context, bytes.max(1).next_multiple_of(ALIGNMENT), usages)?))
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        let pool = |usage| self.context.ledger.pool(usage, &native::heaps(&self.adapter));
        let heap = pool(usage);
        // wgpu does not say in which heap its blocks are. Nearly all are where the weights are.
        let report = self.context.device.generate_allocator_report().filter(|_| heap.id == pool(Usage::Weights).id);
        let slack = report.map_or(0, |report| report.total_reserved_bytes - report.total_allocated_bytes);
        Some(Heap { allocated: heap.allocated + slack, peak: heap.peak + slack, ..heap })
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        let mut script = Script::new(&self.features, commands)?;
        script.unify_access(|region| WgpuMemory::find(&self.context, memory, region.buffer).ok());
        let compile = |launch: &_| Pipeline::new(&self.context, self.cache.as_ref(), launch);
        let pipelines = self.pipelines.for_script(&script, compile)?;
        Ok(Box::new(Replay::new(&self.timeline, script, pipelines, memory, timing)?))
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        self.timeline.wait(value)
    }
}

impl std::fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Wgpu").field(&self.info).finish()
    }
}
