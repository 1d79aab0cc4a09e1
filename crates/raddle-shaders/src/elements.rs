//! Cooperative matrices that are made of the elements in each lane's registers.

use raddle_ir::{Extents, Kernel, Mode, Op};

use crate::draft::{Draft, Target};
use crate::features::{Features, Fragments};
use crate::launch::Launch;
use crate::shader::wgsl;

/// The workgroup memory that `elements.wgsl` takes for each thread.
pub(crate) const THREAD_BYTES: u32 = 16;

impl Draft<'_> {
    /// Adds cooperative matrices with `left_of()` and `right_of()`.
    pub fn elements(&mut self, fragments: Fragments) -> &mut Self {
        self.fragments(fragments).include(wgsl!("elements")).set("LANE_ROWS", fragments.side / 8)
    }
}

/// A launch that tells whether a backend may replace the shaders' functions `left_of` and `right_of`, or `None` if no
/// kernel has them.
///
/// Each takes two `vec4<f16>` and returns a cooperative matrix. The replacement makes those eight numbers the calling
/// lane's elements, whose places in the matrix are the driver's choice. Compiled with it, the launch writes a `u32` of
/// its scratch for each lane of a subgroup. All are 1 if the places are those that the kernels expect.
pub fn check_elements(features: &Features) -> Option<Launch> {
    let kernel = Kernel { op: Op::MatMul, operands: Vec::new(), inputs: 0, capacity: Extents::ONES };
    let fragments = features.lane_fragments()?;
    let mut draft = Target::new(features, &kernel)?.draft(wgsl!("check_elements"), fragments.lanes);
    draft.elements(fragments).scratch("verdicts", "u32", Mode::Write);
    draft.launch(1)
}
