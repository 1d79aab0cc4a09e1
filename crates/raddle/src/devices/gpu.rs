//! The adapters of every GPU backend in this build, behind one type.

use raddle_backend::{Backend, DeviceKind};
use raddle_gpu::{AdapterInfo, Heap, HeapKind, Identity, Unavailable, why_no_gpu};

pub(super) use super::described::described;
use super::listing::{Access, PhysicalDevice, Pool};
use super::selection::{Api, DeviceName};

type Opener = Box<dyn Fn() -> Result<Box<dyn Backend>, Unavailable>>;

struct Adapter {
    info: AdapterInfo,
    open: Opener,
}

fn adapters(api: Api) -> Result<Vec<Adapter>, String> {
    // The backends' adapters have the same methods, and no trait in common.
    macro_rules! erase {
        ($found:expr) => {{
            let found = $found.map_err(|why| why.to_string())?.into_iter();
            Ok(found
                .map(|it| Adapter { info: it.info().clone(), open: Box::new(move || Ok(Box::new(it.open()?))) })
                .collect())
        }};
    }
    match api {
        #[cfg(feature = "vulkan")]
        Api::Vulkan => erase!(raddle_vulkan::adapters()),
        #[cfg(feature = "wgpu")]
        Api::Wgpu => erase!(raddle_wgpu::adapters()),
        #[cfg(not(all(feature = "vulkan", feature = "wgpu")))]
        _ => Err(format!("this build has no {0} backend: build with the feature {0}", api.name())),
    }
}

fn diagnose(adapters: &[Adapter]) -> Option<String> {
    why_no_gpu(adapters.iter().map(|adapter| &adapter.info)).map(|why| why.to_string())
}

pub(super) fn open(name: DeviceName) -> Result<Box<dyn Backend>, String> {
    let DeviceName::Gpu(api, index) = name else { return Err("it is no GPU".to_owned()) };
    let adapters = adapters(api)?;
    let Some(adapter) = adapters.get(index) else {
        let known: Vec<String> = adapters.iter().map(|it| format!("{} ({})", it.info.name, it.info.product)).collect();
        let diagnosis = diagnose(&adapters).filter(|_| known.is_empty());
        return Err(diagnosis.unwrap_or_else(|| format!("there is only {}", known.join(", "))));
    };
    (adapter.open)().map_err(|why| why.to_string())
}

/// The first real GPU that opens, or else the reason that the preferred API gives.
pub(super) fn open_best() -> Result<Box<dyn Backend>, String> {
    let best = |api: Api| {
        let adapters = adapters(api)?;
        let mut reason = diagnose(&adapters);
        for gpu in adapters.iter().filter(|adapter| adapter.info.kind != DeviceKind::Software) {
            match (gpu.open)() {
                Ok(backend) => return Ok(backend),
                Err(why) => reason = reason.or(Some(why.to_string())),
            }
        }
        Err(reason.unwrap_or_default())
    };
    match (cfg!(feature = "vulkan"), cfg!(any(windows, target_vendor = "apple"))) {
        (false, _) => best(Api::Wgpu),
        (true, true) => best(Api::Vulkan).or_else(|reason| best(Api::Wgpu).or(Err(reason))),
        // With neither DirectX nor Metal, wgpu would only find the same drivers again.
        (true, false) => best(Api::Vulkan),
    }
}

/// Each real GPU that opens through the API of `best`, once, but for that one.
pub(super) fn open_others(best: DeviceName) -> Vec<Box<dyn Backend>> {
    let DeviceName::Gpu(api, index) = best else { return Vec::new() };
    let adapters = adapters(api).unwrap_or_default();
    let (mut known, mut others) = (Vec::from_iter(adapters.get(index).map(|it| &it.info.identity)), Vec::new());
    for gpu in adapters.iter().filter(|adapter| adapter.info.kind != DeviceKind::Software) {
        if !known.contains(&&gpu.info.identity)
            && let Ok(backend) = (gpu.open)()
        {
            known.push(&gpu.info.identity);
            others.push(backend);
        }
    }
    others
}

/// Each GPU once, and why none can be used if that is so.
pub(super) fn survey() -> (Vec<PhysicalDevice>, Option<String>) {
    let (mut all, mut reason) = (Vec::new(), None);
    for found in Api::ALL.map(adapters) {
        match found {
            Ok(adapters) => all.extend(adapters),
            Err(why) => reason = reason.or(Some(why)),
        }
    }
    let reason = diagnose(&all).map(|diagnosis| reason.filter(|_| cfg!(feature = "vulkan")).unwrap_or(diagnosis));
    (group(all.iter().map(|adapter| &adapter.info)), reason)
}

fn group<'a>(adapters: impl IntoIterator<Item = &'a AdapterInfo>) -> Vec<PhysicalDevice> {
    let mut devices: Vec<(&Identity, PhysicalDevice)> = Vec::new();
    for info in adapters {
        let known = devices.iter().position(|(identity, _)| **identity == info.identity).unwrap_or_else(|| {
            let device = PhysicalDevice {
                product: info.product.clone(),
                kind: info.kind,
                pools: Vec::new(),
                access: Vec::new(),
            };
            devices.push((&info.identity, device));
            devices.len() - 1
        });
        let device = &mut devices[known].1;
        if device.pools.is_empty() {
            let is_host = |heap: &Heap| heap.kind == HeapKind::Host || info.has_unified_memory();
            device.pools.extend(info.heaps.iter().map(|heap| Pool {
                is_host: is_host(heap),
                bytes: heap.bytes,
                budget: heap.budget,
            }));
        }
        device.access.push(Access {
            name: info.name.clone(),
            driver: format!("{}, {}", info.driver, info.api),
            features: features(info),
            obstacle: info.obstacle.as_ref().map(Unavailable::to_string),
        });
    }
    devices.into_iter().map(|(_, device)| device).collect()
}

fn features(info: &AdapterInfo) -> Vec<String> {
    let features = &info.features;
    let optional = [
        (features.subgroups.is_some(), "subgroups"),
        (features.f16, "f16"),
        (features.int8_dot, "int8 dot products"),
        (!features.matrices.is_empty(), "cooperative matrices"),
    ];
    let present = optional.into_iter().filter(|(is_present, _)| *is_present).map(|(_, name)| name.to_owned());
    present.chain([format!("bindings up to {} MiB", info.limits.binding >> 20)]).collect()
}

#[cfg(test)]
mod tests {
    use raddle_gpu::{Features, Limits};

    use super::*;

    fn adapter(name: &str, address: &str) -> AdapterInfo {
        AdapterInfo {
            name: name.to_owned(),
            product: "Card".to_owned(),
            driver: "driver".to_owned(),
            api: "api".to_owned(),
            kind: DeviceKind::DiscreteGpu,
            identity: Identity::Pci(address.to_owned()),
            uuid: None,
            heaps: Vec::new(),
            features: Features::MINIMAL,
            limits: Limits::MINIMAL,
            obstacle: None,
        }
    }

    #[test]
    fn a_card_is_listed_once_whatever_reaches_it_and_its_twin_apart() {
        let adapters = [("vulkan:0", "01"), ("vulkan:1", "02"), ("vulkan:2", "01"), ("wgpu:0", "02"), ("wgpu:1", "01")];
        let devices = group(&adapters.map(|(name, address)| adapter(name, address)));
        let names: Vec<Vec<&str>> =
            devices.iter().map(|it| it.access.iter().map(|way| way.name.as_str()).collect()).collect();
        assert_eq!(names, [vec!["vulkan:0", "vulkan:2", "wgpu:1"], vec!["vulkan:1", "wgpu:0"]]);
    }
}
