//! The settings and tensors of a shape, under llama.cpp's names.

use raddle_ir::DType;

use crate::shape::{Architecture, Mix, Shape};
use crate::writer::{Setting, Tensor};

const CONTROL_TOKENS: [&str; 2] = ["<|begin|>", "<|endoftext|>"];

impl Shape {
    pub(crate) fn settings(&self) -> Vec<(String, Setting)> {
        use Setting::{Float, Integer, Text};
        let mut own = vec![
            ("block_count", Integer(self.layers)),
            ("context_length", Integer(131_072)),
            ("embedding_length", Integer(self.hidden)),
            ("feed_forward_length", Integer(self.feed_forward)),
            ("attention.head_count", Integer(self.heads)),
            ("attention.head_count_kv", Integer(self.kv_heads)),
            ("attention.key_length", Integer(self.head_dim)),
            ("attention.value_length", Integer(self.head_dim)),
            ("attention.layer_norm_rms_epsilon", Float(1e-5)),
            ("rope.freq_base", Float(5e5)),
            ("vocab_size", Integer(self.vocab)),
        ];
        let name = match self.architecture {
            Architecture::Llama => "llama",
            Architecture::Qwen2 => "qwen2",
            Architecture::Qwen3 => "qwen3",
            Architecture::Qwen3Moe { experts, used } => {
                own.push(("expert_count", Integer(experts)));
                own.push(("expert_used_count", Integer(used)));
                own.push(("expert_feed_forward_length", Integer(self.feed_forward)));
                "qwen3moe"
            }
        };
        let mut settings = vec![("general.architecture".to_owned(), Text(name.to_owned()))];
        settings.extend(own.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        settings.extend(self.tokenizer().into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
        settings
    }

    /// Byte-level BPE with one merge, or no tokenizer if the vocabulary has no room for that.
    fn tokenizer(&self) -> Vec<(&'static str, Setting)> {
        use Setting::{Integer, Integers, List, Text};
        // The 68 bytes that do not print are spelled as the characters from 256 on.
        let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='ÿ').chain(('Ā'..).take(68));
        let mut tokens = Vec::from(CONTROL_TOKENS.map(String::from));
        tokens.extend(bytes.map(String::from).chain(["th".to_owned()]));
        let Some(words) = (self.vocab as usize).checked_sub(tokens.len()) else {
            return vec![("model", Text("none".to_owned()))];
        };
        tokens.extend((0..words).map(|number| format!("Ġw{number}")));
        let (normal, control) = (1, 3);
        let kinds = (0..tokens.len()).map(|id| if id < CONTROL_TOKENS.len() { control } else { normal }).collect();
        vec![
            ("model", Text("gpt2".to_owned())),
            ("pre", Text("gpt-2".to_owned())),
            ("tokens", List(tokens.into_iter().map(Text).collect())),
            ("token_type", Integers(kinds)),
            ("merges", List(vec![Text("t h".to_owned())])),
            ("bos_token_id", Integer(0)),
            ("eos_token_id", Integer(1)),
        ]
    }

    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        let (base, sensitive, output) = match self.mix {
            Mix::Only(dtype) => (dtype, dtype, dtype),
            Mix::Mostly(dtype) => (dtype, dtype, DType::Q6_K),
            Mix::Q4KM => (DType::Q4_K, DType::Q6_K, DType::Q6_K),
        };
        let table = [self.vocab, self.hidden];
        let mut tensors = vec![Tensor::new("token_embd.weight", if self.is_tied { output } else { base }, &table)];
        let middle = self.layers / 8..self.layers * 7 / 8;
        for layer in 0..self.layers {
            let varying = if middle.contains(&layer) && (layer - middle.start) % 3 != 2 { base } else { sensitive };
            let parts = self.attention(base, varying).into_iter().chain(self.feed_forward(base, varying));
            tensors.extend(parts.map(|part| Tensor { name: format!("blk.{layer}.{}", part.name), ..part }));
        }
        tensors.push(vector("output_norm.weight", self.hidden));
        tensors.extend((!self.is_tied).then(|| Tensor::new("output.weight", output, &table)));
        tensors
    }

    fn attention(&self, base: DType, varying: DType) -> Vec<Tensor> {
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let mut tensors = vec![vector("attn_norm.weight", self.hidden)];
        for (part, dtype, rows) in [("q", base, queries), ("k", base, keys), ("v", varying, keys)] {
            tensors.push(Tensor::new(&format!("attn_{part}.weight"), dtype, &[rows, self.hidden]));
            tensors.extend(match self.architecture {
                Architecture::Llama => None,
                Architecture::Qwen2 => Some(vector(&format!("attn_{part}.bias"), rows)),
                _ => (part != "v").then(|| vector(&format!("attn_{part}_norm.weight"), self.head_dim)),
            });
        }
        tensors.push(Tensor::new("attn_output.weight", base, &[self.hidden, queries]));
        tensors
    }

    fn feed_forward(&self, base: DType, varying: DType) -> Vec<Tensor> {
        let mut tensors = vec![vector("ffn_norm.weight", self.hidden)];
        let (stack, suffix) = if let Architecture::Qwen3Moe { experts, .. } = self.architecture {
            tensors.push(Tensor::new("ffn_gate_inp.weight", DType::F32, &[experts, self.hidden]));
            (vec![experts], "_exps")
        } else {
            (Vec::new(), "")
        };
        let (widening, narrowing) = ([self.feed_forward, self.hidden], [self.hidden, self.feed_forward]);
        for (part, dtype, shape) in [("gate", base, widening), ("up", base, widening), ("down", varying, narrowing)] {
            tensors.push(Tensor::new(&format!("ffn_{part}{suffix}.weight"), dtype, &[&stack[..], &shape].concat()));
        }
        tensors
    }
}

fn vector(name: &str, len: u32) -> Tensor {
    Tensor::new(name, DType::F32, &[len])
}
