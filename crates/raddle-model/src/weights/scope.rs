//! Claims tensors by their role, and undoes what their format does to them.

use super::Norm;
use super::gptq::Gptq;
use super::matrix::{Linear, Matrix};
use super::names::Role;
use crate::config::Config;
use crate::error::ErrorKind;
use crate::family::{Biases, Family, NormKind};
use crate::tensors::Tensors;

/// Whose conventions the tensors follow.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Gguf,
    Folder {
        /// What stands before the names of all but the output matrix.
        root: &'static str,
        /// What stands before that one's.
        head: &'static str,
        gptq: Option<Gptq>,
    },
}

impl Format {
    /// The name of a weight outside the layers, without `.weight`.
    pub fn stem(self, role: Role, family: Family) -> String {
        match (self, role.names(family)) {
            (Self::Gguf, (name, _)) => name.to_owned(),
            (Self::Folder { head, .. }, (_, name)) if matches!(role, Role::Output) => format!("{head}{name}"),
            (Self::Folder { root, .. }, (_, name)) => format!("{root}{name}"),
        }
    }
}

/// The tensors of one layer, or those outside the layers.
pub(super) struct Scope<'a> {
    pub tensors: &'a mut Tensors,
    pub config: &'a Config,
    pub format: Format,
    pub layer: Option<u32>,
}

impl Scope<'_> {
    pub fn stem(&self, role: Role) -> String {
        let family = self.config.family;
        match (self.layer, self.format, role.names(family)) {
            (None, format, _) => format.stem(role, family),
            (Some(layer), Format::Gguf, (name, _)) => format!("blk.{layer}.{name}"),
            (Some(layer), Format::Folder { root, .. }, (_, name)) => {
                format!("{root}{}.{layer}.{name}", if family == Family::Gpt2 { "h" } else { "layers" })
            }
        }
    }

    /// Whether the file has a tensor for `role`.
    pub fn has(&self, role: Role) -> bool {
        let stem = self.stem(role);
        ["", ".weight", ".qweight"].iter().any(|ending| self.tensors.contains(&format!("{stem}{ending}")))
    }

    /// Forgets a weight that the file may hold although the model never uses it.
    pub fn discard(&mut self, role: Role) {
        if self.has(role) {
            let start = format!("{}.", self.stem(role));
            self.tensors.discard(|name| name.starts_with(&start));
        }
    }

    /// The elements of a bare parameter.
    pub fn parameter(&mut self, role: Role, shape: &[u32]) -> Result<Vec<f32>, ErrorKind> {
        self.tensors.take(&self.stem(role), shape)?.values()
    }

    /// A bare parameter times `factor`.
    pub fn scaled_vector(&mut self, role: Role, len: u32, factor: f32) -> Result<Matrix, ErrorKind> {
        let values = self.parameter(role, &[len])?;
        Ok(Matrix::vector(self.stem(role), values.into_iter().map(|value| value * factor).collect()))
    }

    /// The tensor `name` plus `offset`.
    fn vector(&mut self, name: String, len: u32, offset: f32) -> Result<Matrix, ErrorKind> {
        let values = self.tensors.take(&name, &[len])?.values()?;
        Ok(Matrix::vector(name, values.into_iter().map(|value| value + offset).collect()))
    }

    pub fn norm(&mut self, role: Role, width: u32) -> Result<Norm, ErrorKind> {
        let (stem, kind) = (self.stem(role), self.config.family.traits().norm);
        let offset = if kind == NormKind::RmsFromOne && !matches!(self.format, Format::Gguf) { 1.0 } else { 0.0 };
        let weight = self.vector(format!("{stem}.weight"), width, offset)?;
        let bias = (kind == NormKind::Layer).then(|| self.vector(format!("{stem}.bias"), width, 0.0));
        Ok(Norm { weight, bias: bias.transpose()? })
    }

    pub fn table(&mut self, role: Role, rows: u32, cols: u32) -> Result<Matrix, ErrorKind> {
        Matrix::new(self.tensors.take(&format!("{}.weight", self.stem(role)), &[rows, cols])?, rows, cols)
    }

    pub fn linear(&mut self, role: Role, outputs: u32, inputs: u32) -> Result<Linear, ErrorKind> {
        let (stem, family) = (self.stem(role), self.config.family);
        let is_biased = match role {
            Role::Output => family == Family::Phi2,
            Role::Qkv | Role::Query | Role::Key | Role::Value => family.traits().biases >= Biases::Qkv,
            _ => family.traits().biases == Biases::All,
        };
        let linear = self.unbiased(&stem, outputs, inputs)?;
        let bias = is_biased.then(|| self.vector(format!("{stem}.bias"), outputs, 0.0));
        Ok(Linear { bias: bias.transpose()?, ..linear })
    }

    fn unbiased(&mut self, stem: &str, outputs: u32, inputs: u32) -> Result<Linear, ErrorKind> {
        let name = format!("{stem}.weight");
        match self.format {
            Format::Folder { gptq: Some(gptq), .. } if self.tensors.contains(&format!("{stem}.qweight")) => {
                gptq.claim(self.tensors, stem, outputs, inputs)
            }
            // GPT-2's layers keep a row for each input.
            Format::Folder { .. } if self.config.family == Family::Gpt2 && self.layer.is_some() => {
                Ok(Matrix::new(self.tensors.take(&name, &[inputs, outputs])?, inputs, outputs)?.transposed().into())
            }
            _ => Ok(Matrix::new(self.tensors.take(&name, &[outputs, inputs])?, outputs, inputs)?.into()),
        }
    }

    /// One matrix of every expert, stacked by rows. A file has them as one tensor, or as one each.
    pub fn experts(&mut self, role: Role, [count, outputs, inputs]: [u32; 3]) -> Result<Matrix, ErrorKind> {
        let pattern = self.stem(role);
        let whole = pattern.replace(".*", "");
        if whole == pattern || self.tensors.contains(&whole) {
            return Matrix::new(self.tensors.take(&whole, &[count, outputs, inputs])?, count * outputs, inputs);
        }
        let one = |expert: u32| {
            let stem = pattern.replace('*', &expert.to_string());
            match self.unbiased(&stem, outputs, inputs)? {
                Linear { column_order: None, matrix, .. } => Ok(matrix),
                _ => Err(ErrorKind::unsupported("desc_act", "true in a mixture of experts")),
            }
        };
        Matrix::stack(whole, (0..count).map(one).collect::<Result<_, _>>()?)
    }
}
