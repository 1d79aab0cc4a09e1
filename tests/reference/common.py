"""What the reference scripts share: the data folder, the reference forward pass and the measure of error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]

DATA = Path(__file__).resolve().parents[1] / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The mean KL divergence from the reference that Raddle may have on weights that are not quantized.
FLOAT_BAR = 1e-4


def row_kls(expected: Floats, found: Floats) -> Floats:
    """KL(expected || found) in nats between each two rows of logits."""
    if expected.shape != found.shape:
        raise ValueError(f"expected logits of shape {expected.shape}, found {found.shape}")
    kls, rows = np.empty(len(expected), np.float32), 64
    for start in range(0, len(expected), rows):
        p, q = (torch.tensor(x[start : start + rows], dtype=torch.float64).log_softmax(-1) for x in (expected, found))
        kls[start : start + rows] = (p.exp() * (p - q)).sum(-1).numpy()
    return kls


def mean_kl(expected: Floats, found: Floats) -> float:
    return float(row_kls(expected, found).mean())


def load_float32(name_or_folder: str | Path) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=torch.float32)


def load_tokenizer(name_or_folder: str | Path) -> Any:
    """tokenizer.json as it is. `AutoTokenizer` in version 5 drops SmolLM2's rule that sets digits apart."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(name_or_folder)


@torch.no_grad()
def transformers_logits(model: Any, tokens: Sequence[int]) -> Floats:
    logits: Floats = model(torch.tensor([list(tokens)], device=model.device)).logits[0].cpu().numpy()
    return logits


def seeded_tokens(count: int, vocab: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(0).integers(vocab, size=count)]
