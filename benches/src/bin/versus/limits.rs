//! The speed that no engine can pass on given hardware.

use anyhow::Result;
use raddle_ir::{Extents, Op};
use raddle_model::{CacheSize, Model};

use crate::timing::Test;

#[derive(clap::Args)]
pub struct Limits {
    /// The hardware's memory bandwidth, for each row's share of the limit
    #[arg(long, value_name = "GB/s", requires = "arithmetic")]
    bandwidth: Option<f64>,
    /// Its arithmetic rate, in which a multiply-add counts as two
    #[arg(long, value_name = "GOP/s", requires = "bandwidth")]
    arithmetic: Option<f64>,
}

impl Limits {
    /// Tokens a second, if a step had only to read its matrices and cache once, or only to multiply by them: whichever
    /// takes longer. A prompt is one step.
    pub fn speed(&self, model: &Model, test: Test) -> Result<Option<f64>> {
        let Some((bandwidth, arithmetic)) = self.bandwidth.zip(self.arithmetic) else { return Ok(None) };
        let Test { depth, generated, sequences, prompt } = test;
        let (tokens, mean_context) = (prompt.max(sequences), depth + (prompt + generated).div_ceil(2));
        let io = model.graph(CacheSize::new(depth + prompt + generated, sequences, tokens))?;
        let live = Extents::ONES.with(io.tokens, tokens).with(io.sequences, sequences).with(io.outputs, sequences);

        let (mut bytes, mut operations) = (0.0, 0.0);
        for (_, node) in io.graph.nodes() {
            let kernel = io.graph.kernel(node, live, |_| None);
            let touched = |operand| kernel.touched_bytes(operand, &live, mean_context);
            bytes += match node.op {
                Op::MatMul | Op::Experts(_) => node.op.matrices().into_iter().map(touched).sum(),
                Op::Attention { .. } | Op::DeltaRule(_) if prompt == 0 => kernel.cost(&live, mean_context).bytes,
                Op::Attention { .. } => 0.0,
                _ => continue,
            };
            operations += kernel.cost(&live, mean_context).operations;
        }
        Ok(Some(f64::from(tokens) * 1e9 / (bytes / bandwidth).max(operations / arithmetic)))
    }
}
