"""Writes tests/data/families: a small random model of each family, and the logits that `transformers` gives."""

import copy
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

import peer
from common import DATA, FLOAT_BAR, load_float32, mean_kl, seeded_tokens, transformers_logits
from exact import ExactModel
from random_model import random_model, round_to_16_bits, save_folder, save_gguf, unscaled_frequencies

TOKENS = 150
SHARED: dict[str, Any] = {
    "vocab_size": 272,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# Over 64 positions some pairs are fast, some slow and some between, so all three of the scaling's cases matter.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"family": "llama", "hidden_size": 128, "tie_word_embeddings": True, "rms_norm_eps": 1e-3},
    "llama3": {"family": "llama", "hidden_size": 64, "head_dim": 64, "rope_theta": 5e4, "rope_scaling": LLAMA3_SCALING},
    "qwen2": {"family": "qwen2", "hidden_size": 128, "rope_theta": 1e6},
    "qwen3": {"family": "qwen3", "hidden_size": 64, "num_attention_heads": 6, "head_dim": 32, "rope_theta": 2e3},
}


def ablations(name: str) -> Iterator[tuple[str, Callable[[Any], object]]]:
    """Ways to take a feature out of a model. Biases and norms go from the last layer only, where they matter least."""

    def attention(model: Any) -> Any:
        return model.model.layers[-1].self_attn

    def without_bias(part: str) -> Callable[[Any], object]:
        return lambda model: getattr(attention(model), part).bias.zero_()

    def without_norm(part: str) -> Callable[[Any], object]:
        return lambda model: setattr(attention(model), part, torch.nn.Identity())

    yield "RoPE", lambda model: model.model.rotary_emb.inv_freq.zero_()
    if name == "llama3":
        yield "RoPE scaling", lambda model: model.model.rotary_emb.inv_freq.copy_(unscaled_frequencies(model))
    if name == "qwen2":
        yield from ((f"{part}.bias", without_bias(part)) for part in ("q_proj", "k_proj", "v_proj"))
    if name == "qwen3":
        yield from ((part, without_norm(part)) for part in ("q_norm", "k_norm"))


@torch.no_grad()
def make(name: str, seed: int) -> None:
    folder = DATA / "families" / name
    path = folder.with_suffix(".gguf")
    shutil.rmtree(folder, ignore_errors=True)
    model = random_model(seed=seed, **(SHARED | FAMILIES[name]))
    round_to_16_bits(model)
    save_folder(
        model, folder, torch.float16 if name == "qwen2" else torch.bfloat16, "200KB" if name == "llama3" else "5GB"
    )
    save_gguf(model, path)

    # The expected values come from the files, not from the model that wrote them.
    model = load_float32(folder)
    tokens = seeded_tokens(TOKENS, model.config.vocab_size)
    logits = transformers_logits(model, tokens)
    save_file({"tokens": np.array(tokens, np.uint32), "logits": logits}, folder.with_suffix(".expected.safetensors"))

    for reader, found in (("exact.py", ExactModel(path).logits(tokens)), ("llama.cpp", peer.logits(path, tokens))):
        kl = mean_kl(logits, found)
        print(f"{name}: the GGUF in {reader}: KL {kl:.1e}")
        assert kl < FLOAT_BAR, "the GGUF file is not the same model"
    for feature, remove in ablations(name):
        remove(maimed := copy.deepcopy(model))
        kl = mean_kl(logits, transformers_logits(maimed, tokens))
        print(f"{name}: without {feature}: KL {kl:.1e}")
        assert kl > 100 * FLOAT_BAR, "a test on this model would hardly miss the feature"


if __name__ == "__main__":
    for seed, name in enumerate(FAMILIES):
        make(name, seed)
