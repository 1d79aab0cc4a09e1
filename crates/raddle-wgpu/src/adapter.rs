//! Listing adapters, and what each offers.

use std::sync::Arc;

use raddle_backend::DeviceKind;
use raddle_gpu::{AdapterInfo, Features, Identity, Limits, MatrixShape, Options, Subgroups, Unavailable};

use crate::backend::Wgpu;
use crate::native;
use crate::testing::Sabotage;

/// The adapters that wgpu finds, of which there is at least one. The one at index `N` is `wgpu:N`.
///
/// Usable devices come first: discrete GPUs, then integrated ones, then software rasterizers. If there is no real GPU
/// among them, [`why_no_gpu`](crate::why_no_gpu) finds the reason.
pub fn adapters() -> Result<Vec<Adapter>, Unavailable> {
    let mut adapters: Vec<Adapter> = native::adapters().into_iter().map(Adapter::new).collect();
    adapters.sort_by_cached_key(|adapter| raddle_gpu::rank(&adapter.info));
    for (index, adapter) in adapters.iter_mut().enumerate() {
        adapter.info.name = format!("wgpu:{index}");
    }
    if adapters.is_empty() { Err(raddle_gpu::diagnose()) } else { Ok(adapters) }
}

/// A device that wgpu reaches through one native API.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    pub(crate) info: AdapterInfo,
    /// wgpu takes failed work for completed work here, so submissions need [receipts](crate::receipt).
    pub(crate) hides_loss: bool,
    pub(crate) sabotage: Arc<Sabotage>,
}

impl Adapter {
    fn new(raw: wgpu::Adapter) -> Self {
        let mut info = describe(&raw);
        native::refine(&raw, &mut info);
        Self { hides_loss: raw.get_info().backend != wgpu::Backend::Vulkan, raw, info, sabotage: Arc::default() }
    }

    /// What it is and what it has, or why it cannot be used.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// Opens it with all that it has, but for what the [environment](Options::from_environment) turns off.
    pub fn open(&self) -> Result<Wgpu, Unavailable> {
        self.open_with(&Options::from_environment(&self.info)?)
    }

    /// Opens it as `options` say.
    pub fn open_with(&self, options: &Options) -> Result<Wgpu, Unavailable> {
        Wgpu::open(self, options)
    }
}

fn describe(adapter: &wgpu::Adapter) -> AdapterInfo {
    let (info, limits, features) = (adapter.get_info(), adapter.limits(), features(adapter));
    AdapterInfo {
        name: String::new(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        api: format!("{:?}", info.backend),
        kind: match info.device_type {
            wgpu::DeviceType::Cpu => DeviceKind::Software,
            wgpu::DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
            _ => DeviceKind::DiscreteGpu,
        },
        identity: match info.device_pci_bus_id {
            address if address.is_empty() => Identity::Product(info.name.clone()),
            address => Identity::Pci(address),
        },
        uuid: None,
        heaps: Vec::new(),
        limits: Limits { binding: limits.max_storage_buffer_binding_size, allocation: limits.max_buffer_size }
            .aligned(),
        obstacle: Unavailable::unless_offered(&info.name, &features, &Features::MINIMAL).err(),
        product: info.name,
        features,
    }
}

fn features(adapter: &wgpu::Adapter) -> Features {
    let (info, limits, offered) = (adapter.get_info(), adapter.limits(), adapter.features());
    let subgroups = Subgroups { min: info.subgroup_min_size, max: info.subgroup_max_size, selectable: false };
    let has_subgroups = offered.contains(wgpu::Features::SUBGROUP) && subgroups.min >= 4 && subgroups.max <= 128;
    let has_matrices =
        has_subgroups && offered.contains(wgpu::Features::SHADER_F16 | wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    let matrices = adapter.cooperative_matrix_properties().into_iter().filter(|kind| {
        has_matrices
            && (kind.ab_type, kind.cr_type) == (wgpu::CooperativeScalarType::F16, wgpu::CooperativeScalarType::F32)
            && !kind.saturating_accumulation
    });
    Features {
        subgroups: has_subgroups.then_some(subgroups),
        f16: offered.contains(wgpu::Features::SHADER_F16),
        // wgpu does not tell. It uses the instruction where the native API has one, which Metal does not.
        int8_dot: info.device_type != wgpu::DeviceType::Cpu && info.backend != wgpu::Backend::Metal,
        matrices: matrices.map(|kind| MatrixShape { m: kind.m_size, n: kind.n_size, k: kind.k_size }).collect(),
        lane_elements: false,
        shared_bytes: limits.max_compute_workgroup_storage_size,
        max_invocations: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x),
        max_workgroups: limits.max_compute_workgroups_per_dimension,
        // One more buffer holds the row counts.
        max_storage_buffers: limits
            .max_storage_buffers_per_shader_stage
            .min(limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1))
            .min(limits.max_bindings_per_bind_group.saturating_sub(1)),
        max_binding_bytes: limits.max_storage_buffer_binding_size,
        compute_units: None,
        long_loops: info.device_type != wgpu::DeviceType::Cpu,
    }
}
