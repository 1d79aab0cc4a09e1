//! The tensors of a shape, under llama.cpp's names.

use raddle_ir::DType;

use crate::settings::{
    DELTA_HEAD_DIM, DELTA_KEY_HEADS, DELTA_PERIOD, DELTA_TAPS, DELTA_VALUE_HEADS, GPT2_POSITIONS, LAYER_EMBEDDING,
    WINDOW_PERIOD,
};
use crate::shape::Architecture::{Gemma3, Gemma4, Gpt2, Phi2, Phi3, Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe};
use crate::shape::{Mix, Shape};
use crate::writer::Tensor;

/// The tensors so far, and where the next ones go.
struct List {
    shape: Shape,
    tensors: Vec<Tensor>,
    prefix: String,
    /// The type of most matrices.
    base: DType,
    /// That of the current layer's value and down matrices.
    varying: DType,
}

impl Shape {
    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        let (base, sensitive, output) = match self.mix {
            Mix::Only(dtype) => (dtype, dtype, dtype),
            Mix::Mostly(dtype) => (dtype, dtype, DType::Q6_K),
            Mix::Q4KM => (DType::Q4_K, DType::Q6_K, DType::Q6_K),
        };
        let mut list = List { shape: *self, tensors: Vec::new(), prefix: String::new(), base, varying: base };
        list.embeddings(if self.is_tied { output } else { base });
        let middle = self.layers / 8..self.layers * 7 / 8;
        for layer in 0..self.layers {
            list.prefix = format!("blk.{layer}.");
            list.varying = if middle.contains(&layer) && (layer - middle.start) % 3 != 2 { base } else { sensitive };
            list.layer(layer);
        }
        list.prefix.clear();
        list.norm("output_norm", self.hidden);
        if !self.is_tied {
            list.linear("output", output, self.vocab, self.hidden);
        }
        list.tensors
    }
}

impl List {
    fn push(&mut self, name: &str, dtype: DType, shape: &[u32]) -> &mut Tensor {
        self.tensors.push_mut(Tensor::new(&format!("{}{name}", self.prefix), dtype, shape))
    }

    fn linear(&mut self, name: &str, dtype: DType, rows: u32, cols: u32) {
        self.push(&format!("{name}.weight"), dtype, &[rows, cols]);
        let is_qkv = matches!(name, "attn_q" | "attn_k" | "attn_v");
        if self.shape.is_biased() || (self.shape.architecture == Qwen2 && is_qkv) {
            self.push(&format!("{name}.bias"), DType::F32, &[rows]);
        }
    }

    fn norm(&mut self, name: &str, width: u32) {
        self.push(&format!("{name}.weight"), DType::F32, &[width]);
        if self.shape.is_biased() {
            self.push(&format!("{name}.bias"), DType::F32, &[width]);
        }
    }

    fn embeddings(&mut self, dtype: DType) {
        let Shape { architecture, layers, hidden, vocab, .. } = self.shape;
        self.push("token_embd.weight", dtype, &[vocab, hidden]);
        if architecture == Gpt2 {
            self.push("position_embd.weight", DType::F32, &[GPT2_POSITIONS, hidden]);
        } else if architecture == Gemma4 {
            self.push("rope_freqs.weight", DType::F32, &[self.shape.full_head_dim() / 2]).constant = Some(1.0);
            self.push("per_layer_token_embd.weight", dtype, &[vocab, layers * LAYER_EMBEDDING]);
            self.linear("per_layer_model_proj", DType::F16, layers * LAYER_EMBEDDING, hidden);
            self.norm("per_layer_proj_norm", LAYER_EMBEDDING);
        }
    }

    fn layer(&mut self, layer: u32) {
        let Shape { architecture, hidden, .. } = self.shape;
        self.norm("attn_norm", hidden);
        if matches!(architecture, Qwen35 | Qwen35Moe) && !(layer + 1).is_multiple_of(DELTA_PERIOD) {
            self.delta_net();
        } else {
            self.attention(layer);
        }
        let norms: &[&str] = match architecture {
            Phi2 => &[],
            Qwen35 | Qwen35Moe => &["post_attention_norm"],
            Gemma3 => &["post_attention_norm", "ffn_norm", "post_ffw_norm"],
            Gemma4 => &["post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"],
            _ => &["ffn_norm"],
        };
        norms.iter().for_each(|name| self.norm(name, hidden));
        match architecture.experts() {
            Some((experts, _)) => self.experts(experts),
            None => self.feed_forward(""),
        }
        if architecture == Qwen35Moe {
            self.push("ffn_gate_inp_shexp.weight", DType::F32, &[hidden]);
            self.feed_forward("_shexp");
        } else if architecture == Gemma4 {
            self.linear("inp_gate", self.base, LAYER_EMBEDDING, hidden);
            self.linear("proj", self.base, hidden, LAYER_EMBEDDING);
            self.push("layer_output_scale.weight", DType::F32, &[1]).constant = Some(0.5);
        }
    }

    fn attention(&mut self, layer: u32) {
        let Shape { architecture, hidden, heads, kv_heads, head_dim, .. } = self.shape;
        let head_dim = if (layer + 1).is_multiple_of(WINDOW_PERIOD) { self.shape.full_head_dim() } else { head_dim };
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let has_norms = matches!(architecture, Qwen3 | Qwen3Moe { .. } | Qwen35 | Qwen35Moe | Gemma3 | Gemma4);
        let gates = if matches!(architecture, Qwen35 | Qwen35Moe) { queries } else { 0 };
        let parts = match architecture {
            Gpt2 | Phi3 => vec![("attn_qkv", self.varying, queries + 2 * keys)],
            _ if layer >= self.shape.owning_layers() => vec![("attn_q", self.base, queries)],
            _ => vec![
                ("attn_q", self.base, queries + gates),
                ("attn_k", self.base, keys),
                ("attn_v", self.varying, keys),
            ],
        };
        for (name, dtype, rows) in parts {
            self.linear(name, dtype, rows, hidden);
            if has_norms && name != "attn_v" {
                self.norm(&format!("{name}_norm"), head_dim);
            }
        }
        self.linear("attn_output", self.base, hidden, queries);
    }

    fn delta_net(&mut self) {
        let (hidden, values) = (self.shape.hidden, DELTA_VALUE_HEADS * DELTA_HEAD_DIM);
        let channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + values;
        self.linear("attn_qkv", self.varying, channels, hidden);
        for (name, rows) in [("attn_gate", values), ("ssm_alpha", DELTA_VALUE_HEADS), ("ssm_beta", DELTA_VALUE_HEADS)] {
            self.linear(name, self.base, rows, hidden);
        }
        self.linear("ssm_conv1d", DType::F32, channels, DELTA_TAPS);
        self.push("ssm_a", DType::F32, &[DELTA_VALUE_HEADS]).constant = Some(-0.1);
        self.push("ssm_dt.bias", DType::F32, &[DELTA_VALUE_HEADS]);
        self.norm("ssm_norm", DELTA_HEAD_DIM);
        self.linear("ssm_out", self.base, hidden, values);
    }

    fn feed_forward(&mut self, suffix: &str) {
        let Shape { architecture, hidden, feed_forward: width, .. } = self.shape;
        if !matches!(architecture, Gpt2 | Phi2 | Phi3) {
            self.linear(&format!("ffn_gate{suffix}"), self.base, width, hidden);
        }
        self.linear(
            &format!("ffn_up{suffix}"),
            self.base,
            if architecture == Phi3 { 2 * width } else { width },
            hidden,
        );
        self.linear(&format!("ffn_down{suffix}"), self.varying, hidden, width);
    }

    fn experts(&mut self, count: u32) {
        let Shape { hidden, feed_forward: width, .. } = self.shape;
        self.linear("ffn_gate_inp", DType::F32, count, hidden);
        self.push("ffn_gate_exps.weight", self.base, &[count, width, hidden]);
        self.push("ffn_up_exps.weight", self.base, &[count, width, hidden]);
        self.push("ffn_down_exps.weight", self.varying, &[count, hidden, width]);
    }
}
