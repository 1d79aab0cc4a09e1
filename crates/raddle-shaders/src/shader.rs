//! A shader as a short description, and its text.

use std::fmt;
use std::hash::{Hash, Hasher};

use raddle_ir::Mode;

use crate::template;

/// The [`Part`] in `wgsl/NAME.wgsl`.
macro_rules! wgsl {
    ($name:literal) => {
        $crate::shader::Part {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/wgsl/", $name, ".wgsl")),
        }
    };
}
pub(crate) use wgsl;

/// A compute shader with every shape baked in. Equal shaders have equal source and equal kinds of bindings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub(crate) name: &'static str,
    pub(crate) subgroup_size: Option<u32>,
    /// WGSL's `enable` directives.
    pub(crate) extensions: &'static [&'static str],
    pub(crate) parts: Vec<Part>,
    pub(crate) constants: Vec<Constant>,
    /// The bindings, in order.
    pub(crate) declarations: Vec<Declaration>,
}

impl Shader {
    /// The kind of shader, for labels and profiles.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The complete WGSL, whose entry point is `main`.
    pub fn source(&self) -> String {
        let extensions = self.extensions.iter().map(|extension| format!("enable {extension};\n"));
        let constants = self.constants.iter().map(|constant| format!("const {constant} = {};\n", constant.value));
        let bindings = self.declarations.iter().enumerate();
        let bindings = bindings.map(|(index, declaration)| format!("@group(0) @binding({index}) {declaration};\n"));
        let parts = self.parts.iter().map(|part| template::expand(part.text, &self.constants));
        extensions.chain(constants).chain(bindings).chain(parts).collect()
    }

    /// The size that its subgroups must have, all of them full. It is always the device's only size, unless
    /// [`Subgroups::selectable`](crate::Subgroups) is set.
    pub fn subgroup_size(&self) -> Option<u32> {
        self.subgroup_size
    }

    /// Whether it has the functions that [`check_elements`](crate::check_elements) names.
    pub fn sets_elements(&self) -> bool {
        self.parts.contains(&wgsl!("elements"))
    }

    /// Declares the storage buffer at `binding` `read_write`, although the shader may only read it.
    pub fn declare_writable(&mut self, binding: usize) {
        if let Some(Declaration::Storage(_, _, mode)) = self.declarations.get_mut(binding) {
            *mode = Mode::Write;
        }
    }
}

/// A file of `wgsl/`, known by its name.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub name: &'static str,
    pub text: &'static str,
}

impl PartialEq for Part {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Part {}

impl Hash for Part {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// What a shader calls an operand: `x`, or `matrix_2` for one of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name(pub &'static str, pub Option<usize>);

impl From<&'static str> for Name {
    fn from(name: &'static str) -> Self {
        Self(name, None)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)?;
        self.1.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

/// `THREADS`, or `x_COLS` where it describes an operand. It displays as that identifier.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Constant {
    pub owner: Option<Name>,
    pub name: &'static str,
    pub value: Value,
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.owner.map_or(Ok(()), |owner| write!(f, "{owner}_"))?;
        f.write_str(self.name)
    }
}

/// A constant's value. A flag is a count of zero or one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Count(u32),
    FloatBits(u32),
    /// What a WGSL constructor makes of other values.
    Call(&'static str, Vec<Value>),
}

impl Value {
    pub fn call<const N: usize>(constructor: &'static str, counts: [u32; N]) -> Self {
        Self::Call(constructor, counts.map(Self::Count).into())
    }
}

impl From<u32> for Value {
    fn from(count: u32) -> Self {
        Self::Count(count)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Count(flag.into())
    }
}

impl From<f32> for Value {
    fn from(float: f32) -> Self {
        Self::FloatBits(float.to_bits())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Count(count) => write!(f, "{count}u"),
            Self::FloatBits(bits) => write!(f, "{:e}f", f32::from_bits(bits)),
            Self::Call(constructor, ref values) => {
                write!(f, "{constructor}({})", values.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// The variable behind a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Declaration {
    Extents,
    /// `NAME_data`, an array of a WGSL type.
    Storage(Name, &'static str, Mode),
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Extents => f.write_str("var<uniform> extents: vec4<u32>"),
            Self::Storage(name, element, Mode::Read) => write!(f, "var<storage, read> {name}_data: array<{element}>"),
            Self::Storage(name, element, Mode::Write) => {
                write!(f, "var<storage, read_write> {name}_data: array<{element}>")
            }
        }
    }
}
