//! What `transformers` assumes for a setting that `config.json` leaves out.

use serde_json::{Value, json};

use super::settings::Settings;

/// GPT-2's names for the usual settings.
const GPT2_NAMES: [(&str, &str); 7] = [
    ("n_layer", "num_hidden_layers"),
    ("n_embd", "hidden_size"),
    ("n_inner", "intermediate_size"),
    ("n_head", "num_attention_heads"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("activation_function", "hidden_act"),
];

impl Settings {
    /// Gives each setting its usual name, and fills in those that published files leave out. A null stays: it often
    /// turns something off.
    pub(super) fn complete(&mut self, model_type: &str) {
        if model_type == "gpt2" {
            for (own, usual) in GPT2_NAMES {
                if let Some(value) = self.0.remove(own) {
                    self.0.insert(usual.to_owned(), value);
                }
            }
        }
        let gemma = json!({
            "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
            "tie_word_embeddings": true, "sliding_window_pattern": 6,
        });
        let layers = match model_type {
            "mistral" | "ministral" => vec![json!({ "sliding_window": 4096, "num_key_value_heads": 8 })],
            "mixtral" => vec![json!({ "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8 })],
            "qwen2" => vec![json!({ "sliding_window": 4096, "max_window_layers": 28 })],
            "qwen3" => vec![json!({ "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128 })],
            "qwen3_moe" => vec![json!({ "sliding_window": 4096, "norm_topk_prob": false, "num_key_value_heads": 4 })],
            "qwen3_5_text" | "qwen3_5_moe_text" => {
                vec![json!({ "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4 })]
            }
            "gpt2" => vec![json!({ "tie_word_embeddings": true })],
            "phi" => vec![json!({ "partial_rotary_factor": 0.5 })],
            "phi3" => vec![json!({ "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096 })],
            "gemma3_text" => {
                let own = json!({ "vocab_size": 262_208, "query_pre_attn_scalar": 256, "sliding_window": 4096 });
                vec![own, json!({ "rope_theta": 1e6 }), gemma]
            }
            "gemma4_text" => vec![json!({ "sliding_window": 512, "hidden_size_per_layer_input": 256 }), gemma],
            "gemma4_unified_text" => vec![json!({ "sliding_window": 1024, "max_position_embeddings": 262_144 }), gemma],
            _ => Vec::new(),
        };
        for (key, value) in layers.iter().filter_map(Value::as_object).flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
    }
}
