//! Why no GPU can be used, and what to do about it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use raddle_backend::{DeviceKind, Fault};
use raddle_shaders::Features;

use crate::adapter::AdapterInfo;

/// Why a GPU cannot be used. Each message ends with the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// The library through which programs reach Vulkan drivers is missing; with the system's message.
    #[error("the Vulkan loader cannot be opened ({0}): install it (libvulkan1 on Debian and Ubuntu)")]
    NoLoader(String),
    /// There is a GPU, but no driver offers it.
    #[error(
        "there is a GPU, but no Vulkan driver for it: install one (mesa-vulkan-drivers on Debian and Ubuntu for AMD \
         and Intel, or NVIDIA's own; in a container NVIDIA's also needs NVIDIA_DRIVER_CAPABILITIES=all)"
    )]
    NoDriver,
    /// The kernel drives a GPU, but this process has no device node for it.
    #[error(
        "the machine has a GPU, but /dev/dri is missing here: pass it into the container (--device /dev/dri, or \
         --gpus all for NVIDIA)"
    )]
    NotPassedIn,
    /// A GPU's device node may not be opened.
    #[error(
        "this user may not open {}: join the group that owns it, usually render or video, and log in again (in a \
         container, use --group-add)", .0.display()
    )]
    NoPermission(PathBuf),
    /// Nothing points to a GPU in this machine.
    #[error("no GPU was found: if the machine has one, install its driver")]
    NoGpu,
    /// The device lacks something that is needed.
    #[error("{product} lacks {feature}: update its driver, or use another device")]
    MissingFeature {
        /// The device.
        product: String,
        /// What it lacks.
        feature: String,
    },
    /// The driver failed, or something else went wrong.
    #[error(transparent)]
    Failed(#[from] Fault),
}

impl Unavailable {
    /// Fails with the first thing that is `wanted` and that `product` has not `offered`.
    pub fn unless_offered(product: &str, offered: &Features, wanted: &Features) -> Result<(), Self> {
        let optional = [
            (wanted.subgroups.is_none() || wanted.subgroups == offered.subgroups, "subgroups of that size"),
            (!wanted.f16 || offered.f16, "16-bit floats"),
            (
                wanted.matrices.iter().all(|shape| offered.matrices.contains(shape)),
                "cooperative matrices of that shape",
            ),
        ];
        let amounts = [
            (wanted.shared_bytes, offered.shared_bytes, "bytes of workgroup memory"),
            (wanted.max_invocations, offered.max_invocations, "invocations in a workgroup"),
            (wanted.max_workgroups, offered.max_workgroups, "workgroups along a dimension"),
            (wanted.max_storage_buffers, offered.max_storage_buffers, "storage buffers in a shader"),
        ];
        let absent = optional.iter().filter(|(is_met, _)| !is_met).map(|&(_, feature)| feature.to_owned());
        let short = amounts.iter().filter(|(wanted, offered, _)| wanted > offered);
        let short = short.map(|(wanted, offered, what)| format!("{wanted} {what} (it has {offered})"));
        absent
            .chain(short)
            .next()
            .map_or(Ok(()), |feature| Err(Self::MissingFeature { product: product.to_owned(), feature }))
    }
}

/// Why none of `adapters` is a real GPU that can be used, or `None` if one is.
pub fn why_no_gpu<'a>(adapters: impl IntoIterator<Item = &'a AdapterInfo>) -> Option<Unavailable> {
    let gpus = adapters.into_iter().filter(|adapter| adapter.kind != DeviceKind::Software);
    let obstacles: Vec<Unavailable> = gpus.map(|gpu| gpu.obstacle.clone()).collect::<Option<_>>()?;
    Some(obstacles.into_iter().next().unwrap_or_else(diagnose))
}

/// Looks through the system for the reason that no driver offers a GPU.
pub fn diagnose() -> Unavailable {
    diagnose_under(Path::new("/"), |node| File::options().read(true).write(true).open(node).map(drop))
}

fn diagnose_under(root: &Path, open: impl Fn(&Path) -> io::Result<()>) -> Unavailable {
    let entries = |folder: &str, prefix: &str| {
        let entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        let mut paths: Vec<PathBuf> = matching.map(|entry| entry.path()).collect();
        paths.sort();
        paths
    };
    let nodes = [entries("dev/dri", "renderD"), entries("dev", "nvidiactl")].concat();
    let is_forbidden = |node: &&PathBuf| open(node).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    // A container shares the kernel's view in /sys, but has a /dev of its own.
    let is_driven = !entries("sys/class/drm", "renderD").is_empty() || root.join("sys/module/nvidia").exists();
    if let Some(node) = nodes.iter().find(is_forbidden) {
        Unavailable::NoPermission(node.clone())
    } else if nodes.is_empty() && is_driven {
        Unavailable::NotPassedIn
    } else if !nodes.is_empty() || entries("sys/bus/pci/devices", "").iter().any(|device| is_gpu(device)) {
        Unavailable::NoDriver
    } else {
        Unavailable::NoGpu
    }
}

/// Whether a PCI device is a display controller by AMD, NVIDIA or Intel. Servers and virtual machines have others,
/// which cannot compute.
fn is_gpu(device: &Path) -> bool {
    let attribute = |name: &str| fs::read_to_string(device.join(name)).unwrap_or_default();
    attribute("class").starts_with("0x03") && ["0x1002", "0x10de", "0x8086"].contains(&attribute("vendor").trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: (&str, &str) = ("dev/dri/renderD128", "");
    const KERNEL_NODE: (&str, &str) = ("sys/class/drm/renderD128/dev", "226:128\n");
    const DISPLAY_CLASS: (&str, &str) = ("sys/bus/pci/devices/0000-01/class", "0x030200\n");

    /// Diagnoses a made-up system whose device nodes all answer `opening`.
    fn diagnose_system(files: &[(&str, &str)], opening: Result<(), io::ErrorKind>) -> Unavailable {
        let root = tempfile::tempdir().unwrap();
        for (path, contents) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        diagnose_under(root.path(), |_| Ok(opening?))
    }

    #[test]
    fn a_container_without_device_nodes_is_told_to_pass_them_in() {
        for evidence in [KERNEL_NODE, ("sys/module/nvidia/version", "580\n")] {
            let diagnosis = diagnose_system(&[evidence], Ok(()));
            assert_eq!(diagnosis, Unavailable::NotPassedIn);
            assert!(diagnosis.to_string().contains("--device /dev/dri"));
        }
    }

    #[test]
    fn a_forbidden_node_is_named() {
        let diagnosis = diagnose_system(&[NODE, KERNEL_NODE], Err(io::ErrorKind::PermissionDenied));
        assert!(matches!(&diagnosis, Unavailable::NoPermission(node) if node.ends_with(NODE.0)), "{diagnosis:?}");
    }

    #[test]
    fn a_gpu_that_nothing_offers_lacks_a_driver() {
        assert_eq!(diagnose_system(&[NODE, KERNEL_NODE], Ok(())), Unavailable::NoDriver);
        assert_eq!(diagnose_system(&[("dev/nvidiactl", "")], Ok(())), Unavailable::NoDriver);
        let nvidia = ("sys/bus/pci/devices/0000-01/vendor", "0x10de\n");
        assert_eq!(diagnose_system(&[DISPLAY_CLASS, nvidia], Ok(())), Unavailable::NoDriver);
    }

    #[test]
    fn a_virtual_display_is_no_gpu() {
        let qemu = ("sys/bus/pci/devices/0000-01/vendor", "0x1234\n");
        assert_eq!(diagnose_system(&[DISPLAY_CLASS, qemu], Ok(())), Unavailable::NoGpu);
        assert_eq!(diagnose_system(&[], Ok(())), Unavailable::NoGpu);
    }

    #[test]
    fn a_missing_feature_is_named_with_its_numbers() {
        let offered = Features { max_invocations: 128, ..Features::MINIMAL };
        let diagnosis = Unavailable::unless_offered("Old GPU", &offered, &Features::MINIMAL).unwrap_err();
        assert!(diagnosis.to_string().starts_with("Old GPU lacks 256 invocations in a workgroup (it has 128): update"));
        assert_eq!(Unavailable::unless_offered("GPU", &Features::MINIMAL, &offered), Ok(()));
    }
}
