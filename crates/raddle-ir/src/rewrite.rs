//! Making a new graph from an old one, node by node.

use crate::graph::{Graph, GraphError, Node, NodeId, Origin, OutputId, StageId};
use crate::op::Op;
use crate::tensor::{TensorId, TensorType, View};

/// Rebuilds a graph with some nodes replaced, checking each new node as the builder does.
///
/// Inputs, weights, states and outputs keep their ids. A view from the old graph may be used wherever one is
/// expected, and stands for whatever has [replaced](Self::replace) it.
pub struct Rewriter<'g> {
    old: &'g Graph,
    new: Graph,
    replacements: Vec<Option<View>>,
    added_outputs: Vec<View>,
}

impl<'g> Rewriter<'g> {
    /// Begins with all of `old`'s tensors and none of its nodes.
    pub fn new(old: &'g Graph) -> Self {
        let new = Graph {
            extents: old.extents.clone(),
            stages: old.stages.clone(),
            tensors: old.tensors.clone(),
            is_usable: old
                .tensors
                .iter()
                .map(|info| !matches!(info.origin, Origin::Result | Origin::Version(_)))
                .collect(),
            ..Graph::default()
        };
        Self { old, new, replacements: vec![None; old.tensors.len()], added_outputs: Vec::new() }
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.new
    }

    /// Declares a new weight or state.
    pub fn declare(&mut self, name: &str, ty: TensorType, origin: Origin) -> Result<View, GraphError> {
        self.new.declare(name, ty, origin).map(|tensor| self.new.view(tensor))
    }

    /// Appends a node of the old graph as it is, if what has replaced its inputs leaves its result as it was.
    pub fn keep(&mut self, id: NodeId) -> Result<(), GraphError> {
        let node = &self.old[id];
        let inputs: Vec<View> = node.inputs.iter().map(|&input| self.resolve(input)).collect();
        let before =
            (node.result.map(|result| self.old[result].ty), node.version.map(|version| self.old.storage(version)));
        let is_unchanged = self.new.admit(&node.name, &node.op, &inputs)? == before;
        let was_kept = |tensor: &TensorId| std::mem::replace(&mut self.new.is_usable[tensor.index()], true);
        if !is_unchanged || node.result.iter().chain(&node.version).any(was_kept) {
            let problem = "it cannot be kept twice, or with inputs that change its type or its state".to_owned();
            return Err(GraphError { place: node.name.clone(), problem });
        }
        self.new.nodes.push(Node { inputs, ..node.clone() });
        Ok(())
    }

    /// Appends a new node in the stage of `like` and under its name (numbered after the first), and gives its
    /// result, or else the new version of the state that it updates.
    pub fn push(&mut self, like: &Node, op: Op, inputs: &[View]) -> Result<View, GraphError> {
        let inputs: Vec<View> = inputs.iter().map(|&input| self.resolve(input)).collect();
        let namesakes = self.new.nodes.iter().rev().take_while(|node| node.name.split('#').next() == Some(&like.name));
        let name = match namesakes.count() {
            0 => like.name.clone(),
            count => format!("{}#{count}", like.name),
        };
        let node = self.new.push(name, op, inputs, like.stage)?;
        let tensor = node.result.or(node.version).expect("every op has a result or updates a state");
        Ok(self.new.view(tensor))
    }

    /// From now on, `with` stands for the old graph's `tensor`.
    pub fn replace(&mut self, tensor: TensorId, with: View) {
        self.replacements[tensor.index()] = Some(with);
    }

    /// Gives the new graph one more output, after the old graph's.
    pub fn output(&mut self, view: View) -> OutputId {
        self.added_outputs.push(self.resolve(view));
        OutputId::new(self.old.outputs.len() + self.added_outputs.len() - 1)
    }

    /// What `view` stands for in the new graph.
    pub fn resolve(&self, view: View) -> View {
        let replacement = self.replacements.get(view.tensor.index()).copied().flatten();
        replacement.map_or(view, |replacement| replacement.columns(view.first_col, view.cols))
    }

    /// The new graph. An output that has become a view gets a node at the end that copies it.
    pub fn finish(mut self) -> Result<Graph, GraphError> {
        let producers = self.old.producers();
        for &output in &self.old.outputs {
            let producer = producers[output.index()].expect("an output is a node's result");
            self.new.add_output(self.resolve(self.old.view(output)), self.old[producer].stage)?;
        }
        for view in self.added_outputs {
            self.new.add_output(view, StageId::new(self.old.stages.len().saturating_sub(1)))?;
        }
        Ok(self.new)
    }
}
