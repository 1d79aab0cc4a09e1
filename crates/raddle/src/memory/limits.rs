//! The limits that a user sets on memory.

use std::str::FromStr;

use bytesize::ByteSize;

use crate::devices::DeviceName;
use crate::error::Error;

/// The most memory to take, written as `host=8GiB,vulkan:0=6GiB`. A limit only ever lowers a budget.
///
/// `host` is the RAM that the whole process holds, with an integrated GPU's buffers and the weights that are to stay
/// in the system's file cache. Weights past it are left to that cache, which keeps them only if it has no better use
/// for the RAM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryLimits(pub(super) Vec<(Limited, u64)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limited {
    Host,
    Gpu(DeviceName),
}

/// A size with its unit. A bare number is more likely a slip than a count of bytes.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let has_unit = text == "0" || text.ends_with(|last: char| last.is_ascii_alphabetic());
    text.parse::<ByteSize>().ok().filter(|_| has_unit).map(|size| size.as_u64())
}

impl FromStr for MemoryLimits {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let limit = |item: &str| {
            let (name, size) = item.split_once('=').map(|(name, size)| (name.trim(), size.trim()))?;
            let limited = match name.parse() {
                Ok(gpu @ DeviceName::Gpu(..)) => Limited::Gpu(gpu),
                _ if ["host", "cpu"].contains(&name) => Limited::Host,
                _ => return None,
            };
            Some((limited, parse_size(size)?))
        };
        let refusal = |item: &str| {
            Error::Usage(format!(
                "{item:?} is not a memory limit: write host=8GiB or vulkan:0=6GiB, or both with a comma"
            ))
        };
        text.split(',').map(|item| limit(item).ok_or_else(|| refusal(item))).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::Api;

    #[test]
    fn limits_have_a_pool_and_a_unit() {
        let limits: MemoryLimits = "host=1.5GiB, vulkan = 600 MB".parse().unwrap();
        assert_eq!(limits.0, [(Limited::Host, 3 << 29), (Limited::Gpu(DeviceName::Gpu(Api::Vulkan, 0)), 600_000_000)]);
        for wrong in ["", "8GiB", "host=8", "host=-1GiB", "host=lots", "cuda=1GiB", "host=1GiB,"] {
            assert!(wrong.parse::<MemoryLimits>().unwrap_err().to_string().contains("not a memory limit"), "{wrong}");
        }
    }
}
