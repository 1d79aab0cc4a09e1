"""The small models of tests/data/families, each with the features that set its family apart."""

from typing import Any

Settings = dict[str, Any]

# Heads and rows as wide as the fast kernels take.
WIDE: Settings = {
    "vocab_size": 272,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
NARROW: Settings = WIDE | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "tie_word_embeddings": True}
# These families split the hidden size among the heads.
SPLIT: Settings = {"vocab_size": 272, "num_hidden_layers": 2, "max_position_embeddings": 512, "num_attention_heads": 2}
WINDOW = 40

# Over 64 positions some pairs are fast, some slow and some between, so all three of the scaling's cases matter.
LLAMA3_SCALING: Settings = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN: Settings = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 2.0, "original_max_position_embeddings": 256}
LONG_ROPE: Settings = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 7.0, 9.0],
}
EXPERTS: Settings = {"num_experts": 4, "moe_intermediate_size": 32}
QWEN35: Settings = NARROW | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
GEMMA: Settings = NARROW | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4: Settings = GEMMA | {"family": "gemma4_text", "global_head_dim": 32, "final_logit_softcapping": 6.0}

FAMILIES: dict[str, Settings] = {
    "llama": WIDE | {"family": "llama", "hidden_size": 128, "tie_word_embeddings": True, "rms_norm_eps": 1e-3},
    "llama3": WIDE
    | {"family": "llama", "hidden_size": 64, "head_dim": 64, "rope_theta": 5e4, "rope_scaling": LLAMA3_SCALING},
    "qwen2": WIDE | {"family": "qwen2", "hidden_size": 128, "rope_theta": 1e6},
    "qwen3": WIDE | {"family": "qwen3", "hidden_size": 64, "num_attention_heads": 6, "head_dim": 32, "rope_theta": 2e3},
    "mistral": NARROW | {"family": "mistral", "sliding_window": WINDOW},
    "mixtral": NARROW | {"family": "mixtral", "num_local_experts": 4},
    "qwen3moe": NARROW
    | EXPERTS
    | {"family": "qwen3_moe", "num_experts_per_tok": 3, "norm_topk_prob": True, "rope_parameters": YARN},
    "qwen35": QWEN35 | {"family": "qwen3_5_text"},
    "qwen35moe": QWEN35
    | EXPERTS
    | {"family": "qwen3_5_moe_text", "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64}
    | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "gpt2": SPLIT | {"family": "gpt2", "hidden_size": 32, "n_inner": 64, "max_position_embeddings": 320},
    "phi2": SPLIT | {"family": "phi", "hidden_size": 32, "intermediate_size": 64},
    "phi3": SPLIT
    | {"family": "phi3", "hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 1, "pad_token_id": None}
    | {"sliding_window": 120, "original_max_position_embeddings": 256, "rope_parameters": LONG_ROPE},
    "gemma3": GEMMA
    | {"family": "gemma3_text", "query_pre_attn_scalar": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": GEMMA4
    | {"layer_types": GEMMA["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 272},
    "gemma4moe": GEMMA4
    | EXPERTS
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
