//! Every op against the interpreter, with all that the device has and with WebGPU's defaults.

use raddle_backend::Backend;
use raddle_sim::conformance::Share;
use raddle_wgpu::{Options, testing};

fn backend(options: &Options) -> Option<Box<dyn Backend>> {
    Some(Box::new(testing::adapter()?.open_with(options).unwrap()))
}

mod all_features {
    raddle_sim::conformance!(super::backend(&super::Options::default()), share: super::Share::one_in(5, 2));
}

mod minimal {
    raddle_sim::conformance!(super::backend(&super::Options::minimal()), share: super::Share::one_in(5, 3));
}
