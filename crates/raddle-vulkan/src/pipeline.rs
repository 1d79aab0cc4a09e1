//! From WGSL to a compute pipeline.

use std::sync::Arc;

use ash::vk;
use naga::back::spv::{self, Capability};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use raddle_backend::Fault;
use raddle_gpu::{BoundLaunch, Resource};

use crate::cache::PipelineCache;
use crate::device::{Device, Owned};
use crate::spirv::{join_access_chains, set_elements};

/// A compiled shader, with the layout of its one descriptor set.
pub(crate) struct Pipeline {
    pub(crate) raw: Owned<vk::Pipeline>,
    pub(crate) layout: Owned<vk::PipelineLayout>,
    pub(crate) set_layout: Owned<vk::DescriptorSetLayout>,
}

/// How a shader makes cooperative matrices of the elements that its lanes hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Elements {
    /// Through workgroup memory, if at all.
    AsWritten,
    /// They stay in their registers.
    InLanes,
}

pub(crate) fn descriptor_type(resource: &Resource) -> vk::DescriptorType {
    match resource {
        Resource::Extents => vk::DescriptorType::UNIFORM_BUFFER,
        Resource::Storage(..) => vk::DescriptorType::STORAGE_BUFFER,
    }
}

impl Pipeline {
    pub(crate) fn new(cache: &PipelineCache, launch: &BoundLaunch, elements: Elements) -> Result<Self, Fault> {
        let device: &Arc<Device> = &cache.device;
        let elements = if launch.shader.sets_elements() { elements } else { Elements::AsWritten };
        let mut code = translate(device, &launch.shader.source(), elements).map_err(Fault::Failed)?;
        if device.instance.is_validated() {
            code = join_access_chains(&code);
        }
        let info = vk::ShaderModuleCreateInfo::default().code(&code);
        // SAFETY: naga validated the module, and used only capabilities that are enabled.
        let module = device.create("vkCreateShaderModule", |raw| unsafe { raw.create_shader_module(&info, None) })?;

        let binding = |(index, resource)| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(index)
                .descriptor_type(descriptor_type(resource))
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        };
        let bindings: Vec<_> = (0..).zip(&launch.resources).map(binding).collect();
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the bindings have distinct numbers.
        let create = |raw: &ash::Device| unsafe { raw.create_descriptor_set_layout(&info, None) };
        let set_layout = device.create("vkCreateDescriptorSetLayout", create)?;
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(std::slice::from_ref(&set_layout));
        // SAFETY: the shader was chosen within the device's limit on bindings.
        let layout =
            device.create("vkCreatePipelineLayout", |raw| unsafe { raw.create_pipeline_layout(&info, None) })?;

        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(*module)
            .name(c"main");
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = launch.shader.subgroup_size() {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            if device.features.subgroups.is_some_and(|subgroups| subgroups.selectable) {
                required.required_subgroup_size = size;
                stage = stage.push_next(&mut required);
            }
        }
        let infos = [vk::ComputePipelineCreateInfo::default().stage(stage).layout(*layout)];
        let raw = cache.through(&code, |cache| {
            device.create("vkCreateComputePipelines", |raw| {
                // SAFETY: the layout matches the shader's bindings, and any cache is this device's.
                let created = unsafe { raw.create_compute_pipelines(cache, &infos, None) };
                created.map(|pipelines| pipelines[0]).map_err(|(_, error)| error)
            })
        })?;
        Ok(Self { raw, layout, set_layout })
    }
}

/// Compiles WGSL to SPIR-V that uses only what is enabled on `device`.
fn translate(device: &Device, source: &str, elements: Elements) -> Result<Vec<u32>, String> {
    let features = &device.features;
    let mut allowed = Capabilities::empty();
    let mut capabilities = vec![Capability::Shader, Capability::Matrix];
    if features.f16 {
        allowed |= Capabilities::SHADER_FLOAT16;
        capabilities.extend([
            Capability::Float16,
            Capability::StorageBuffer16BitAccess,
            Capability::UniformAndStorageBuffer16BitAccess,
        ]);
    }
    if features.subgroups.is_some() {
        allowed |= Capabilities::SUBGROUP | Capabilities::SUBGROUP_BARRIER;
        capabilities.extend([
            Capability::GroupNonUniform,
            Capability::GroupNonUniformArithmetic,
            Capability::GroupNonUniformBallot,
            Capability::GroupNonUniformShuffle,
        ]);
    }
    if !features.matrices.is_empty() {
        allowed |= Capabilities::COOPERATIVE_MATRIX;
        capabilities.extend([Capability::CooperativeMatrixKHR, Capability::VulkanMemoryModel]);
    }
    // Without these, naga spells a dot product out.
    if device.hardware.has_dot_products {
        capabilities.extend([Capability::DotProduct, Capability::DotProductInput4x8BitPacked]);
    }

    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let info = Validator::new(ValidationFlags::all(), allowed).validate(&module);
    let info = info.map_err(|error| error.emit_to_string(source))?;
    let unchecked = BoundsCheckPolicy::Unchecked;
    let options = spv::Options {
        // The version of Vulkan 1.2.
        lang_version: (1, 5),
        // The functions to replace are found by their names.
        flags: if elements == Elements::InLanes { spv::WriterFlags::DEBUG } else { spv::WriterFlags::empty() },
        capabilities: Some(capabilities.into_iter().collect()),
        bounds_check_policies: BoundsCheckPolicies {
            index: unchecked,
            buffer: unchecked,
            image_load: unchecked,
            binding_array: unchecked,
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..spv::Options::default()
    };
    let entry = spv::PipelineOptions { shader_stage: naga::ShaderStage::Compute, entry_point: "main".to_owned() };
    let code = spv::write_vec(&module, &info, &options, Some(&entry)).map_err(|error| error.to_string())?;
    if elements == Elements::InLanes { set_elements(&code) } else { Ok(code) }
}
