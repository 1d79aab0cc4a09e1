//! Asking a physical device what it has.

use std::ffi::{CStr, FromBytesUntilNulError};

use ash::{Entry, amd, ext, khr, nv, vk};
use raddle_backend::{DeviceKind, Fault};
use raddle_gpu::{AdapterInfo, Features, Identity, Limits, MatrixShape, Subgroups, Unavailable};

use crate::allocator::BUFFER_USAGE;
use crate::import::{HOST_PAGES, PAGE_BYTES};
use crate::instance::{NEWEST_VERSION, OLDEST_VERSION, fault, lists};
use crate::queue::QueuePlace;

/// What opening a device needs to know, beyond its public facts.
#[derive(Clone, Default)]
pub(crate) struct Hardware {
    pub(crate) raw: vk::PhysicalDevice,
    pub(crate) properties: vk::PhysicalDeviceProperties,
    pub(crate) memory: vk::PhysicalDeviceMemoryProperties,
    pub(crate) extensions: Vec<vk::ExtensionProperties>,
    pub(crate) compute: QueuePlace,
    pub(crate) transfer: Option<QueuePlace>,
    /// The host can read the counter behind timestamps.
    pub(crate) has_readable_clock: bool,
    /// SPIR-V's dot products exist, whether or not they are fast.
    pub(crate) has_dot_products: bool,
    /// Subgroup operations work on `f16`.
    pub(crate) has_f16_subgroups: bool,
    /// Its memory is the host's, whole pages of which can back a buffer.
    pub(crate) can_import: bool,
}

impl Hardware {
    pub(crate) fn offers(&self, extension: &CStr) -> bool {
        lists(&self.extensions, extension)
    }

    /// The queues to open.
    pub(crate) fn queues(&self) -> impl Iterator<Item = QueuePlace> {
        std::iter::once(self.compute).chain(self.transfer.filter(|place| *place != self.compute))
    }

    /// The families of those queues, each once.
    pub(crate) fn queue_families(&self) -> Vec<u32> {
        self.queues().filter(|place| place.index == 0).map(|place| place.family).collect()
    }

    /// Whether the device has an extension that became part of Vulkan 1.3.
    fn offers_promoted(&self, extension: &CStr) -> bool {
        self.properties.api_version >= NEWEST_VERSION || self.offers(extension)
    }
}

/// Describes a device of an instance that another library has made, unless the loader is too old or the driver fails.
///
/// # Safety
/// `instance` comes from `entry`, is alive, and asked for Vulkan 1.3 if the loader has it. `device` is one of its own.
pub unsafe fn describe(entry: &Entry, instance: &ash::Instance, device: vk::PhysicalDevice) -> Option<AdapterInfo> {
    // SAFETY: it has no preconditions.
    unsafe { entry.try_enumerate_instance_version() }.ok()?.filter(|&version| version >= OLDEST_VERSION)?;
    // SAFETY: the caller's promise.
    unsafe { survey(entry, instance, device) }.ok().map(|(info, _)| info)
}

/// Describes a device. The name that users call it by is left empty.
///
/// # Safety
/// As for [`describe`], and the loader has Vulkan 1.2.
pub(crate) unsafe fn survey(
    entry: &Entry,
    instance: &ash::Instance,
    raw: vk::PhysicalDevice,
) -> Result<(AdapterInfo, Hardware), Fault> {
    // SAFETY: the device is this instance's, here and below.
    let (properties, memory, families) = unsafe {
        (
            instance.get_physical_device_properties(raw),
            instance.get_physical_device_memory_properties(raw),
            instance.get_physical_device_queue_family_properties(raw),
        )
    };
    // SAFETY: as above.
    let extensions = unsafe { instance.enumerate_device_extension_properties(raw) };
    let extensions = extensions.map_err(fault("vkEnumerateDeviceExtensionProperties"))?;
    let compute = QueuePlace::for_compute(&families);
    let transfer = compute.and_then(|compute| compute.for_transfer(&families));
    let mut hardware = Hardware { raw, properties, memory, extensions, transfer, ..Hardware::default() };
    hardware.compute = compute.unwrap_or_default();

    let (version, product) = (properties.api_version, text(properties.device_name_as_c_str()));
    let lacks = |feature: &str| Unavailable::MissingFeature { product: product.clone(), feature: feature.to_owned() };
    let mut info = AdapterInfo {
        name: String::new(),
        product: product.clone(),
        driver: format!("driver {:#x}", properties.driver_version),
        api: format!("Vulkan {}.{}", vk::api_version_major(version), vk::api_version_minor(version)),
        kind: match properties.device_type {
            vk::PhysicalDeviceType::CPU => DeviceKind::Software,
            vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceKind::IntegratedGpu,
            _ => DeviceKind::DiscreteGpu,
        },
        identity: Identity::Product(product.clone()),
        uuid: None,
        heaps: Vec::new(),
        features: Features::MINIMAL,
        limits: Limits::MINIMAL,
        obstacle: None,
    };
    if version < OLDEST_VERSION {
        info.obstacle = Some(lacks("Vulkan 1.2"));
        return Ok((info, hardware));
    }
    let query = Query { entry, instance, hardware: &hardware };
    query.identify(&mut info);
    // SAFETY: it is being surveyed through this instance.
    info.heaps = unsafe { hardware.heaps(instance) };
    info.limits = query.limits(&info);
    info.features = query.features()?;
    let core: vk::PhysicalDeviceVulkan12Features<'_> = query.feature_set();
    info.obstacle = if compute.is_none() {
        Some(lacks("a compute queue"))
    } else if core.timeline_semaphore == vk::FALSE {
        Some(lacks("timeline semaphores"))
    } else {
        Unavailable::unless_offered(&product, &info.features, &Features::MINIMAL).err()
    };
    (hardware.has_readable_clock, hardware.has_dot_products, hardware.can_import) =
        (query.has_readable_clock()?, query.has_dot_products(), info.has_unified_memory() && query.can_import());
    hardware.has_f16_subgroups = core.shader_subgroup_extended_types == vk::TRUE;
    Ok((info, hardware))
}

/// Questions to a device that has Vulkan 1.2.
struct Query<'a> {
    entry: &'a Entry,
    instance: &'a ash::Instance,
    hardware: &'a Hardware,
}

impl Query<'_> {
    /// One structure of properties, which the device's version or extensions must define.
    fn property_set<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut set = T::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut set);
        // SAFETY: the device is this instance's, and the chain is well formed.
        unsafe { self.instance.get_physical_device_properties2(self.hardware.raw, &mut chain) };
        set
    }

    /// One structure of features, which the device's version or extensions must define.
    fn feature_set<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self) -> T {
        let mut set = T::default();
        let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut set);
        // SAFETY: the device is this instance's, and the chain is well formed.
        unsafe { self.instance.get_physical_device_features2(self.hardware.raw, &mut chain) };
        set
    }

    fn identify(&self, info: &mut AdapterInfo) {
        let driver: vk::PhysicalDeviceDriverProperties<'_> = self.property_set();
        info.driver = format!("{} {}", text(driver.driver_name_as_c_str()), text(driver.driver_info_as_c_str()));
        info.uuid = Some(self.property_set::<vk::PhysicalDeviceIDProperties<'_>>().device_uuid);
        if self.hardware.offers(ext::pci_bus_info::NAME) {
            let vk::PhysicalDevicePCIBusInfoPropertiesEXT { pci_domain, pci_bus, pci_device, pci_function, .. } =
                self.property_set();
            // Device 0 of bus 0 is the host bridge: a driver that says so does not know. wgpu has the same rule.
            if (pci_bus, pci_device) != (0, 0) {
                info.identity =
                    Identity::Pci(format!("{pci_domain:04x}:{pci_bus:02x}:{pci_device:02x}.{pci_function}"));
            }
        }
    }

    fn limits(&self, info: &AdapterInfo) -> Limits {
        let memory = self.property_set::<vk::PhysicalDeviceMaintenance3Properties<'_>>().max_memory_allocation_size;
        let buffer = self.hardware.offers_promoted(khr::maintenance4::NAME);
        let buffer =
            buffer.then(|| self.property_set::<vk::PhysicalDeviceMaintenance4Properties<'_>>().max_buffer_size);
        let heap = info.main_heap().map(|heap| heap.bytes);
        // No binding is longer than 32 bits can count, so a larger buffer would gain nothing.
        let allocation = [buffer, heap].into_iter().flatten().fold(memory.min(u32::MAX.into()), u64::min);
        Limits { binding: self.hardware.properties.limits.max_storage_buffer_range.into(), allocation }.aligned()
    }

    fn features(&self) -> Result<Features, Fault> {
        let limits = &self.hardware.properties.limits;
        let storage: vk::PhysicalDevice16BitStorageFeatures<'_> = self.feature_set();
        let core: vk::PhysicalDeviceVulkan12Features<'_> = self.feature_set();
        let f16 = all([core.shader_float16, storage.storage_buffer16_bit_access])
            && all([storage.uniform_and_storage_buffer16_bit_access]);
        let invocations = limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]);
        let (subgroups, max_invocations) = self.subgroups(invocations);
        let has_matrices = f16
            && subgroups.is_some()
            && all([core.vulkan_memory_model, core.vulkan_memory_model_device_scope])
            && self.hardware.offers(khr::cooperative_matrix::NAME);
        let driver: vk::PhysicalDeviceDriverProperties<'_> = self.property_set();
        let dot_is_fast = || {
            let dot: vk::PhysicalDeviceShaderIntegerDotProductProperties<'_> = self.property_set();
            all([dot.integer_dot_product4x8_bit_packed_signed_accelerated])
        };
        Ok(Features {
            subgroups,
            f16,
            int8_dot: self.has_dot_products() && dot_is_fast(),
            matrices: if has_matrices { self.matrices()? } else { Vec::new() },
            lane_elements: has_matrices && driver.driver_id == vk::DriverId::NVIDIA_PROPRIETARY,
            shared_bytes: limits.max_compute_shared_memory_size,
            max_invocations,
            max_workgroups: limits.max_compute_work_group_count.into_iter().fold(u32::MAX, u32::min),
            max_storage_buffers: limits
                .max_per_stage_descriptor_storage_buffers
                .min(limits.max_descriptor_set_storage_buffers)
                .min(limits.max_per_stage_resources.saturating_sub(1)),
            max_binding_bytes: limits.max_storage_buffer_range.into(),
            compute_units: self.compute_units(),
            long_loops: self.hardware.properties.device_type != vk::PhysicalDeviceType::CPU,
        })
    }

    /// The subgroups, and how many of the device's `invocations` a workgroup may have at any size of them.
    fn subgroups(&self, invocations: u32) -> (Option<Subgroups>, u32) {
        type Operations = vk::SubgroupFeatureFlags;
        let needed = Operations::BASIC | Operations::ARITHMETIC | Operations::BALLOT | Operations::SHUFFLE;
        let basic: vk::PhysicalDeviceSubgroupProperties<'_> = self.property_set();
        let mut subgroups = Subgroups { min: basic.subgroup_size, max: basic.subgroup_size, selectable: false };
        let mut most = invocations;
        if self.hardware.offers_promoted(ext::subgroup_size_control::NAME) {
            let sizes: vk::PhysicalDeviceSubgroupSizeControlProperties<'_> = self.property_set();
            (subgroups.min, subgroups.max) = (sizes.min_subgroup_size, sizes.max_subgroup_size);
            let when_selected = subgroups.min.saturating_mul(sizes.max_compute_workgroup_subgroups).min(invocations);
            if subgroups.min < subgroups.max
                && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
                && when_selected >= Features::MINIMAL.max_invocations
            {
                (subgroups.selectable, most) = (true, when_selected);
            }
        }
        // Kernels count on every lane, and a driver may leave some inactive unless the pipeline forbids it.
        let is_usable = self.has_full_subgroups()
            && basic.supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && basic.supported_operations.contains(needed)
            && subgroups.min >= 4
            && subgroups.max <= 128;
        if is_usable { (Some(subgroups), most) } else { (None, invocations) }
    }

    fn matrices(&self) -> Result<Vec<MatrixShape>, Fault> {
        let feature = self.feature_set::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'_>>().cooperative_matrix;
        let stages: vk::PhysicalDeviceCooperativeMatrixPropertiesKHR<'_> = self.property_set();
        if !all([feature]) || !stages.cooperative_matrix_supported_stages.contains(vk::ShaderStageFlags::COMPUTE) {
            return Ok(Vec::new());
        }
        let api = khr::cooperative_matrix::Instance::new(self.entry, self.instance);
        // SAFETY: the device is this instance's, and has the extension.
        let kinds = unsafe { api.get_physical_device_cooperative_matrix_properties(self.hardware.raw) };
        let kinds = kinds.map_err(fault("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"))?;
        let (half, single) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
        let usable = kinds.iter().filter(|kind| {
            [kind.a_type, kind.b_type, kind.c_type, kind.result_type] == [half, half, single, single]
                && kind.scope == vk::ScopeKHR::SUBGROUP
                && kind.saturating_accumulation == vk::FALSE
        });
        Ok(usable.map(|kind| MatrixShape { m: kind.m_size, n: kind.n_size, k: kind.k_size }).collect())
    }

    fn compute_units(&self) -> Option<u32> {
        if self.hardware.offers(nv::shader_sm_builtins::NAME) {
            Some(self.property_set::<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'_>>().shader_sm_count)
        } else if self.hardware.offers(amd::shader_core_properties2::NAME) {
            Some(self.property_set::<vk::PhysicalDeviceShaderCoreProperties2AMD<'_>>().active_compute_unit_count)
        } else {
            None
        }
    }

    fn has_dot_products(&self) -> bool {
        self.hardware.offers_promoted(khr::shader_integer_dot_product::NAME) && {
            let dot: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'_> = self.feature_set();
            all([dot.shader_integer_dot_product])
        }
    }

    fn has_full_subgroups(&self) -> bool {
        self.hardware.offers_promoted(ext::subgroup_size_control::NAME) && {
            let control: vk::PhysicalDeviceSubgroupSizeControlFeatures<'_> = self.feature_set();
            all([control.subgroup_size_control, control.compute_full_subgroups])
        }
    }

    fn can_import(&self) -> bool {
        self.hardware.offers(ext::external_memory_host::NAME) && {
            let host: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT<'_> = self.property_set();
            let info = vk::PhysicalDeviceExternalBufferInfo::default().usage(BUFFER_USAGE).handle_type(HOST_PAGES);
            let mut buffer = vk::ExternalBufferProperties::default();
            // SAFETY: the device is this instance's, and has the extension that defines the handle type.
            unsafe {
                self.instance.get_physical_device_external_buffer_properties(self.hardware.raw, &info, &mut buffer)
            };
            let features = buffer.external_memory_properties.external_memory_features;
            host.min_imported_host_pointer_alignment <= PAGE_BYTES as u64
                && features.contains(vk::ExternalMemoryFeatureFlags::IMPORTABLE)
                && !features.contains(vk::ExternalMemoryFeatureFlags::DEDICATED_ONLY)
        }
    }

    fn has_readable_clock(&self) -> Result<bool, Fault> {
        if !self.hardware.offers(ext::calibrated_timestamps::NAME) {
            return Ok(false);
        }
        let api = ext::calibrated_timestamps::Instance::new(self.entry, self.instance);
        // SAFETY: the device is this instance's, and has the extension.
        let domains = unsafe { api.get_physical_device_calibrateable_time_domains(self.hardware.raw) };
        let domains = domains.map_err(fault("vkGetPhysicalDeviceCalibrateableTimeDomainsEXT"))?;
        Ok(domains.contains(&vk::TimeDomainEXT::DEVICE))
    }
}

fn all<const N: usize>(features: [vk::Bool32; N]) -> bool {
    !features.contains(&vk::FALSE)
}

fn text(field: Result<&CStr, FromBytesUntilNulError>) -> String {
    field.unwrap_or_default().to_string_lossy().into_owned()
}
