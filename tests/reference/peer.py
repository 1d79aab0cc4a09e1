"""llama.cpp's CPU backend, through llama-cpp-python."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from common import Floats

# A Vulkan build hands large batches to the GPU even with no layer on it. The variable is read on first use.
os.environ["GGML_VK_VISIBLE_DEVICES"] = ""
import llama_cpp  # noqa: E402

VERSION: str = llama_cpp.__version__


def logits(path: Path, tokens: Sequence[int]) -> Floats:
    """Without flash attention, whose F16 sums on the CPU would make the peer less accurate than it can be."""
    model = llama_cpp.Llama(
        str(path), n_ctx=len(tokens), n_gpu_layers=0, op_offload=False, flash_attn=False, logits_all=True, verbose=False
    )
    model.eval(tokens)
    scores: Floats = model.scores[: len(tokens)]
    model.close()
    return scores


def tokenize(path: Path, texts: Sequence[str]) -> list[list[int]]:
    """Without BOS, and with control tokens taken as text."""
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=False, special=False) for text in texts]


def quantize(source: Path, target: Path, mix: str) -> None:
    """`mix` is a name such as Q4_K_M."""
    llama_cpp._logger.set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not quantize {source} to {mix}")
