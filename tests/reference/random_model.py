"""Random `transformers` models in which every parameter matters, saved as safetensors and as GGUF."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from vocabulary import BOS, EOS, Vocabulary, finish

VOCABULARY = Vocabulary()
# The standard deviations of attention scores and of logits. Near 0 both softmaxes are flat, and hide mistakes.
SCORE_SPREAD = 3.0
LOGIT_SPREAD = 3.0


@torch.no_grad()
def random_model(family: str, seed: int, **settings: object) -> Any:
    config = AutoConfig.for_model(family, bos_token_id=VOCABULARY.id(BOS), eos_token_id=VOCABULARY.id(EOS), **settings)
    model = AutoModelForCausalLM.from_config(config).float().eval()
    rng = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        noise = torch.from_numpy(rng.standard_normal(parameter.shape, dtype=np.float32))
        if name.endswith("norm.weight"):
            values = 1 + 0.3 * noise
        elif name.endswith(".bias"):
            values = 0.5 * noise
        elif "embed_tokens" in name and not config.tie_word_embeddings:
            values = noise
        else:
            values = noise * parameter.shape[1] ** -0.5
        if ".q_" in name:
            values *= SCORE_SPREAD
        if name == "model.norm.weight":
            values *= LOGIT_SPREAD
        parameter.copy_(values)
    return model


@torch.no_grad()
def round_to_16_bits(model: Any) -> None:
    """Leaves values that BF16 and F16 both hold exactly, so that every file of the model has the same weights."""
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16().half())


def save_folder(model: Any, folder: Path, dtype: torch.dtype, shard_size: str = "5GB") -> None:
    """Only the parameters are converted: `model.to(dtype)` would round RoPE's frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    VOCABULARY.save(folder)


def save_gguf(model: Any, path: Path) -> None:
    """Matrices in F16 and vectors in F32, under llama.cpp's names."""
    config = model.config
    head_dim = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    if head_dim * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope_base(model))
    VOCABULARY.add_to(writer, padded_to=config.vocab_size)

    factors = unscaled_frequencies(model) / model.model.rotary_emb.inv_freq
    if not torch.allclose(factors, torch.ones(())):
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring rows of a head together, where `transformers` turns its halves.
            first, second = values.unflatten(0, (-1, head_dim)).chunk(2, dim=1)
            values = torch.stack([first, second], dim=2).flatten(0, 2)
        stored = values.half() if values.ndim == 2 else values
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored.numpy())
    finish(writer)


def rope_base(model: Any) -> float:
    """Version 5 of `transformers` moved the setting."""
    config = model.config
    return float(config.rope_parameters["rope_theta"] if hasattr(config, "rope_parameters") else config.rope_theta)


def unscaled_frequencies(model: Any) -> Tensor:
    pairs = len(model.model.rotary_emb.inv_freq)
    return 1 / torch.pow(rope_base(model), torch.arange(pairs) / pairs)
