"""Writes a `transformers` model as GGUF under llama.cpp's conventions: matrices in F16, all else in F32."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from vocabulary import Vocabulary, finish

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
# A factor by which a pair stands still.
STILL = 1e30


def save_gguf(model: Any, path: Path, tensors_per_shard: int = 0) -> None:
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    add_sizes(writer, config)
    if architecture == "gemma4":
        add_gemma4(writer, config)
    else:
        add_attention(writer, model)
    if architecture.startswith("qwen35"):
        add_delta_net(writer, config)
    Vocabulary().add_to(writer, padded_to=config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, values in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for part, converted in convert(config, architecture, name, values):
            target = names.get_name(part, try_suffixes=(".weight", ".bias", ".scale"))
            is_matrix = converted.ndim > 1 and not any(small in target for small in ("gate_inp", "conv", "position"))
            writer.add_tensor(target, (converted.half() if is_matrix else converted).contiguous().numpy())
    finish(writer)


def first(config: Any, *keys: str) -> Any:
    return next((getattr(config, key) for key in keys if getattr(config, key, None)), None)


def add_sizes(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    usual_width = 4 * config.hidden_size if config.model_type == "gpt2" else None
    if width := first(config, "intermediate_size", "n_inner") or usual_width:
        if getattr(config, "use_double_wide_mlp", False):
            shared = config.num_kv_shared_layers
            width = [width] * (config.num_hidden_layers - shared) + [2 * width] * shared
        writer.add_feed_forward_length(width)
    if hasattr(config, "rms_norm_eps"):
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(first(config, "layer_norm_eps", "layer_norm_epsilon"))
    if window := first(config, "sliding_window"):
        writer.add_sliding_window(window)
    if cap := first(config, "final_logit_softcapping"):
        writer.add_final_logit_softcapping(cap)
    if experts := first(config, "num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(first(config, "num_experts_per_tok", "top_k_experts"))
    if width := first(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(width)
    if width := first(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(width)


def head_dim(config: Any) -> int:
    return int(first(config, "head_dim") or config.hidden_size // config.num_attention_heads)


def add_attention(writer: Any, model: Any) -> None:
    config = model.config
    if config.model_type == "gpt2":
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    if head_dim(config) * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(head_dim(config))
        writer.add_value_length(head_dim(config))
    rope = config.rope_parameters
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if (width := int(head_dim(config) * rope.get("partial_rotary_factor", 1))) != head_dim(config):
        writer.add_rope_dimension_count(width)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        stretch = math.log(config.max_position_embeddings, rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(math.sqrt(stretch))
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"]).numpy())
    if rope["rope_type"] == "llama3":
        unscaled = 1 / torch.pow(rope["rope_theta"], torch.arange(width // 2) / (width // 2))
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())


def add_gemma4(writer: Any, config: Any) -> None:
    full, sliding = (config.per_layer_config[kind] for kind in ("full_attention", "sliding_attention"))
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    writer.add_sliding_window_pattern(is_sliding)
    writer.add_head_count_kv([(sliding if mark else full).num_key_value_heads for mark in is_sliding])
    for add in ("add_key_length", "add_value_length", "add_rope_dimension_count"):
        getattr(writer, add)(full.head_dim)
        getattr(writer, f"{add}_swa")(sliding.head_dim)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    rope, pairs = config.rope_parameters["full_attention"], full.head_dim // 2
    writer.add_rope_freq_base(rope["rope_theta"])
    factors = torch.where(torch.arange(pairs) < int(pairs * rope["partial_rotary_factor"]), 1.0, STILL)
    writer.add_tensor("rope_freqs.weight", factors.numpy())


def add_delta_net(writer: Any, config: Any) -> None:
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def convert(config: Any, architecture: str, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Names are those that the `gguf` package maps."""
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp turns neighbouring rows of a head together, where `transformers` turns its halves.
        values = values.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
    elif architecture == "gpt2" and ".c_" in name:
        values = values.t()
    elif ".linear_attn." in name:
        name, values = convert_delta_net(config, name, values)
    elif architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        values = values + 1
    elif name.endswith("shared_expert_gate.weight"):
        values = values.squeeze()

    if name.endswith("experts.gate_up_proj") and architecture != "gemma4":
        for part, half in zip(("gate", "up"), values.chunk(2, dim=1), strict=True):
            yield f"{name.replace('gate_up', part)}.weight", half
    elif name.endswith("router.scale"):
        yield name.replace("router", "router.proj"), values
    elif name.endswith("router.per_expert_scale"):
        yield name.replace("router.per_expert_scale", "experts.down_proj.scale"), values
    else:
        yield (f"{name}.weight" if name.endswith(("_proj", "layer_scalar")) else name), values


def convert_delta_net(config: Any, name: str, values: Tensor) -> tuple[str, Tensor]:
    """Value heads take turns among the key heads, where in `transformers` neighbours share one."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def reorder(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if "in_proj_qkv" in name or "conv1d" in name:
        start = 2 * key_heads * config.linear_key_head_dim
        values = torch.cat([values[:start], reorder(values[start:])]).squeeze()
    elif "out_proj" in name:
        values = reorder(values.T).T
    elif not name.endswith("norm.weight"):
        values = reorder(values)
    return name.replace("dt_bias", "dt_proj.bias"), -values.exp() if name.endswith("A_log") else values
