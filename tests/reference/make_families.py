"""Writes tests/data/families: a small random model of each family, and the logits that `transformers` gives.

make_families.py [NAME...]
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

import peer
from common import DATA, FLOAT_BAR, Floats, load_float32, mean_kl, seeded_tokens, transformers_logits
from exact import ARCHITECTURES, ExactModel, architecture
from families import FAMILIES
from random_model import random_model, round_to_16_bits, save_folder
from to_gguf import save_gguf

# The number of tokens, and how many there are for each row of logits that is kept. The longer run passes every window
# and every original context, and makes a ring of pages wrap round.
SHORT, LONG = (150, 1), (296, 8)
# A run that stays within LongRoPE's original context.
START = 64


def save_expected(folder: Path, tokens: list[int], logits: Floats, stride: int) -> None:
    expected = {"tokens": np.array(tokens, np.uint32), "logits": logits[stride - 1 :: stride].copy()}
    save_file(expected, folder.with_suffix(".expected.safetensors"))


def check_gguf(model: Any, path: Path, tokens: list[int], logits: Floats) -> None:
    # llama.cpp leaves out the windows of these families, so it can be compared only within them.
    is_unwindowed = model.config.model_type in ("mistral", "phi3")
    rows = model.config.sliding_window if is_unwindowed else len(tokens)
    results = {"llama.cpp": peer.logits(path, tokens)[:rows]}
    if architecture(path) in ARCHITECTURES:
        results["exact.py"] = ExactModel(path).logits(tokens)
    for reader, found in results.items():
        kl = mean_kl(logits[: len(found)], found)
        print(f"{path.name} in {reader}: KL {kl:.1e} over {len(found)} tokens", flush=True)
        assert kl < FLOAT_BAR, "the GGUF file is not the same model"


def make(name: str, seed: int) -> None:
    folder = DATA / "families" / name
    shutil.rmtree(folder, ignore_errors=True)
    model = random_model(seed=seed, **FAMILIES[name])
    round_to_16_bits(model)
    save_folder(
        model, folder, torch.float16 if name == "qwen2" else torch.bfloat16, "200KB" if name == "llama3" else "5GB"
    )
    save_gguf(model, folder.with_suffix(".gguf"))
    if name == "mistral":
        save_gguf(model, folder.with_name("split.gguf"), tensors_per_shard=8)

    # The expected values come from the files, not from the model that wrote them.
    model = load_float32(folder)
    count, stride = SHORT if model.config.hidden_size > 32 else LONG
    tokens = seeded_tokens(count, model.config.vocab_size)
    logits = transformers_logits(model, tokens)
    save_expected(folder, tokens, logits, stride)
    if name == "phi3":
        save_expected(
            folder.with_name("phi3-start"), tokens[:START], transformers_logits(model, tokens[:START]), stride
        )
    check_gguf(model, folder.with_suffix(".gguf"), tokens, logits)


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        make(name, seed=list(FAMILIES).index(name))
