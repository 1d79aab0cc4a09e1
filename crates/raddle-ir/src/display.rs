//! Graphs as text and as DOT.

use std::fmt;

use petgraph::dot::{Config, Dot};

use crate::graph::{Graph, Origin};
use crate::op::Op;
use crate::paging::AttentionOutput;
use crate::tensor::{Rows, TensorType, View};

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(rows) => rows.fmt(f),
            Self::Extent(extent) => extent.fmt(f),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}, {}]", self.dtype, self.rows, self.cols)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::GetRows { first: first @ 1.. } => write!(f, "<from row {first}>"),
            Self::Route { count } => write!(f, "<{count}>"),
            Self::Experts(mixture) => write!(f, "<{}..{}>", mixture.first, mixture.first.saturating_add(mixture.held)),
            Self::Rope { pairing, .. } => write!(f, "<{pairing:?}>"),
            Self::KvWrite(paging) if paging.first_page > 0 => write!(f, "<from page {}>", paging.first_page),
            Self::Attention { paging, output: AttentionOutput::Partial, .. } => {
                write!(f, "<partial, from page {}>", paging.first_page)
            }
            Self::FusedNorm { then, .. } => write!(f, "<{then:?}>"),
            Self::FusedMatMul(fusion) => {
                let norm = if fusion.norm.is_some() { "norm, " } else { "" };
                write!(f, "<{norm}{:?}, {:?}>", fusion.segments, fusion.epilogue)
            }
            Self::FusedAttention(fusion) => {
                let has_norm = fusion.norms.iter().any(Option::is_some);
                let parts = [(has_norm, "norm"), (fusion.rope.is_some(), "rope"), (fusion.writes, "write")];
                let parts = Vec::from_iter(parts.into_iter().filter_map(|(is_there, part)| is_there.then_some(part)));
                write!(f, "<{}>", parts.join(", "))
            }
            _ => Ok(()),
        }
    }
}

/// One line for each extent, declared tensor, node and output.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, name) in self.extents.iter().enumerate() {
            writeln!(f, "e{index} = extent {name:?}")?;
        }
        let consumers = self.consumers();
        for (id, info) in self.tensors().filter(|(id, _)| !consumers[id.index()].is_empty()) {
            let kind = match info.origin {
                Origin::Input => "input",
                Origin::Weight(_) => "weight",
                Origin::State => "state",
                Origin::Result | Origin::Version(_) => continue,
            };
            writeln!(f, "{id}: {} = {kind} {:?}", info.ty, info.name)?;
        }
        let mut stage = None;
        for node in &self.nodes {
            if stage.replace(node.stage) != Some(node.stage) {
                writeln!(f, "stage {:?}", self.stages[node.stage.index()])?;
            }
            let defined: Vec<String> =
                node.result.iter().chain(&node.version).map(|&id| format!("{id}: {}", self[id].ty)).collect();
            let inputs: Vec<String> = node.inputs.iter().map(|&input| self.view_text(input)).collect();
            writeln!(f, "  {} = {}({})", defined.join(", "), node.op, inputs.join(", "))?;
        }
        self.outputs.iter().try_for_each(|output| writeln!(f, "output {output}"))
    }
}

impl Graph {
    fn view_text(&self, view: View) -> String {
        if view == self.view(view.tensor) {
            view.tensor.to_string()
        } else {
            format!("{}[{}..{}]", view.tensor, view.first_col, view.first_col + view.cols)
        }
    }

    /// The graph in Graphviz's language. A node lists the inputs, weights and states that it uses.
    pub fn to_dot(&self) -> String {
        let flow = self.dataflow();
        let label = |text: String| format!("label = \"{}\"", dot_escape(&text));
        let edge = |_, edge: petgraph::graph::EdgeReference<'_, _>| {
            let tensor: crate::TensorId = *edge.weight();
            label(self[tensor].ty.to_string())
        };
        let node = |_, (_, &id): (_, &crate::NodeId)| {
            let declared = self[id].inputs.iter().map(|input| &self[input.tensor]);
            let declared = declared.filter(|info| !matches!(info.origin, Origin::Result | Origin::Version(_)));
            let lines = declared.map(|info| format!("\n{}: {}", info.name, info.ty));
            label(self[id].name.clone() + &lines.collect::<String>()) + ", shape = box"
        };
        Dot::with_attr_getters(&flow, &[Config::NodeNoLabel, Config::EdgeNoLabel], &edge, &node).to_string()
    }
}

/// `text` as it must stand between the quotes of a DOT label in order to show as itself.
pub fn dot_escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n")
}
