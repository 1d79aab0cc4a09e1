//! Raddle's GPU kernels and the choice among them, free of any GPU API.

mod features;

pub use features::{Features, MatrixShape, Subgroups};
use raddle_ir::{HomeLayout, Kernel, MatrixUse, Mode, TensorType};

/// The layout in which the kernels want a weight of type `ty`, or `None` for rows as the file has them.
pub fn home_layout(_features: &Features, _ty: &TensorType, _usage: MatrixUse) -> Option<HomeLayout> {
    None
}

/// Packs one group of a weight into its [`home_layout`].
pub fn pack(_ty: &TensorType, _rows: &[u8], _group: &mut [u8]) {}

/// The launches that compute `kernel`, or `None` if the device cannot. It assembles no text.
pub fn lower(_features: &Features, _kernel: &Kernel) -> Option<Lowered> {
    None
}

/// A kernel as launches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lowered {
    /// The size of [`Binding::Scratch`]: a multiple of 16.
    pub scratch_bytes: u64,
    /// In order, with a barrier between each and the next.
    pub launches: Vec<Launch>,
}

/// One dispatch of one shader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// What to run.
    pub shader: Shader,
    /// What `@group(0) @binding(i)` is. An operand or the scratch may appear more than once.
    pub bindings: Vec<Binding>,
    /// The grid, which covers the kernel's capacity.
    pub workgroups: [u32; 3],
}

/// What a shader's binding refers to. A storage buffer is bound over its whole region, rounded up to 16 bytes, and
/// is declared `read` or `read_write` as its [`Mode`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binding {
    /// A uniform `vec4<u32>` with the live row counts, which the backend writes for each run.
    Extents,
    /// The kernel's operand at this position, as a storage buffer.
    Operand(usize, Mode),
    /// The kernel's scratch, as a storage buffer.
    Scratch(Mode),
}

/// A compute shader with every shape baked in. Equal shaders have equal source and equal kinds of bindings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    name: &'static str,
    subgroup_size: Option<u32>,
}

impl Shader {
    /// The kind of shader, for labels and profiles.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The complete WGSL, whose entry point is `main`.
    pub fn source(&self) -> String {
        String::new()
    }

    /// The size that its subgroups must have, all of them full. It is always the device's only size, unless
    /// [`Subgroups::selectable`] is set.
    pub fn subgroup_size(&self) -> Option<u32> {
        self.subgroup_size
    }
}
