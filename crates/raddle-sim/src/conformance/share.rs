//! Which cases run on a software GPU, where compiling a shader takes most of a second.

use raddle_backend::DeviceKind;

/// The variable that takes the place of every share's stride. With 1, nothing is left out.
const VARIABLE: &str = "RADDLE_ONE_IN";

/// The cases of a list that run on a [software](DeviceKind::Software) device. Every other kind runs them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    stride: usize,
    first: usize,
}

impl Share {
    /// Every case.
    pub const WHOLE: Self = Self::one_in(1, 0);

    /// The case at `first`, and those a multiple of `stride` from it.
    ///
    /// # Panics
    /// If `stride` is zero.
    pub const fn one_in(stride: usize, first: usize) -> Self {
        assert!(stride > 0, "a stride is at least 1");
        Self { stride, first }
    }

    /// Whether the case at `index` runs on a device of this `kind`. `RADDLE_ONE_IN`, if set, replaces the stride.
    ///
    /// # Panics
    /// If that variable is not a whole number from 1.
    pub fn holds(self, index: usize, kind: DeviceKind) -> bool {
        let parse = |text: String| {
            let stride = text.parse().ok().filter(|&stride| stride > 0);
            stride.unwrap_or_else(|| panic!("{VARIABLE} holds {text:?}: write a whole number from 1"))
        };
        let stride = std::env::var(VARIABLE).map_or(self.stride, parse);
        kind != DeviceKind::Software || index % stride == self.first % stride
    }
}
