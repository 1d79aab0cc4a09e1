//! What a device offers to kernels.

/// What a device offers to kernels. A backend fills it in, and enables on the device all that it names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Features {
    /// Subgroups in compute shaders, with the basic, arithmetic, ballot and shuffle operations.
    pub subgroups: Option<Subgroups>,
    /// WGSL's `f16`, in arithmetic and in every kind of memory.
    pub f16: bool,
    /// `dot4I8Packed` is an instruction of the hardware.
    pub int8_dot: bool,
    /// The shapes of the subgroup-wide cooperative matrices that multiply `f16` by `f16` into `f32`.
    pub matrices: Vec<MatrixShape>,
    /// Kernels may make matrices of what their lanes hold. That works anywhere, but only pays where the backend
    /// replaces the functions that [`check_elements`](crate::check_elements) names.
    pub lane_elements: bool,
    /// The most workgroup memory in one shader.
    pub shared_bytes: u32,
    /// The most invocations in a workgroup, which is also the most along its first dimension.
    pub max_invocations: u32,
    /// The most workgroups along each dimension of a launch.
    pub max_workgroups: u32,
    /// The most storage buffers in one shader.
    pub max_storage_buffers: u32,
    /// The most bytes in one of them. Where a kernel's quickest way needs a larger scratch, it takes another.
    pub max_binding_bytes: u64,
    /// Streaming multiprocessors, compute units or execution cores, if the device tells.
    pub compute_units: Option<u32>,
    /// A loop runs for as long as its shader says. Software devices cut loops short.
    pub long_loops: bool,
}

impl Features {
    /// WebGPU's default limits, and nothing optional.
    pub const MINIMAL: Self = Self {
        subgroups: None,
        f16: false,
        int8_dot: false,
        matrices: Vec::new(),
        lane_elements: false,
        shared_bytes: 16384,
        max_invocations: 256,
        max_workgroups: 65535,
        max_storage_buffers: 8,
        max_binding_bytes: 128 << 20,
        compute_units: None,
        long_loops: false,
    };
}

/// The sizes that a device's subgroups may have: powers of two from 4 to 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subgroups {
    /// The smallest.
    pub min: u32,
    /// The largest.
    pub max: u32,
    /// The backend can give a pipeline any one size in that range. Where `min` equals `max` this does not matter.
    pub selectable: bool,
}

/// A cooperative multiplication of an `m` by `k` matrix with a `k` by `n` one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    /// Rows of the result.
    pub m: u32,
    /// Columns of the result.
    pub n: u32,
    /// The length of the sums.
    pub k: u32,
}

/// Cooperative matrices as the kernels use them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragments {
    /// Rows and columns of each. WGSL has only square ones.
    pub side: u32,
    /// The size of the subgroup that holds one.
    pub lanes: u32,
}

impl Features {
    /// The subgroup size that kernels are written for, if they can count on one.
    pub(crate) fn lanes(&self) -> Option<u32> {
        let Subgroups { min, max, selectable } = self.subgroups?;
        (selectable || min == max).then_some(32.min(max).max(min))
    }

    pub(crate) fn fragments(&self) -> Option<Fragments> {
        let lanes = self.lanes().filter(|_| self.f16)?;
        // A lane must get a whole number of quads of one row.
        let suits = |&side: &u32| {
            self.matrices.contains(&MatrixShape { m: side, n: side, k: side })
                && (side..=side * side / 4).contains(&lanes)
        };
        [16, 8].into_iter().find(suits).map(|side| Fragments { side, lanes })
    }

    /// The matrices, if kernels may make them of their lanes' elements: eight each, as `elements.wgsl` has it.
    pub(crate) fn lane_fragments(&self) -> Option<Fragments> {
        self.fragments().filter(|&Fragments { side, lanes }| self.lane_elements && side * side == 8 * lanes)
    }

    /// The compute units, or a guess that suits an integrated GPU.
    pub(crate) fn cores(&self) -> u32 {
        self.compute_units.unwrap_or(16).max(1)
    }

    /// The workgroup size nearest to `wanted` that holds whole subgroups and that the device allows.
    pub(crate) fn threads(&self, wanted: u32) -> u32 {
        wanted.max(self.lanes().unwrap_or(1)).min(1 << self.max_invocations.max(1).ilog2())
    }
}
