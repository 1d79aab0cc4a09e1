//! The parts of a layer that treat each token on its own.

use raddle_ir::{Activation, Builder, Experts, Tensor};

use crate::config::Config;
use crate::weights::{Dense, Layer, Linear, Matrix, Norm, Routed};

#[derive(Clone, Copy)]
pub(super) struct Decoder<'g> {
    pub g: &'g Builder,
    pub config: &'g Config,
}

impl<'g> Decoder<'g> {
    /// The residual stream after `layer`, from the stream `x` before it and the `heads` that its mixer gave.
    pub fn finish_layer(
        self,
        layer: &Layer,
        x: Tensor<'g>,
        heads: Tensor<'g>,
        mixer_input: impl FnOnce() -> Tensor<'g>,
        own_embedding: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let h = x + self.optional_norm(self.linear(heads, &layer.mixer_output), layer.after_mixer.as_ref());
        let normed = layer.ffn_norm.as_ref().map_or_else(mixer_input, |norm| self.norm(h, norm));
        let dense = layer.dense.as_ref().map(|dense| self.dense(normed, dense));
        let routed = layer.routed.as_ref().map(|routed| self.routed(h, normed, routed));
        let results = dense.into_iter().chain(routed);
        let mut x = match &layer.after_ffn {
            Some(norm) => results.reduce(|dense, routed| dense + routed).map_or(h, |sum| h + self.norm(sum, norm)),
            None => results.fold(h, |sum, result| sum + result),
        };
        if let (Some(weights), Some(embedding)) = (&layer.embedding, own_embedding) {
            let gated = self.linear(x, &weights.gate).activate(self.config.activation) * embedding;
            x = x + self.norm(self.linear(gated, &weights.projection), &weights.norm);
        }
        layer.scale.as_ref().map_or(x, |scale| x * self.vector(scale))
    }

    fn dense(self, x: Tensor<'g>, dense: &Dense) -> Tensor<'g> {
        let (mut project, activation) = (self.projector(x), self.config.activation);
        let (gate, up) = (dense.gate.as_ref().map(&mut project), project(&dense.up));
        let inner = gate.map_or_else(|| up.activate(activation), |gate| gate.activate(activation) * up);
        let share = dense.share.as_ref().map(|share| project(share).activate(Activation::Sigmoid));
        let y = self.linear(share.map_or(inner, |share| inner.scale_rows(share)), &dense.down);
        self.optional_norm(y, dense.after.as_ref())
    }

    /// Experts read the `normed` stream that the dense block reads, unless they have norms of their own.
    fn routed(self, stream: Tensor<'g>, normed: Tensor<'g>, routed: &Routed) -> Tensor<'g> {
        let norms = routed.norms.as_ref();
        let logits = self.linear(norms.map_or(normed, |norms| self.norm(stream, &norms.router)), &routed.router);
        let choices = logits.route(routed.sizes.used);
        let experts = Experts {
            gate: self.matrix(&routed.gate),
            up: self.matrix(&routed.up),
            down: self.matrix(&routed.down),
            scales: routed.scales.as_ref().map(|scales| self.vector(scales)),
            activation: self.config.activation,
            weighting: routed.sizes.weighting,
        };
        let x = norms.map_or(normed, |norms| self.norm(stream, &norms.before));
        self.optional_norm(x.experts(experts, logits, choices), norms.map(|norms| &norms.after))
    }

    pub fn linear(self, x: Tensor<'g>, linear: &Linear) -> Tensor<'g> {
        self.projector(x)(linear)
    }

    /// Applies matrices to one input. Those that want its columns in the same other order share the reordering.
    pub fn projector<'w>(self, x: Tensor<'g>) -> impl FnMut(&'w Linear) -> Tensor<'g> {
        let mut last: Option<(&[u8], Tensor<'g>)> = None;
        move |linear| {
            let input = linear.column_order.as_ref().map_or(x, |order| {
                last.take_if(|(known, _)| *known != order.bytes.bytes());
                last.get_or_insert_with(|| (order.bytes.bytes(), x.get_columns(self.vector(order)))).1
            });
            let product = input.matmul(self.matrix(&linear.matrix));
            linear.bias.as_ref().map_or(product, |bias| product + self.vector(bias))
        }
    }

    pub fn norm(self, x: Tensor<'g>, norm: &Norm) -> Tensor<'g> {
        let (weight, eps) = (self.vector(&norm.weight), self.config.norm_epsilon);
        norm.bias.as_ref().map_or_else(|| x.rms_norm(weight, eps), |bias| x.layer_norm(weight, self.vector(bias), eps))
    }

    pub fn optional_norm(self, x: Tensor<'g>, norm: Option<&Norm>) -> Tensor<'g> {
        norm.map_or(x, |norm| self.norm(x, norm))
    }

    pub fn matrix(self, matrix: &Matrix) -> Tensor<'g> {
        self.g.weight(&matrix.name, matrix.dtype, matrix.rows, matrix.cols, matrix.bytes.clone())
    }

    /// A column as the row that ops take.
    pub fn vector(self, column: &Matrix) -> Tensor<'g> {
        self.g.weight(&column.name, column.dtype, 1, column.rows, column.bytes.clone())
    }
}
