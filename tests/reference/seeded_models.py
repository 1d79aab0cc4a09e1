"""Writes a random model with outlier channels into a folder, in every weight format, for accuracy.py.

It stands in for real weights where those cannot be had. Trained models have a few channels whose activations are
far larger than the rest, and it is on those that a kernel's rounding of activations goes wrong.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import peer
from common import seeded_tokens, transformers_logits
from random_model import random_model, round_to_16_bits, save_folder
from to_gguf import save_gguf

MIXES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K_M")
HEAD_DIM = 64
EXPERTS: dict[str, object] = {"num_local_experts": 8, "num_experts_per_tok": 2}
FAMILIES: dict[str, dict[str, object]] = {
    "llama": {},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True, "head_dim": HEAD_DIM},
}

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
        readers = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        if hasattr(mlp, "experts"):
            readers += [mlp.gate.weight, mlp.experts.gate_up_proj]
            up, down = mlp.experts.gate_up_proj.chunk(2, dim=1)[1], mlp.experts.down_proj
        else:
            readers += [mlp.gate_proj.weight, mlp.up_proj.weight]
            up, down = mlp.up_proj.weight, mlp.down_proj.weight
        for reader in readers:
            reader[..., channels] /= NORM_GAIN
        inner = rng.choice(down.shape[-1], 2, replace=False).tolist()
        up[..., inner, :] *= FEED_FORWARD_GAIN
        down[..., inner] /= FEED_FORWARD_GAIN


def peak_matmul_input(model: Any) -> float:
    peaks: list[float] = []
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    hooks = [linear.register_forward_pre_hook(lambda _, x: peaks.append(float(x[0].abs().max()))) for linear in linears]
    transformers_logits(model, seeded_tokens(512, model.config.vocab_size))
    for hook in hooks:
        hook.remove()
    return max(peaks)


def main(folder: Path, family: str, mixes: Sequence[str], hidden: int, layers: int, seed: int) -> None:
    heads = hidden // HEAD_DIM
    model = random_model(
        family,
        seed,
        vocab_size=4096,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=3 * hidden if family == "llama" else hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=8192,
        rope_theta=5e5,
        rms_norm_eps=1e-5,
        **FAMILIES[family],
    )
    plant_outliers(model, seed)
    round_to_16_bits(model)
    print(f"matmul inputs reach {peak_matmul_input(model):.0f}, the residual stream {MASSIVE_ACTIVATION:.0f}")
    save_folder(model, folder / "seeded", torch.bfloat16)
    save_gguf(model, folder / "seeded-f16.gguf")
    for mix in mixes:
        peer.quantize(folder / "seeded-f16.gguf", folder / f"seeded-{mix.lower()}.gguf", mix)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("folder", type=Path)
    cli.add_argument("--family", choices=FAMILIES, default="llama")
    cli.add_argument("--mixes", nargs="*", default=MIXES, help="llama.cpp's names (default: %(default)s)")
    cli.add_argument("--hidden", type=int, default=512, choices=range(256, 8193, 256), metavar="MULTIPLE_OF_256")
    cli.add_argument("--layers", type=int, default=4)
    cli.add_argument("--seed", type=int, default=0)
    main(**vars(cli.parse_args()))
