//! The descriptor sets of one executable, written once.

use std::sync::Arc;

use ash::vk;
use raddle_backend::Fault;
use raddle_gpu::{BoundLaunch, Resource};

use crate::device::{Device, Owned};
use crate::memory::Slice;
use crate::pipeline::{Pipeline, descriptor_type};

/// A descriptor set for each launch.
#[derive(Default)]
pub(crate) struct Descriptors {
    pub(crate) sets: Vec<vk::DescriptorSet>,
    _pool: Option<Owned<vk::DescriptorPool>>,
}

impl Descriptors {
    /// `pipelines` has one for each of `launches`. `locate` gives slices that a shader may bind.
    pub(crate) fn new(
        device: &Arc<Device>,
        launches: &[BoundLaunch],
        pipelines: &[Arc<Pipeline>],
        locate: impl Fn(&Resource) -> Result<Slice, Fault>,
    ) -> Result<Self, Fault> {
        if launches.is_empty() {
            return Ok(Self::default());
        }
        let resources = || launches.iter().flat_map(|launch| &launch.resources);
        let slices = resources().map(locate).collect::<Result<Vec<Slice>, Fault>>()?;
        let sizes = [vk::DescriptorType::UNIFORM_BUFFER, vk::DescriptorType::STORAGE_BUFFER].map(|ty| {
            let count = resources().filter(|resource| descriptor_type(resource) == ty).count();
            vk::DescriptorPoolSize { ty, descriptor_count: count.max(1) as u32 }
        });
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(launches.len() as u32).pool_sizes(&sizes);
        // SAFETY: no count is zero.
        let pool = device.create("vkCreateDescriptorPool", |raw| unsafe { raw.create_descriptor_pool(&info, None) })?;
        let layouts: Vec<_> = pipelines.iter().map(|pipeline| *pipeline.set_layout).collect();
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(*pool).set_layouts(&layouts);
        // SAFETY: nothing else has the pool, which frees the sets with itself.
        let sets = device.call("vkAllocateDescriptorSets", |raw| unsafe { raw.allocate_descriptor_sets(&info) })?;

        let targets = launches.iter().zip(&sets).flat_map(|(launch, &set)| {
            (0..).zip(&launch.resources).map(move |(binding, resource)| {
                vk::WriteDescriptorSet::default()
                    .dst_set(set)
                    .dst_binding(binding)
                    .descriptor_type(descriptor_type(resource))
            })
        });
        let writes: Vec<_> = targets.zip(slices.chunks(1)).map(|(target, slice)| target.buffer_info(slice)).collect();
        // SAFETY: the sets are new, each write has its binding's type, and the slices may be bound.
        unsafe { device.raw.update_descriptor_sets(&writes, &[]) };
        Ok(Self { sets, _pool: Some(pool) })
    }
}
