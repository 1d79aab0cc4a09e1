//! Runs a graph one node after another.

use raddle_ir::{Extents, Graph, InputId, Origin, TensorId};

use crate::ops::{self, Gates};
use crate::value::Value;

/// A graph and its states.
pub struct Interpreter<'g> {
    graph: &'g Graph,
    /// By tensor. A state's current version is kept under the state's own id.
    values: Vec<Option<Value>>,
    gates: Gates,
}

impl<'g> Interpreter<'g> {
    /// Starts with every state at zero.
    pub fn new(graph: &'g Graph) -> Self {
        let values = graph.tensors().map(|(_, info)| {
            let bytes = match &info.origin {
                Origin::Weight(blob) => blob.bytes().to_vec(),
                Origin::State => vec![0; info.ty.bytes(&Extents::ONES) as usize],
                Origin::Input | Origin::Result | Origin::Version(_) => return None,
            };
            Some(Value { dtype: info.ty.dtype, cols: info.ty.cols as usize, bytes })
        });
        Self { graph, values: values.collect(), gates: Gates::Exact }
    }

    pub(crate) fn with_gates(self, gates: Gates) -> Self {
        Self { gates, ..self }
    }

    /// Runs every node and gives the outputs. The live row counts are those of the inputs.
    ///
    /// # Panics
    /// If an input that the graph uses is missing or has the wrong shape.
    pub fn run(&mut self, inputs: &[(InputId, Value)]) -> Vec<Value> {
        for (input, value) in inputs {
            self.values[input.0.index()] = Some(value.clone());
        }
        for (_, node) in self.graph.nodes() {
            let views = node.inputs.iter();
            let mut inputs: Vec<Value> = views
                .map(|view| self.value(view.tensor).columns(view.first_col as usize, view.cols as usize))
                .collect();
            if let Some((result, value)) = node.result.zip(ops::apply(&node.op, &mut inputs, self.gates)) {
                self.values[result.index()] = Some(value);
            }
            if let Some(state) = node.version.map(|version| self.graph.storage(version)) {
                let updated = node.inputs.iter().position(|input| self.graph.storage(input.tensor) == state);
                self.values[state.index()] = updated.map(|position| inputs.swap_remove(position));
            }
        }
        self.graph.outputs().iter().map(|&output| self.value(output).clone()).collect()
    }

    /// What `tensor` held at the end of the last run; for a state, its latest version.
    ///
    /// # Panics
    /// If it has not been given or computed.
    pub fn value(&self, tensor: TensorId) -> &Value {
        let value = self.values[self.graph.storage(tensor).index()].as_ref();
        value.unwrap_or_else(|| panic!("{} has no value", self.graph[tensor].name))
    }
}
