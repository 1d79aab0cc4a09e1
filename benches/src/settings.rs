//! The settings of a shape, under llama.cpp's names.

use crate::shape::{Architecture, Shape};
use crate::writer::Setting;

const CONTROL_TOKENS: [&str; 2] = ["<|begin|>", "<|endoftext|>"];

pub(crate) const GPT2_POSITIONS: u32 = 1024;
pub(crate) const LAYER_EMBEDDING: u32 = 256;
pub(crate) const DELTA_KEY_HEADS: u32 = 16;
pub(crate) const DELTA_VALUE_HEADS: u32 = 32;
pub(crate) const DELTA_HEAD_DIM: u32 = 128;
pub(crate) const DELTA_TAPS: u32 = 4;
/// How often a layer has full attention, in Qwen 3.5 and in Gemma.
pub(crate) const DELTA_PERIOD: u32 = 4;
pub(crate) const WINDOW_PERIOD: u32 = 6;

impl Shape {
    pub(crate) fn settings(&self) -> Vec<(String, Setting)> {
        use Setting::{Float, Integer, Text};
        let (name, mut own) = self.peculiar_settings();
        let head_dim = self.full_head_dim();
        let epsilon =
            if self.is_biased() { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
        own.extend([
            ("block_count", Integer(self.layers)),
            ("embedding_length", Integer(self.hidden)),
            ("feed_forward_length", Integer(self.feed_forward)),
            ("attention.head_count", Integer(self.heads)),
            ("attention.head_count_kv", Integer(self.kv_heads)),
            ("attention.key_length", Integer(head_dim)),
            ("attention.value_length", Integer(head_dim)),
            (epsilon, Float(1e-5)),
            ("vocab_size", Integer(self.vocab)),
        ]);
        if self.architecture != Architecture::Gpt2 {
            own.extend([("context_length", Integer(131_072)), ("rope.freq_base", Float(5e5))]);
        }
        if let Some((experts, used)) = self.architecture.experts() {
            own.extend([("expert_count", Integer(experts)), ("expert_used_count", Integer(used))]);
            own.push(("expert_feed_forward_length", Integer(self.feed_forward)));
        }
        let mut settings = vec![("general.architecture".to_owned(), Text(name.to_owned()))];
        settings.extend(own.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        settings.extend(self.tokenizer().into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
        settings
    }

    /// Whether the model has layer norms, and a bias on every matrix of a layer.
    pub(crate) fn is_biased(&self) -> bool {
        matches!(self.architecture, Architecture::Gpt2 | Architecture::Phi2)
    }

    pub(crate) fn full_head_dim(&self) -> u32 {
        if self.architecture == Architecture::Gemma4 { 2 * self.head_dim } else { self.head_dim }
    }

    /// The layers that have keys and values of their own.
    pub(crate) fn owning_layers(&self) -> u32 {
        let is_sharing = self.architecture == Architecture::Gemma4;
        if is_sharing { (self.layers * 4 / 7).next_multiple_of(WINDOW_PERIOD).min(self.layers) } else { self.layers }
    }

    /// The architecture's name, and the settings that only it has.
    fn peculiar_settings(&self) -> (&'static str, Vec<(&'static str, Setting)>) {
        use Setting::{Bool, Float, Integer, Integers, List};
        let delta_net = vec![
            ("full_attention_interval", Integer(DELTA_PERIOD)),
            ("rope.dimension_count", Integer(64)),
            ("rope.dimension_sections", Integers(vec![11, 11, 10, 0])),
            ("ssm.conv_kernel", Integer(DELTA_TAPS)),
            ("ssm.group_count", Integer(DELTA_KEY_HEADS)),
            ("ssm.time_step_rank", Integer(DELTA_VALUE_HEADS)),
            ("ssm.state_size", Integer(DELTA_HEAD_DIM)),
            ("ssm.inner_size", Integer(DELTA_VALUE_HEADS * DELTA_HEAD_DIM)),
        ];
        match self.architecture {
            Architecture::Llama | Architecture::Mixtral => ("llama", Vec::new()),
            Architecture::Qwen2 => ("qwen2", Vec::new()),
            Architecture::Qwen3 => ("qwen3", Vec::new()),
            Architecture::Qwen3Moe { .. } => ("qwen3moe", Vec::new()),
            Architecture::Qwen35 => ("qwen35", delta_net),
            Architecture::Qwen35Moe => ("qwen35moe", delta_net),
            Architecture::Gpt2 => ("gpt2", vec![("context_length", Integer(GPT2_POSITIONS))]),
            Architecture::Phi2 => ("phi2", vec![("rope.dimension_count", Integer(32))]),
            Architecture::Phi3 => ("phi3", Vec::new()),
            Architecture::Gemma3 => ("gemma3", vec![("attention.sliding_window", Integer(1024))]),
            Architecture::Gemma4 => {
                let pattern = (1..=self.layers).map(|layer| Bool(layer % WINDOW_PERIOD != 0)).collect();
                let settings = vec![
                    ("attention.sliding_window", Integer(512)),
                    ("attention.sliding_window_pattern", List(pattern)),
                    ("attention.key_length_swa", Integer(self.head_dim)),
                    ("attention.value_length_swa", Integer(self.head_dim)),
                    ("rope.dimension_count_swa", Integer(self.head_dim)),
                    ("attention.shared_kv_layers", Integer(self.layers - self.owning_layers())),
                    ("embedding_length_per_layer_input", Integer(LAYER_EMBEDDING)),
                    ("final_logit_softcapping", Float(30.0)),
                ];
                ("gemma4", settings)
            }
        }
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
}
