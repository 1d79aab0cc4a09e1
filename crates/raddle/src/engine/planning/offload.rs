//! Which device each layer should run on.

use raddle_sched::{DeviceId, Preferences};

use crate::devices::Opened;
use crate::error::{Error, Result};

/// The preferences for the embedding, `layers` layers and the output.
///
/// With a number of `gpu_layers`, the last layers go to the GPUs and the rest to the CPU; the embedding and the
/// output join the GPUs once all layers have. Without one, the chosen devices share the layers evenly, in order.
pub(super) fn preferences(devices: &Opened, layers: usize, gpu_layers: Option<u32>) -> Result<Preferences> {
    let cpu = devices.cpu;
    let gpus: Vec<DeviceId> = devices.chosen.iter().copied().filter(|&device| device != cpu).collect();
    let (sharers, shared) = match gpu_layers.map(|count| layers.min(count as usize)) {
        Some(1..) if gpus.is_empty() && devices.note.is_none() => {
            return Err(Error::Usage("-ngl asks for layers on a GPU, but the only device is the CPU".to_owned()));
        }
        Some(count) if !gpus.is_empty() => (&gpus, count),
        _ => (&devices.chosen, layers),
    };
    if (1..sharers.len()).contains(&shared) {
        return Err(Error::Usage(format!("{shared} layers are too few to share among {} devices", sharers.len())));
    }
    let mut stages = vec![cpu; 1 + layers - shared];
    stages.extend((0..shared).map(|layer| sharers[layer * sharers.len() / shared]));
    stages.push(cpu);
    if shared == layers {
        (stages[0], stages[layers + 1]) = (stages[1], stages[layers]);
    }
    Ok(Preferences(stages))
}
