//! How an adapter is opened.

use std::path::PathBuf;

use raddle_shaders::Features;

use crate::adapter::{AdapterInfo, Limits};
use crate::diagnosis::Unavailable;

/// How an adapter is opened. The default uses all that it has; the rest lets one machine stand in for lesser ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// What kernels may use, in place of all that the adapter offers. [`Features::int8_dot`] and
    /// [`Features::compute_units`] only steer the choice of kernels, and may be anything.
    pub features: Option<Features>,
    /// Limits to obey besides the adapter's.
    pub limits: Option<Limits>,
    /// How data gets to and from the host.
    pub memory: MemoryPath,
    /// A folder in which compiled pipelines are kept for later processes. Its files may be deleted at any time.
    pub cache: Option<PathBuf>,
}

/// How data gets to and from the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryPath {
    /// In the way that suits the device.
    #[default]
    Native,
    /// As on a discrete GPU: weights and results are copied through buffers that the host can map.
    Staged,
    /// As `Native`, but mapped memory is flushed and invalidated even if it is coherent. wgpu always does that itself.
    NonCoherent,
}

impl Options {
    /// WebGPU's default limits, and nothing optional.
    pub fn minimal() -> Self {
        Self {
            features: Some(Features::MINIMAL),
            limits: Some(Limits::MINIMAL),
            memory: MemoryPath::Staged,
            cache: None,
        }
    }

    /// The features and limits with which `adapter` is to be opened, or why it cannot be.
    pub fn resolve(&self, adapter: &AdapterInfo) -> Result<(Features, Limits), Unavailable> {
        adapter.obstacle.clone().map_or(Ok(()), Err)?;
        let features = self.features.as_ref().unwrap_or(&adapter.features);
        Unavailable::unless_offered(&adapter.product, &adapter.features, features)?;
        let (own, asked) = (adapter.limits, self.limits.unwrap_or(adapter.limits));
        let limits =
            Limits { binding: own.binding.min(asked.binding), allocation: own.allocation.min(asked.allocation) };
        Ok((Features { max_binding_bytes: limits.aligned().binding, ..features.clone() }, limits.aligned()))
    }
}
