"""Writes a random llama with outlier channels into a folder, in every weight format, for accuracy.py.

It stands in for real weights where those cannot be had. Trained models have a few channels whose activations are
far larger than the rest, and it is on those that a kernel's rounding of activations goes wrong.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

import peer
from common import seeded_tokens, transformers_logits
from random_model import random_model, round_to_16_bits, save_folder, save_gguf

MIXES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K_M")
HEAD_DIM = 64

# Powers of two, so that scaling a channel up and its consumers down leaves the function exactly as it was.
NORM_GAIN = 8
FEED_FORWARD_GAIN = 64
MASSIVE_ACTIVATION = 2048.0


@torch.no_grad()
def plant_outliers(model: Any, seed: int) -> None:
    rng = np.random.default_rng(seed)
    config = model.config
    channels = rng.choice(config.hidden_size, 4, replace=False).tolist()
    # As in trained models, the residual stream is massive in a fixed channel of a few tokens.
    model.model.embed_tokens.weight[::64, channels.pop()] = MASSIVE_ACTIVATION
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight[channels] *= NORM_GAIN
        for reader in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
            reader.weight[:, channels] /= NORM_GAIN
        inner = rng.choice(config.intermediate_size, 2, replace=False).tolist()
        mlp.up_proj.weight[inner] *= FEED_FORWARD_GAIN
        mlp.down_proj.weight[:, inner] /= FEED_FORWARD_GAIN


def peak_matmul_input(model: Any) -> float:
    peaks: list[float] = []
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    hooks = [linear.register_forward_pre_hook(lambda _, x: peaks.append(float(x[0].abs().max()))) for linear in linears]
    transformers_logits(model, seeded_tokens(512, model.config.vocab_size))
    for hook in hooks:
        hook.remove()
    return max(peaks)


def main(folder: Path, hidden: int, layers: int, seed: int) -> None:
    heads = hidden // HEAD_DIM
    model = random_model(
        "llama",
        seed,
        vocab_size=4096,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=8192,
        rope_theta=5e5,
        rms_norm_eps=1e-5,
    )
    plant_outliers(model, seed)
    round_to_16_bits(model)
    print(f"matmul inputs reach {peak_matmul_input(model):.0f}, the residual stream {MASSIVE_ACTIVATION:.0f}")
    save_folder(model, folder / "seeded", torch.bfloat16)
    save_gguf(model, folder / "seeded-f16.gguf")
    for mix in MIXES:
        peer.quantize(folder / "seeded-f16.gguf", folder / f"seeded-{mix.lower()}.gguf", mix)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("folder", type=Path)
    cli.add_argument("--hidden", type=int, default=512, choices=range(256, 8193, 256), metavar="MULTIPLE_OF_256")
    cli.add_argument("--layers", type=int, default=4)
    cli.add_argument("--seed", type=int, default=0)
    main(**vars(cli.parse_args()))
