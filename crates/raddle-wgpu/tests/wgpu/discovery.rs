//! That both backends agree about the devices that both reach.

use raddle_backend::{Backend, Usage};
use raddle_wgpu::testing;

#[test]
fn a_device_has_the_same_identity_and_kind_through_vulkan() {
    let Some(_) = testing::adapter().zip(raddle_vulkan::testing::adapter()) else { return };
    let (ours, theirs) = (raddle_wgpu::adapters().unwrap(), raddle_vulkan::adapters().unwrap());
    for (index, adapter) in ours.iter().enumerate() {
        assert_eq!(adapter.info().name, format!("wgpu:{index}"));
    }
    let best = theirs[0].info();
    let same = ours.iter().map(|adapter| adapter.info()).find(|info| info.identity == best.identity);
    let same = same.unwrap_or_else(|| panic!("{} is not among {ours:?}", best.identity));
    assert_eq!((same.kind, &same.product), (best.kind, &best.product));
}

#[test]
fn a_device_has_the_same_pools_through_vulkan() {
    let Some((ours, theirs)) = testing::adapter().zip(raddle_vulkan::testing::adapter()) else { return };
    let (ours, theirs) = (ours.open().unwrap(), theirs.open().unwrap());
    for usage in [Usage::Weights, Usage::Readback] {
        let [ours, theirs] = [ours.heap(usage), theirs.heap(usage)].map(Option::unwrap);
        assert_eq!((ours.id, ours.is_host_memory), (theirs.id, theirs.is_host_memory));
    }
}
