"""Random `transformers` models in which every parameter matters."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from vocabulary import BOS, EOS, Vocabulary

VOCABULARY = Vocabulary()
# The standard deviations of attention scores and of logits. Near 0 both softmaxes are flat, and hide mistakes.
SCORE_SPREAD = 3.0
LOGIT_SPREAD = 3.0


def weights(model: Any) -> dict[str, Tensor]:
    scalars = {name: buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")}
    return dict(model.named_parameters()) | scalars


def spread(config: Any, name: str, noise: Tensor) -> Tensor:
    """Values that keep activations near unit size."""
    if name.endswith("A_log"):
        # Heads that remember for a few tokens, and for hundreds.
        return 1.5 * noise - 3
    if name.endswith("bias"):
        return 0.5 * noise
    if noise.ndim == 1:
        return 1 + 0.3 * noise
    if name.endswith("embed_tokens.weight") and not config.tie_word_embeddings:
        return noise
    return noise * float(noise.shape[0 if ".c_" in name else -1] ** -0.5)


def gain(config: Any, name: str) -> float:
    """Gemma 4 does not scale its scores down, so they have their spread already."""
    if ".q_" in name and config.model_type != "gemma4_text":
        return SCORE_SPREAD
    if "c_attn" in name or "qkv_proj" in name:
        return float(SCORE_SPREAD**0.5)
    is_last_norm = name in ("model.norm.weight", "model.final_layernorm.weight", "transformer.ln_f.weight")
    return LOGIT_SPREAD if is_last_norm else 1.0


@torch.no_grad()
def random_model(family: str, seed: int, **settings: object) -> Any:
    tokens = {"bos_token_id": VOCABULARY.id(BOS), "eos_token_id": VOCABULARY.id(EOS)}
    config = AutoConfig.for_model(family, **tokens, **copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config).float().eval()
    rng = np.random.default_rng(seed)
    for name, weight in weights(model).items():
        noise = torch.from_numpy(rng.standard_normal(weight.shape, dtype=np.float32))
        values = spread(config, name, noise) * gain(config, name)
        # Some families store a norm's weights less one, and start them at zero.
        is_less_one = "norm" in name and name.endswith("weight") and not weight.any()
        weight.copy_(values - 1 if is_less_one else values)
    return model


@torch.no_grad()
def round_to_16_bits(model: Any) -> None:
    """Leaves values that BF16 and F16 both hold exactly, so that every file of the model has the same weights."""
    for weight in weights(model).values():
        weight.copy_(weight.bfloat16().half())


def save_folder(model: Any, folder: Path, dtype: torch.dtype, shard_size: str = "5GB") -> None:
    """Only the parameters are converted: `model.to(dtype)` would round RoPE's frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    VOCABULARY.save(folder)
