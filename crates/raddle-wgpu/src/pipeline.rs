//! From WGSL to a compute pipeline, and the driver's cache of them.

use std::path::Path;

use raddle_backend::Fault;
use raddle_gpu::{BoundLaunch, CacheFile, Resource};
use raddle_ir::Mode;

use crate::context::Context;

/// A compiled shader, with the layout of its one bind group.
pub(crate) struct Pipeline {
    pub(crate) raw: wgpu::ComputePipeline,
    pub(crate) group_layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    pub(crate) fn new(context: &Context, cache: Option<&PipelineCache>, launch: &BoundLaunch) -> Result<Self, Fault> {
        let (device, label) = (&context.device, Some(launch.shader.name()));
        let entry = |(binding, resource): (u32, &Resource)| {
            let ty = match *resource {
                Resource::Extents => wgpu::BufferBindingType::Uniform,
                Resource::Storage(_, mode) => wgpu::BufferBindingType::Storage { read_only: mode == Mode::Read },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries: Vec<_> = (0..).zip(&launch.resources).map(entry).collect();
        let module = parse(context, launch.shader.name(), &launch.shader.source())?;
        context.attempt(|| {
            let group_layout =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&group_layout)],
                ..wgpu::PipelineLayoutDescriptor::default()
            });
            let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&layout),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: cache.map(|cache| &cache.raw),
            });
            match launch.shader.subgroup_size().zip(raw.get_subgroup_size()) {
                Some((needed, found)) if needed != found => Err(Fault::Failed(format!(
                    "it needs subgroups of {needed}, but has got {found}: set RADDLE_GPU=no-subgroups"
                ))),
                _ => Ok(Self { raw, group_layout }),
            }
        })
    }
}

/// Makes a module, with no run-time checks, from one of this project's shaders.
pub(crate) fn parse(context: &Context, name: &str, text: &str) -> Result<wgpu::ShaderModule, Fault> {
    let source = wgpu::ShaderModuleDescriptor { label: Some(name), source: wgpu::ShaderSource::Wgsl(text.into()) };
    let mut complaints = Vec::new();
    let module = context.attempt(|| {
        // SAFETY: the shaders stay within their bindings, their loops end, and they never divide by zero.
        let module =
            unsafe { context.device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };
        complaints = pollster::block_on(module.get_compilation_info()).messages;
        Ok(module)
    });
    // The error itself says only that there is one.
    module.map_err(|fault| complaints.into_iter().next().map_or(fault, |complaint| Fault::Failed(complaint.message)))
}

/// The driver's pipeline cache, and its copy on disk.
pub(crate) struct PipelineCache {
    raw: wgpu::PipelineCache,
    file: CacheFile,
}

impl PipelineCache {
    /// `None` where the native API has no cache for programs to keep.
    pub(crate) fn new(context: &Context, folder: &Path) -> Result<Option<Self>, Fault> {
        let name = wgpu::util::pipeline_cache_key(&context.device.adapter_info());
        let Some(name) = name.filter(|_| context.device.features().contains(wgpu::Features::PIPELINE_CACHE)) else {
            return Ok(None);
        };
        let file = CacheFile::new(folder, name);
        let data = file.load();
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        // SAFETY: by its checksum the data is what wgpu gave out, and wgpu discards it if the driver has changed.
        let raw = context.attempt(|| Ok(unsafe { context.device.create_pipeline_cache(&descriptor) }))?;
        Ok(Some(Self { raw, file }))
    }

    pub(crate) fn save(&self) {
        if let Some(data) = self.raw.get_data() {
            self.file.store(&data);
        }
    }
}

#[cfg(test)]
mod tests {
    use raddle_gpu::{Features, Limits};

    use super::*;

    #[test]
    fn a_rejected_shader_is_explained_and_fails_nothing_else() {
        let Some(adapter) = crate::testing::adapter() else { return };
        let context = Context::new(&adapter, &Features::MINIMAL, Limits::MINIMAL, wgpu::Features::empty()).unwrap();
        let fault = parse(&context, "broken", "fn f() { nonsense(); }").unwrap_err();
        assert!(fault.to_string().contains("nonsense"), "{fault}");
        assert!(parse(&context, "sound", "fn f() {}").is_ok());
    }
}
