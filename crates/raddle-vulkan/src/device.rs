//! The logical device, and ownership of the objects that are made from it.

use std::ops::Deref;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::{ext, khr, vk};
use parking_lot::{Mutex, MutexGuard};
use raddle_backend::Fault;
use raddle_gpu::Features;

use crate::adapter::Adapter;
use crate::instance::Instance;
use crate::queue::QueuePlace;
use crate::survey::Hardware;

/// A logical device. Every object keeps it alive, and it keeps the instance alive.
pub(crate) struct Device {
    pub(crate) raw: ash::Device,
    pub(crate) hardware: Hardware,
    /// What is enabled for kernels.
    pub(crate) features: Features,
    pub(crate) instance: Arc<Instance>,
    /// In the order of [`Hardware::queues`].
    queues: Vec<Mutex<vk::Queue>>,
}

impl Device {
    /// Enables `features`, which the adapter offers, and no more: the validation layer then finds a shader that
    /// oversteps them.
    pub(crate) fn new(adapter: &Adapter, features: Features) -> Result<Arc<Self>, Fault> {
        let mut hardware = adapter.hardware.clone();
        let has_matrices = !features.matrices.is_empty();
        hardware.has_dot_products &= features.int8_dot;

        let mut storage = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(features.f16)
            .uniform_and_storage_buffer16_bit_access(features.f16);
        let mut core = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .host_query_reset(true)
            .shader_float16(features.f16)
            .shader_subgroup_extended_types(features.f16 && hardware.has_f16_subgroups)
            .vulkan_memory_model(has_matrices)
            .vulkan_memory_model_device_scope(has_matrices);
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
        let mut sizes = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);

        let queues_of = |family| {
            let count = hardware.queues().filter(|place| place.family == family).count();
            vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0, 1.0][..count])
        };
        let queues: Vec<_> = hardware.queue_families().into_iter().map(queues_of).collect();
        let mut info =
            vk::DeviceCreateInfo::default().queue_create_infos(&queues).push_next(&mut storage).push_next(&mut core);
        // Where the portability subset is offered, it must be enabled.
        let mut extensions = vec![khr::portability_subset::NAME, ext::calibrated_timestamps::NAME];
        if hardware.has_dot_products {
            extensions.push(khr::shader_integer_dot_product::NAME);
            info = info.push_next(&mut dot);
        }
        if features.subgroups.is_some() {
            extensions.push(ext::subgroup_size_control::NAME);
            info = info.push_next(&mut sizes);
        }
        if has_matrices {
            extensions.push(khr::cooperative_matrix::NAME);
            info = info.push_next(&mut matrices);
        }
        if hardware.can_import {
            extensions.push(ext::external_memory_host::NAME);
        }
        // A device need not list an extension that is part of its version.
        let extensions = extensions.into_iter().filter(|name| hardware.offers(name));
        let extensions: Vec<_> = extensions.map(std::ffi::CStr::as_ptr).collect();
        let (instance, info) = (adapter.instance.clone(), info.enabled_extension_names(&extensions));
        // SAFETY: the survey found each of these features, and all that `info` points to is alive.
        let raw =
            instance.call("vkCreateDevice", || unsafe { instance.raw.create_device(hardware.raw, &info, None) })?;
        // SAFETY: the device was created with these queues.
        let queue = |place: QueuePlace| Mutex::new(unsafe { raw.get_device_queue(place.family, place.index) });
        let queues = hardware.queues().map(queue).collect();
        Ok(Arc::new(Self { raw, hardware, features, instance, queues }))
    }

    /// The queue at `place`, which only one thread may use at a time.
    pub(crate) fn lock_queue(&self, place: QueuePlace) -> MutexGuard<'_, vk::Queue> {
        self.queues[usize::from(place != self.hardware.compute)].lock()
    }

    /// Makes a call to the driver that may fail.
    pub(crate) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce(&ash::Device) -> VkResult<T>,
    ) -> Result<T, Fault> {
        self.instance.call(name, || call(&self.raw))
    }

    /// Makes a call that creates an object of this device, and takes charge of the object.
    pub(crate) fn create<H: Handle>(
        self: &Arc<Self>,
        name: &'static str,
        create: impl FnOnce(&ash::Device) -> VkResult<H>,
    ) -> Result<Owned<H>, Fault> {
        Ok(Owned { handle: self.call(name, create)?, device: self.clone() })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every object held a reference to the device, so all are gone, and with them all work.
        unsafe { self.raw.destroy_device(None) };
    }
}

/// An object that is destroyed when this is dropped. Its holder sees to it that no running work uses it by then.
pub(crate) struct Owned<H: Handle> {
    handle: H,
    pub(crate) device: Arc<Device>,
}

impl<H: Handle> Deref for Owned<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.handle
    }
}

impl<H: Handle> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: the object was made by this device, is destroyed only here, and is not in use.
        unsafe { self.handle.destroy(&self.device.raw) };
    }
}

/// A kind of object that a device makes.
pub(crate) trait Handle: Copy {
    /// # Safety
    /// `device` made the object, which nothing uses now or later.
    unsafe fn destroy(self, device: &ash::Device);
}

macro_rules! handles {
    ($($handle:ident => $destroy:ident,)*) => {$(
        impl Handle for vk::$handle {
            unsafe fn destroy(self, device: &ash::Device) {
                // SAFETY: the caller's promise.
                unsafe { device.$destroy(self, None) };
            }
        }
    )*};
}

handles! {
    Buffer => destroy_buffer,
    CommandPool => destroy_command_pool,
    DescriptorPool => destroy_descriptor_pool,
    DescriptorSetLayout => destroy_descriptor_set_layout,
    DeviceMemory => free_memory,
    Pipeline => destroy_pipeline,
    PipelineCache => destroy_pipeline_cache,
    PipelineLayout => destroy_pipeline_layout,
    QueryPool => destroy_query_pool,
    Semaphore => destroy_semaphore,
    ShaderModule => destroy_shader_module,
}
