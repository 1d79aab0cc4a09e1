//! Listing adapters, and the diagnoses that need a real loader. Those run in a child process with a broken setting.

use std::ffi::OsStr;
use std::process::{Command, Output};

use raddle_backend::{Backend, DeviceKind};
use raddle_vulkan::{Features, Options, Unavailable, testing};

#[test]
fn adapters_are_named_by_their_place_in_a_stable_order() {
    let Some(best) = testing::adapter() else { return };
    let adapters = raddle_vulkan::adapters().unwrap();
    for (index, adapter) in adapters.iter().enumerate() {
        assert_eq!(adapter.info().name, format!("vulkan:{index}"));
        assert_eq!(adapter.info().kind == DeviceKind::Software, adapter.info().product.starts_with("llvmpipe"));
    }
    assert_eq!((&adapters[0].info().identity, adapters[0].info().uuid), (&best.info().identity, best.info().uuid));
    assert_eq!(best.open().unwrap().info().name, "vulkan:0");
    let is_real = best.info().kind != DeviceKind::Software;
    assert_eq!(raddle_vulkan::why_no_gpu(adapters.iter().map(|adapter| adapter.info())).is_none(), is_real);
}

#[test]
fn asking_for_more_than_the_device_has_names_the_feature() {
    let Some(adapter) = testing::adapter() else { return };
    let features = Some(Features { shared_bytes: 1 << 30, ..Features::MINIMAL });
    let error = adapter.open_with(&Options { features, ..Options::default() }).unwrap_err();
    assert!(matches!(&error, Unavailable::MissingFeature { feature, .. } if feature.contains("workgroup memory")));
}

#[test]
#[ignore = "run by other tests, in a process of its own"]
fn child() {
    if testing::adapter().is_none() {
        println!("diagnosis: {:?}", raddle_vulkan::adapters().unwrap_err());
    }
}

fn run_child(settings: &[(&str, &OsStr)]) -> (Output, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "discovery::child", "--ignored", "--show-output"]);
    command.env_remove("CI").env_remove("RADDLE_VULKAN_VALIDATION").envs(settings.iter().copied());
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into_owned();
    (output, text)
}

#[test]
fn without_a_driver_tests_are_skipped_aloud_but_fail_in_ci() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("no_driver.json");
    let no_driver = [("VK_DRIVER_FILES", absent.as_os_str()), ("VK_ICD_FILENAMES", absent.as_os_str())];
    let (output, text) = run_child(&no_driver);
    assert!(output.status.success() && text.contains("diagnosis: No"), "{text}");
    let notice = String::from_utf8_lossy(&output.stderr);
    assert!(notice.contains("SKIPPED") && notice.contains("mesa-vulkan-drivers"), "{text}");

    let (output, text) = run_child(&[no_driver[0], no_driver[1], ("CI", "1".as_ref())]);
    assert!(!output.status.success() && text.contains("may not be skipped in CI"), "{text}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_loader_that_cannot_be_opened_is_diagnosed() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libvulkan.so.1"), "not a library").unwrap();
    let (output, text) = run_child(&[("LD_LIBRARY_PATH", folder.path().as_os_str())]);
    assert!(output.status.success() && text.contains("diagnosis: NoLoader") && text.contains("libvulkan1"), "{text}");
}

#[test]
fn validation_without_the_layer_is_an_error() {
    let Some(_) = testing::adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let settings = [("RADDLE_VULKAN_VALIDATION", "1".as_ref()), ("VK_LAYER_PATH", folder.path().as_os_str())];
    let (output, text) = run_child(&settings);
    assert!(!output.status.success() && text.contains("validation layer is not installed"), "{text}");
}
