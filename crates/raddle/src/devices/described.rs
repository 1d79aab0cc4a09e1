//! A GPU that is only described. It answers the planner as a real one would, and holds nothing.

use raddle_backend::{
    Backend, Bindings, Capabilities, Command, DeviceInfo, DeviceKind, Executable, Execution, Fault, Heap, Memory,
    Support, Tally, Timing, Usage,
};
use raddle_gpu::{Features, Limits, MatrixShape, Subgroups};
use raddle_ir::{HomeLayout, Kernel, MatrixUse, TensorType};

use super::description::{Gpu, Kind};
use super::selection::{Api, DeviceName};

/// What drivers of real GPUs allow at least.
const BINDING_LIMIT: u64 = 2 << 30;

#[derive(Clone)]
struct Described {
    info: DeviceInfo,
    /// `None` for a transfer queue.
    features: Option<Features>,
}

pub(super) fn described(gpu: &Gpu) -> Result<Box<dyn Backend>, String> {
    let binding = gpu.binding_limit.map_or(BINDING_LIMIT, |limit| limit.0);
    let limits = Limits { binding, allocation: binding.max(BINDING_LIMIT) }.aligned();
    let is_vulkan = matches!(gpu.name, DeviceName::Gpu(Api::Vulkan, _));
    let info = DeviceInfo {
        name: gpu.name.to_string(),
        description: gpu.product.clone().unwrap_or_default(),
        kind: match gpu.kind {
            Kind::Discrete => DeviceKind::DiscreteGpu,
            Kind::Integrated => DeviceKind::IntegratedGpu,
            Kind::Software => DeviceKind::Software,
        },
        memory_bytes: gpu.available.map(|bytes| bytes.0),
        capabilities: Capabilities {
            execution: Execution::Queued,
            binding_limit: limits.binding,
            allocation_limit: limits.allocation,
            reads_uploads: is_vulkan || gpu.kind != Kind::Discrete,
            writes_readbacks: is_vulkan || gpu.kind != Kind::Discrete,
            stays_mapped: is_vulkan,
            coherent: true,
            runs_on_host: false,
        },
    };
    // Features change only how much scratch the kernels ask for.
    let features = Features {
        subgroups: Some(Subgroups { min: 32, max: 32, selectable: false }),
        f16: true,
        int8_dot: true,
        matrices: Vec::from_iter((gpu.kind == Kind::Discrete).then_some(MatrixShape { m: 16, n: 16, k: 16 })),
        shared_bytes: 48 << 10,
        max_invocations: 1024,
        max_storage_buffers: 32,
        ..Features::MINIMAL
    };
    Ok(Box::new(Described { info, features: Some(features) }))
}

fn refusal<T>() -> Result<T, Fault> {
    Err(Fault::Invalid("it is only described, and cannot run anything".to_owned()))
}

// SAFETY: it gives out no memory and no executable.
unsafe impl Backend for Described {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        raddle_gpu::support(self.features.as_ref()?, kernel)
    }

    fn home_layout(&self, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
        raddle_shaders::home_layout(self.features.as_ref()?, ty, usage)
    }

    fn heap(&self, usage: Usage) -> Option<Heap> {
        let (name, is_discrete) = (&self.info.name, self.info.kind == DeviceKind::DiscreteGpu);
        Some(if is_discrete && matches!(usage, Usage::Upload | Usage::Readback) {
            Heap { is_host_memory: true, ..Tally::default().heap(format!("{name}, host side"), None) }
        } else {
            Heap { is_host_memory: !is_discrete, ..Tally::default().heap(name.clone(), self.info.memory_bytes) }
        })
    }

    fn transfer_queue(&self) -> Option<Box<dyn Backend>> {
        let queue = Self { info: self.info.for_transfer_queue(), features: None };
        (self.info.kind == DeviceKind::DiscreteGpu).then(|| Box::new(queue) as _)
    }

    fn allocate(&self, _bytes: u64, _usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        refusal()
    }

    fn compile(&self, _: &[Command], _: Bindings<'_>, _: Timing) -> Result<Box<dyn Executable>, Fault> {
        refusal()
    }
}
