//! The weights of feed-forward blocks and of experts.

use super::{Linear, Matrix, Norm, Role, Scope};
use crate::config::{Config, Experts};
use crate::error::ErrorKind;
use crate::family::Family;

/// The block that every token goes through.
#[derive(Debug)]
pub(crate) struct Dense {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    /// One row, whose sigmoid multiplies the result.
    pub share: Option<Linear>,
    pub after: Option<Norm>,
}

/// Experts, each matrix of which is a stack.
#[derive(Debug)]
pub(crate) struct Routed {
    pub sizes: Experts,
    pub router: Linear,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub scales: Option<Matrix>,
    pub norms: Option<RoutedNorms>,
}

/// The norms of experts that do not share the dense block's.
#[derive(Debug)]
pub(crate) struct RoutedNorms {
    pub router: Norm,
    pub before: Norm,
    pub after: Norm,
}

impl Scope<'_> {
    pub(super) fn dense(&mut self, width: u32) -> Result<Dense, ErrorKind> {
        let &Config { family, hidden, experts, .. } = self.config;
        let (gate, up) = if family == Family::Phi3 {
            let both = self.linear(Role::GateUp, 2 * width, hidden)?;
            (Some(both.part("gate", 0..width, 2 * width)), both.part("up", width..2 * width, 2 * width))
        } else {
            let gate = family.traits().has_ffn_gate.then(|| self.linear(Role::Gate, width, hidden)).transpose()?;
            (gate, self.linear(Role::Up, width, hidden)?)
        };
        let has_own_norm = family == Family::Gemma4 && experts.is_some();
        Ok(Dense {
            gate,
            up,
            down: self.linear(Role::Down, hidden, width)?,
            share: (family == Family::Qwen35Moe).then(|| self.linear(Role::DenseGate, 1, hidden)).transpose()?,
            after: has_own_norm.then(|| self.norm(Role::AfterDenseNorm, hidden)).transpose()?,
        })
    }

    pub(super) fn routed(&mut self, sizes: Experts) -> Result<Routed, ErrorKind> {
        let (Experts { count, width, .. }, hidden) = (sizes, self.config.hidden);
        let router = self.linear(Role::Router, count, hidden)?;
        let (gate, up) = if self.has(Role::ExpertsGateUp) {
            let both = self.experts(Role::ExpertsGateUp, [count, 2 * width, hidden])?;
            (both.part("gate", 0..width, 2 * width), both.part("up", width..2 * width, 2 * width))
        } else {
            let shape = [count, width, hidden];
            (self.experts(Role::ExpertsGate, shape)?, self.experts(Role::ExpertsUp, shape)?)
        };
        let down = self.experts(Role::ExpertsDown, [count, hidden, width])?;
        let is_gemma = self.config.family == Family::Gemma4;
        let scales = is_gemma.then(|| self.scaled_vector(Role::ExpertsScale, count, 1.0)).transpose()?;
        Ok(Routed { sizes, router, gate, up, down, scales, norms: is_gemma.then(|| self.routed_norms()).transpose()? })
    }

    fn routed_norms(&mut self) -> Result<RoutedNorms, ErrorKind> {
        let hidden = self.config.hidden;
        let weight = self.scaled_vector(Role::RouterNorm, hidden, (hidden as f32).sqrt().recip())?;
        Ok(RoutedNorms {
            router: Norm { weight, bias: None },
            before: self.norm(Role::ExpertsNorm, hidden)?,
            after: self.norm(Role::AfterExpertsNorm, hidden)?,
        })
    }
}
