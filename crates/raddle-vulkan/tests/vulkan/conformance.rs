//! Every op against the interpreter, with all that the device has and with nothing optional.

use raddle_backend::Backend;
use raddle_sim::conformance::{Required, Share, Suite, assert_conforms};
use raddle_vulkan::{Features, Options, testing};

fn backend(options: &Options) -> Option<Box<dyn Backend>> {
    Some(Box::new(testing::adapter()?.open_with(options).unwrap()))
}

mod all_features {
    raddle_sim::conformance!(super::backend(&super::Options::default()));
}

mod minimal {
    raddle_sim::conformance!(super::backend(&super::Options::minimal()), share: super::Share::one_in(5, 0));
}

/// Most GPUs get the kernels with integer dot products, which a software rasterizer would never be given.
#[test]
fn matmul_by_integer_dot_products() {
    let Some(adapter) = testing::adapter() else { return };
    let features = Some(Features { int8_dot: true, matrices: Vec::new(), ..adapter.info().features.clone() });
    let options = Options { features, ..Options::default() };
    for suite in [Suite::MatMul, Suite::FusedMatMul, Suite::Experts] {
        assert_conforms(
            backend(&options).unwrap(),
            suite,
            Required::Ops(&["matmul", "fused_matmul", "experts", "fused_experts"]),
            // Of each weight format's four shapes, one that streams and one in tiles.
            Share::one_in(2, 1),
        );
    }
}

/// NVIDIA's GPUs get the kernels whose lanes make matrices. Elsewhere the backend's trial must find that it may not
/// shorten them. One compute unit makes the cases large enough for each kind of tile.
#[test]
fn matmul_by_lane_elements() {
    let Some(adapter) = testing::adapter().filter(|adapter| !adapter.info().features.matrices.is_empty()) else {
        return;
    };
    let features = Some(Features { lane_elements: true, compute_units: Some(1), ..adapter.info().features.clone() });
    let options = Options { features, ..Options::default() };
    for (suite, ops) in [(Suite::FusedMatMul, &["fused_matmul"]), (Suite::Experts, &["experts"])] {
        assert_conforms(backend(&options).unwrap(), suite, Required::Ops(ops), Share::one_in(5, 2));
    }
}

/// No case has enough queries for a large GPU to take the largest tiles, or to leave a short context in one piece.
#[test]
fn attention_on_one_compute_unit() {
    let Some(adapter) = testing::adapter() else { return };
    let features = Some(Features { compute_units: Some(1), ..adapter.info().features.clone() });
    let options = Options { features, ..Options::default() };
    assert_conforms(backend(&options).unwrap(), Suite::Attention, Required::PlainOps, Share::one_in(22, 4));
}
