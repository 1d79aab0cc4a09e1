//! From WGSL to a compute pipeline, and the driver's cache of them.

use std::path::Path;

use raddle_backend::Fault;
use raddle_gpu::{BoundLaunch, CacheFolder, Resource};
use raddle_ir::Mode;

use crate::context::Context;

/// A compiled shader, with the layout of its one bind group.
pub(crate) struct Pipeline {
    pub(crate) raw: wgpu::ComputePipeline,
    pub(crate) group_layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    pub(crate) fn new(context: &Context, folder: Option<&CacheFolder>, launch: &BoundLaunch) -> Result<Self, Fault> {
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
        let source = launch.shader.source();
        let module = parse(context, launch.shader.name(), &source)?;
        let file = folder.map(|folder| folder.file(&source));
        let known = file.as_ref().and_then(|file| file.load());
        context.attempt(|| {
            let descriptor = wgpu::PipelineCacheDescriptor { label, data: known.as_deref(), fallback: true };
            // SAFETY: by its checksum the data is what wgpu gave out, and wgpu discards it if the driver has changed.
            let cache = file.is_some().then(|| unsafe { device.create_pipeline_cache(&descriptor) });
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
                cache: cache.as_ref(),
            });
            if let Some((file, data)) = file.zip(cache.and_then(|cache| cache.get_data()))
                && known.as_ref() != Some(&data)
            {
                file.store(&data);
            }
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

/// Where the driver's pipelines are kept in `folder`, or `None` if the native API has none for programs to keep.
pub(crate) fn cache_in(context: &Context, folder: &Path) -> Option<CacheFolder> {
    let driver = wgpu::util::pipeline_cache_key(&context.device.adapter_info())?;
    context.device.features().contains(wgpu::Features::PIPELINE_CACHE).then(|| CacheFolder::new(folder, driver))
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
