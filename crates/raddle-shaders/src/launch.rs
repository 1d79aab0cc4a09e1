//! What a kernel is lowered to.

use raddle_ir::Mode;

use crate::shader::Shader;

/// A kernel as launches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

impl Lowered {
    /// These launches and then those of `next`, in one scratch.
    pub(crate) fn then(mut self, next: impl Into<Self>) -> Self {
        let next = next.into();
        self.launches.extend(next.launches);
        Self { scratch_bytes: self.scratch_bytes.max(next.scratch_bytes), ..self }
    }
}

impl From<Launch> for Lowered {
    fn from(launch: Launch) -> Self {
        Self { scratch_bytes: 0, launches: vec![launch] }
    }
}
