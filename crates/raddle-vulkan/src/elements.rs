//! Finds out whether shaders may set the elements of cooperative matrices in their lanes' registers.

use std::sync::Arc;

use raddle_backend::{ALIGNMENT, BufferId, Fault, Memory, Region, Usage};
use raddle_gpu::{BoundLaunch, Resource};
use raddle_ir::Mode;

use crate::cache::PipelineCache;
use crate::context::Context;
use crate::descriptors::Descriptors;
use crate::pipeline::{Elements, Pipeline};

/// Vulkan leaves it to the driver which lane holds which element, so only a trial can tell.
pub(crate) fn check(context: &Context, cache: &PipelineCache) -> Result<Elements, Fault> {
    let Some(launch) = raddle_shaders::check_elements(&context.device.features) else { return Ok(Elements::AsWritten) };
    let lanes = launch.shader.subgroup_size().unwrap_or(1) as usize;
    let memory = context.heaps.allocate(ALIGNMENT.max(4 * lanes as u64), Usage::Readback)?;
    let region = Region { buffer: BufferId::new(0), offset: 0, bytes: memory.slice().range };
    let (resources, workgroups) = (vec![Resource::Storage(region, Mode::Write)], launch.workgroups);
    let launches = [BoundLaunch { name: String::new(), shader: launch.shader, resources, workgroups }];
    // If the shader cannot be rewritten, or the driver refuses it then, all the others still run.
    let Ok(pipeline) = Pipeline::new(cache, &launches[0], Elements::InLanes) else { return Ok(Elements::AsWritten) };
    let pipelines = [Arc::new(pipeline)];
    let descriptors = Descriptors::new(&context.device, &launches, &pipelines, |_| Ok(memory.slice()))?;
    // SAFETY: the set was made for this pipeline and outlives the job, and the grid is one workgroup.
    context.queue.run_now(|recorder| unsafe { recorder.launch(&pipelines[0], descriptors.sets[0], workgroups) })?;
    memory.invalidate()?;
    // SAFETY: the mapping is aligned and has a word for each lane, and the device is done with it.
    let verdicts =
        memory.host_ptr().map(|start| unsafe { std::slice::from_raw_parts(start.as_ptr().cast::<u32>(), lanes) });
    let agree = verdicts.is_some_and(|verdicts| verdicts.iter().all(|&verdict| verdict == 1));
    Ok(if agree { Elements::InLanes } else { Elements::AsWritten })
}
