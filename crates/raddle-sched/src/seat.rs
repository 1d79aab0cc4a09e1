//! Where a stage runs, and how its weights are held there.

use raddle_backend::Capabilities;

use crate::machine::{DeviceId, Machine};

/// Where a stage runs, and how its matrices are held. A node that the device lacks goes to the first one that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seat {
    /// In the device's own memory and layout.
    Loaded(DeviceId),
    /// Where they lie in their file, on a device that runs on the host. The system's file cache has room for them,
    /// and they count against no commit limit.
    Mapped(DeviceId),
    /// As `Mapped`, but with no room in the cache: each run reads them from the disk.
    Paged(DeviceId),
    /// In the host's memory, in the file's layout. Small runs are computed on the host. Those for which it is quicker
    /// are computed on the GPU, which copies each matrix in while it works on the one before. It suits no stage that
    /// has a state.
    Streamed {
        /// The device that runs on the host.
        host: DeviceId,
        /// The GPU.
        gpu: DeviceId,
    },
}

impl Seat {
    /// Every seat that `device` offers, with the help of `gpus` if it runs on the host.
    pub fn all_on(machine: &Machine, device: DeviceId, gpus: &[DeviceId]) -> Vec<Self> {
        let streamed = gpus.iter().map(|&gpu| Self::Streamed { host: device, gpu });
        let all = [Self::Loaded(device), Self::Mapped(device), Self::Paged(device)].into_iter().chain(streamed);
        all.filter(|seat| seat.exists_in(machine)).collect()
    }

    /// The device that computes small runs.
    pub fn device(self) -> DeviceId {
        match self {
            Self::Loaded(device) | Self::Mapped(device) | Self::Paged(device) | Self::Streamed { host: device, .. } => {
                device
            }
        }
    }

    /// The device that may compute large runs.
    pub(crate) fn large_run_device(self) -> DeviceId {
        if let Self::Streamed { gpu, .. } = self { gpu } else { self.device() }
    }

    pub(crate) fn exists_in(self, machine: &Machine) -> bool {
        let capabilities = |device: DeviceId| machine.devices().get(device.index()).map(|it| it.info().capabilities);
        let is_host = |device| capabilities(device).is_some_and(|it| it.runs_on_host);
        match self {
            Self::Loaded(device) => capabilities(device).is_some(),
            Self::Mapped(device) | Self::Paged(device) => is_host(device),
            Self::Streamed { host, gpu } => {
                is_host(host) && capabilities(gpu).as_ref().is_some_and(Self::can_stream_to)
            }
        }
    }

    /// The host must be able to compute in the memory from which the GPU copies.
    pub(crate) fn can_stream_to(gpu: &Capabilities) -> bool {
        !gpu.runs_on_host && gpu.stays_mapped && gpu.coherent
    }
}
