//! Puts one launch together: its parts, constants and bindings.

use raddle_ir::{DType, Kernel, Mode, Operand, Rows};

use crate::features::{Features, Fragments};
use crate::launch::{Binding, Launch};
use crate::layout::{self, GROUP_ROWS, Layout, UNIT};
use crate::shader::{Constant, Declaration, Name, Part, Shader, Value, wgsl};

/// lavapipe silently ends an invocation's loops after 65,535 iterations in all. This leaves some for the short ones.
pub(crate) const MAX_ITERATIONS: u32 = 60_000;

/// The most bytes in a binding: every index of a half, and some way past the last, then fits 32 bits.
const MAX_BYTES: u64 = 1 << 32;

/// A kernel and the device that it is for.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub features: &'a Features,
    pub kernel: &'a Kernel,
}

impl<'a> Target<'a> {
    /// `None` if an operand is too large for 32-bit indices.
    pub fn new(features: &'a Features, kernel: &'a Kernel) -> Option<Self> {
        let fits = |operand: &Operand| operand.bytes(&kernel.capacity) <= MAX_BYTES;
        kernel.operands.iter().all(fits).then_some(Self { features, kernel })
    }

    pub fn cols(&self, position: usize) -> u32 {
        self.kernel.operands[position].ty.cols
    }

    /// The most rows that an operand may have.
    pub fn rows(&self, position: usize) -> u32 {
        self.kernel.operands[position].ty.rows.count(&self.kernel.capacity)
    }

    /// The size of a scratch of `vectors` times 16 bytes, if shaders can index it.
    pub fn scratch(vectors: u64) -> Option<u64> {
        vectors.checked_mul(16).filter(|&bytes| bytes <= MAX_BYTES)
    }

    /// Starts a shader named after its main part, with workgroups of `threads`.
    pub fn draft(self, main: Part, threads: u32) -> Draft<'a> {
        let shader = Shader {
            name: main.name,
            subgroup_size: None,
            extensions: &[],
            parts: vec![wgsl!("entry"), main],
            constants: Vec::with_capacity(64),
            declarations: Vec::new(),
        };
        Draft { target: self, shader, bindings: Vec::new(), threads }
    }
}

/// A launch in the making.
pub(crate) struct Draft<'a> {
    target: Target<'a>,
    shader: Shader,
    bindings: Vec<Binding>,
    threads: u32,
}

impl Draft<'_> {
    pub fn include(&mut self, part: Part) -> &mut Self {
        if !self.shader.parts.contains(&part) {
            self.shader.parts.push(part);
        }
        self
    }

    /// Defines the constant `name`.
    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) -> &mut Self {
        self.shader.constants.push(Constant { owner: None, name, value: value.into() });
        self
    }

    /// Defines the constant `owner_NAME`.
    pub fn describe(&mut self, owner: impl Into<Name>, name: &'static str, value: impl Into<Value>) -> &mut Self {
        self.shader.constants.push(Constant { owner: Some(owner.into()), name, value: value.into() });
        self
    }

    fn bind(&mut self, name: Name, element: &'static str, mode: Mode, binding: impl Fn(Mode) -> Binding) -> &mut Self {
        let mode = if self.target.features.mixed_access { mode } else { Mode::Write };
        self.shader.declarations.push(Declaration::Storage(name, element, mode));
        self.bindings.push(binding(mode));
        self
    }

    /// Binds the scratch as `name_data`.
    pub fn scratch(&mut self, name: &'static str, element: &'static str, mode: Mode) -> &mut Self {
        self.bind(name.into(), element, mode, Binding::Scratch)
    }

    /// Gives the shader an operand's shape, and `name_rows()`.
    pub fn shape(&mut self, name: impl Into<Name>, position: usize) -> &mut Self {
        let (name, target) = (name.into(), self.target);
        let extent = match target.kernel.operands[position].ty.rows {
            Rows::Extent(extent) if target.rows(position) > 1 => Some(extent),
            _ => None,
        };
        if let Some(extent) = extent {
            self.describe(name, "EXTENT", extent.index() as u32);
            if !self.bindings.contains(&Binding::Extents) {
                self.shader.declarations.push(Declaration::Extents);
                self.bindings.push(Binding::Extents);
            }
        }
        self.describe(name, "ROWS", target.rows(position)).describe(name, "COLS", target.cols(position));
        self.describe(name, "VARIES", extent.is_some())
    }

    /// Binds an operand as `name_data`, with its shape.
    pub fn operand(&mut self, name: impl Into<Name>, position: usize, element: &'static str) -> &mut Self {
        let (name, mode) = (name.into(), self.target.kernel.access(position).mode);
        self.shape(name, position).bind(name, element, mode, |mode| Binding::Operand(position, mode))
    }

    fn view(&mut self, name: Name, operand: &Operand) -> &mut Self {
        self.describe(name, "STRIDE", operand.stride).describe(name, "FIRST", operand.first_col)
    }

    /// An `F32` operand, read by `name(row, col)` and `name_quad(row, col)`.
    pub fn input(&mut self, name: impl Into<Name>, position: usize) -> &mut Self {
        let (name, operand) = (name.into(), &self.target.kernel.operands[position]);
        let aligned = (operand.stride | operand.first_col | operand.ty.cols).is_multiple_of(4);
        self.operand(name, position, "vec4<f32>").view(name, operand);
        self.describe(name, "INPUT", true).describe(name, "ALIGNED", aligned)
    }

    /// An `F32` operand that is not a view, written by `set_name(row, col, value)`.
    pub fn output(&mut self, name: &'static str, position: usize) -> &mut Self {
        self.operand(name, position, "f32").describe(name, "OUTPUT", true).describe(name, "ALIGNED", false)
    }

    /// The kernel's result, for a shader that writes only through `set_out_quad`, to runs of these `widths`.
    pub fn result_in_quads(&mut self, mut widths: impl Iterator<Item = u32>) -> &mut Self {
        if !widths.all(|width| width.is_multiple_of(4)) {
            return self.result();
        }
        self.operand("out", self.target.kernel.inputs, "vec4<f32>");
        self.describe("out", "OUTPUT", true).describe("out", "ALIGNED", true)
    }

    /// The kernel's result as the output `out`.
    pub fn result(&mut self) -> &mut Self {
        self.output("out", self.target.kernel.inputs)
    }

    /// Matrices or tables, read as `weights.wgsl` says. `None` if one has a layout that it cannot read.
    pub fn matrices(&mut self, matrices: impl IntoIterator<Item = (Name, usize)>) -> Option<&mut Self> {
        let mut body_vectors = 0;
        for (index, (name, position)) in matrices.into_iter().enumerate() {
            let operand = &self.target.kernel.operands[position];
            let (layout, format) = (Layout::of(&operand.ty), operand.ty.dtype.block_format());
            match operand.home {
                Some(home) if home == layout.home() => {}
                None if format.is_none() => {}
                _ => return None,
            }
            body_vectors = body_vectors.max(layout.unit_vectors);
            self.operand(name, position, "vec4<u32>").view(name, operand).describe(name, "MATRIX", index as u32);
            self.describe(name, "PACKED", operand.home.is_some()).describe(name, "BLOCKS", format.is_some());
            self.describe(name, "BITS", layout::bits(operand.ty.dtype));
            self.describe(name, "BF16", operand.ty.dtype == DType::BF16);
            for (constant, value) in layout.constants() {
                self.describe(name, constant, value);
            }
        }
        self.include(wgsl!("weights")).set("UNIT", UNIT).set("GROUP_ROWS", GROUP_ROWS);
        Some(self.set("BODY_VECTORS", body_vectors))
    }

    /// The shader uses subgroups.
    pub fn subgroups(&mut self) -> &mut Self {
        self.shader.subgroup_size = self.target.features.lanes();
        self
    }

    /// Adds the reductions of `team.wgsl`, over teams of `size` threads: a power of two.
    pub fn team(&mut self, size: u32) -> &mut Self {
        let shuffles = size.min(self.target.features.lanes().unwrap_or(1)).ilog2();
        if shuffles > 0 {
            self.subgroups();
        }
        self.include(wgsl!("team"))
            .set("TEAM", size)
            .set("SHUFFLES", shuffles)
            .set("EXCHANGES", size.ilog2() - shuffles)
    }

    /// The shader uses `f16`.
    pub fn halves(&mut self) -> &mut Self {
        self.shader.extensions = &["f16"];
        self
    }

    /// The shader uses cooperative matrices.
    pub fn fragments(&mut self, fragments: Fragments) -> &mut Self {
        self.shader.extensions = &["f16", "wgpu_cooperative_matrix"];
        self.subgroups().include(wgsl!("fragments")).set("SIDE", fragments.side)
    }

    /// Finishes a shader whose `element()` runs for `width` items in each live row of the operand at `domain`.
    pub fn for_each(mut self, domain: usize, width: u32) -> Option<Launch> {
        let items = self.target.rows(domain).checked_mul(width)?;
        self.include(wgsl!("each_element")).shape("domain", domain).set("WIDTH", width);
        let groups = items.div_ceil(self.threads);
        self.launch(groups)
    }

    /// Finishes a shader whose `run()` has `groups` workgroups. `None` if that or its bindings pass the limits.
    pub fn launch(mut self, groups: u32) -> Option<Launch> {
        let features = self.target.features;
        let height = groups.div_ceil(features.max_workgroups).max(1);
        let width = groups.div_ceil(height);
        let storage = self.bindings.iter().filter(|binding| **binding != Binding::Extents).count();
        let fits = height <= features.max_workgroups && storage <= features.max_storage_buffers as usize;
        let (threads, lanes) = (self.threads, self.shader.subgroup_size.unwrap_or(0));
        self.set("THREADS", threads).set("LANES", lanes).set("GRID_WIDTH", width).set("GROUPS", groups);
        fits.then_some(Launch { shader: self.shader, bindings: self.bindings, workgroups: [width, height, 1] })
    }
}
