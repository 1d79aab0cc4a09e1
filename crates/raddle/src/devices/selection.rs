//! The names by which users choose devices.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

/// A way to reach GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// Vulkan, directly.
    Vulkan,
    /// wgpu, over Metal, DirectX 12 or Vulkan.
    Wgpu,
}

impl Api {
    /// All of them, the preferred one first.
    pub const ALL: [Self; 2] = [Self::Vulkan, Self::Wgpu];

    /// `vulkan` or `wgpu`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vulkan => "vulkan",
            Self::Wgpu => "wgpu",
        }
    }
}

/// `cpu`, `vulkan[:N]` or `wgpu[:N]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceName {
    /// The host's processor.
    Cpu,
    /// One of an API's devices, by its place in that API's list. Real GPUs come first there.
    Gpu(Api, usize),
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (api, index) = text.split_once(':').unwrap_or((text, "0"));
        match (Api::ALL.into_iter().find(|known| known.name() == api), index.parse()) {
            (Some(api), Ok(index)) => Ok(Self::Gpu(api, index)),
            _ if text == "cpu" => Ok(Self::Cpu),
            _ => Err(Error::Usage(format!(
                "{text:?} is not a device: write auto, or any of cpu, vulkan[:N] and wgpu[:N]"
            ))),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(api, index) => write!(f, "{}:{index}", api.name()),
        }
    }
}

impl TryFrom<String> for DeviceName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}

/// `auto`, or a comma-separated list of [`DeviceName`]s.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Selection {
    /// The real GPUs and the CPU, as far as each helps. Never a software rasterizer.
    #[default]
    Auto,
    /// These devices, each of which gets work.
    Named(Vec<DeviceName>),
}

impl FromStr for Selection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        let names: Vec<DeviceName> = text.split(',').map(|name| name.trim().parse()).collect::<Result<_, _>>()?;
        match (1..names.len()).find(|&at| names[..at].contains(&names[at])) {
            Some(at) => Err(Error::Usage(format!("{} is named twice", names[at]))),
            None => Ok(Self::Named(names)),
        }
    }
}
