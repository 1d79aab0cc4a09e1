//! Puts one launch together: its parts, constants and bindings.

use raddle_ir::{Kernel, Mode, Operand, Rows};

use crate::features::{Features, Fragments};
use crate::launch::{Binding, Launch};
use crate::shader::{Constant, Declaration, Name, Part, Shader, Value, wgsl};

/// lavapipe silently ends an invocation's loops after 65,535 iterations in all. This leaves some for the short ones.
pub(crate) const MAX_ITERATIONS: u32 = 60_000;

/// The most bytes in a binding: every index of a half, and some way past the last, then fits 32 bits.
const MAX_BYTES: u64 = 1 << 32;

/// Where a tensor that a shader names lies.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    /// It is the kernel's operand at this position.
    Operand(usize),
    /// At the start of the scratch, with `choices` rows for each row of `like`.
    Slots { like: Operand, choices: u32 },
    /// A matrix that an earlier launch has put into the scratch, from the vector `start` on.
    Repacked { matrix: Operand, start: u32 },
}

impl From<usize> for Site {
    fn from(position: usize) -> Self {
        Self::Operand(position)
    }
}

impl Site {
    fn copies(self) -> u32 {
        if let Self::Slots { choices, .. } = self { choices } else { 1 }
    }
}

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

    pub fn operand(&self, site: impl Into<Site>) -> Operand {
        match site.into() {
            Site::Operand(position) => self.kernel.operands[position],
            Site::Slots { like: operand, .. } | Site::Repacked { matrix: operand, .. } => operand,
        }
    }

    pub fn cols(&self, site: impl Into<Site>) -> u32 {
        self.operand(site).ty.cols
    }

    /// The most rows that a tensor may have.
    pub fn rows(&self, site: impl Into<Site>) -> u32 {
        let site = site.into();
        self.operand(site).ty.rows.count(&self.kernel.capacity).saturating_mul(site.copies())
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

impl<'a> Draft<'a> {
    pub fn target(&self) -> Target<'a> {
        self.target
    }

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
        self.shader.declarations.push(Declaration::Storage(name, element, mode));
        self.bindings.push(binding(mode));
        self
    }

    /// Binds the scratch as `name_data`.
    pub fn scratch(&mut self, name: &'static str, element: &'static str, mode: Mode) -> &mut Self {
        self.bind(name.into(), element, mode, Binding::Scratch)
    }

    /// Gives the shader a tensor's shape, and `name_rows()`.
    pub fn shape(&mut self, name: impl Into<Name>, site: impl Into<Site>) -> &mut Self {
        let (name, site, target) = (name.into(), site.into(), self.target);
        let extent = match target.operand(site).ty.rows {
            Rows::Extent(extent) if target.rows(site) > site.copies() => Some(extent),
            _ => None,
        };
        if let Some(extent) = extent {
            self.describe(name, "EXTENT", extent.index() as u32).describe(name, "COPIES", site.copies());
            if !self.bindings.contains(&Binding::Extents) {
                self.shader.declarations.push(Declaration::Extents);
                self.bindings.push(Binding::Extents);
            }
        }
        self.describe(name, "ROWS", target.rows(site)).describe(name, "COLS", target.cols(site));
        self.describe(name, "VARIES", extent.is_some())
    }

    /// An operand is bound as the kernel declares it, and the scratch for `mode`.
    fn tensor(&mut self, name: Name, site: Site, element: &'static str, mode: Mode) -> &mut Self {
        self.shape(name, site);
        let Site::Operand(position) = site else { return self.bind(name, element, mode, Binding::Scratch) };
        self.bind(name, element, self.target.kernel.access(position).mode, |mode| Binding::Operand(position, mode))
    }

    /// Binds a tensor as `name_data`, with its shape.
    pub fn operand(&mut self, name: impl Into<Name>, site: impl Into<Site>, element: &'static str) -> &mut Self {
        self.tensor(name.into(), site.into(), element, Mode::Read)
    }

    /// Binds an operand that this launch only reads, even if another launch of the kernel writes it.
    pub fn read_only(&mut self, name: &'static str, position: usize, element: &'static str) -> &mut Self {
        self.shape(name, position).bind(name.into(), element, Mode::Read, |mode| Binding::Operand(position, mode))
    }

    /// Says where a view lies in its tensor.
    pub fn view(&mut self, name: impl Into<Name>, operand: &Operand) -> &mut Self {
        let name = name.into();
        self.describe(name, "STRIDE", operand.stride).describe(name, "FIRST", operand.first_col)
    }

    /// An `F32` tensor, read by `name(row, col)` and `name_quad(row, col)`.
    pub fn input(&mut self, name: impl Into<Name>, site: impl Into<Site>) -> &mut Self {
        let (name, site) = (name.into(), site.into());
        let operand = self.target.operand(site);
        let aligned = (operand.stride | operand.first_col | operand.ty.cols).is_multiple_of(4);
        self.operand(name, site, "vec4<f32>").view(name, &operand);
        self.describe(name, "INPUT", true).describe(name, "ALIGNED", aligned)
    }

    /// An `F32` tensor that is not a view, written by `set_name(row, col, value)`.
    pub fn output(&mut self, name: &'static str, site: impl Into<Site>) -> &mut Self {
        self.tensor(name.into(), site.into(), "f32", Mode::Write);
        self.describe(name, "OUTPUT", true).describe(name, "ALIGNED", false)
    }

    /// The output `out`, for a shader that writes only through `set_out_quad`, to runs of these `widths`.
    pub fn output_in_quads(&mut self, site: impl Into<Site>, mut widths: impl Iterator<Item = u32>) -> &mut Self {
        if !widths.all(|width| width.is_multiple_of(4)) {
            return self.output("out", site);
        }
        self.tensor("out".into(), site.into(), "vec4<f32>", Mode::Write);
        self.describe("out", "OUTPUT", true).describe("out", "ALIGNED", true)
    }

    /// The kernel's result, as [`output_in_quads`](Self::output_in_quads).
    pub fn result_in_quads(&mut self, widths: impl Iterator<Item = u32>) -> &mut Self {
        self.output_in_quads(self.target.kernel.inputs, widths)
    }

    /// The kernel's result as the output `out`.
    pub fn result(&mut self) -> &mut Self {
        self.output("out", self.target.kernel.inputs)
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

    /// Finishes a shader whose `element()` runs for `width` items in each live row of `domain`.
    pub fn for_each(mut self, domain: impl Into<Site>, width: u32) -> Option<Launch> {
        let domain = domain.into();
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
