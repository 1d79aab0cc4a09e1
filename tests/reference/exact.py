"""The logits that a GGUF file's weights give when nothing else is rounded: a plain forward pass in float32."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from common import Floats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")


def architecture(path: Path) -> str:
    return str(gguf.GGUFReader(path).fields["general.architecture"].contents())


class ExactModel:
    """Weights are decoded as they are used, so one matrix at a time takes memory."""

    def __init__(self, path: Path) -> None:
        self.file = gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.file.tensors}
        self.family: str = self.file.fields["general.architecture"].contents()
        if self.family not in ARCHITECTURES or self.setting("rope.scaling.type", "none") not in ("none", "yarn"):
            raise ValueError(f"{path}: only {ARCHITECTURES} are implemented, and of rope.scaling only YaRN")
        self.vocab = int(self.tensors["token_embd.weight"].shape[1])
        self.is_quantized = any(gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1 for tensor in self.file.tensors)
        width = self.setting("embedding_length") // self.setting("attention.head_count")
        self.head_dim: int = self.setting("attention.key_length", width)

    def setting(self, name: str, default: object = None) -> Any:
        field = self.file.fields.get(f"{self.family}.{name}")
        return default if field is None else field.contents()

    def weight(self, name: str, expert: int | None = None) -> Tensor:
        tensor = self.tensors[name]
        data = tensor.data if expert is None else tensor.data[expert]
        return torch.tensor(gguf.dequantize(data, tensor.tensor_type), device=DEVICE)

    def linear(self, x: Tensor, name: str) -> Tensor:
        y = x @ self.weight(f"{name}.weight").T
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.tensors else y

    def norm(self, x: Tensor, name: str) -> Tensor:
        mean_square = x.square().mean(-1, keepdim=True) + self.setting("attention.layer_norm_rms_epsilon")
        return x * torch.rsqrt(mean_square) * self.weight(f"{name}.weight")

    def heads(self, x: Tensor, name: str) -> Tensor:
        """[heads, tokens, head_dim]"""
        y = self.linear(x, name).reshape(len(x), -1, self.head_dim).transpose(0, 1)
        return self.norm(y, f"{name}_norm") if f"{name}_norm.weight" in self.tensors else y

    def rotate(self, x: Tensor) -> Tensor:
        """Returns the pairs as two halves in either convention, which no dot product of two results can tell."""
        exponents = torch.arange(0, self.head_dim, 2, device=DEVICE) / self.head_dim
        base = self.setting("rope.freq_base", 10_000.0)
        frequencies = 1 / base**exponents
        if self.setting("rope.scaling.type") == "yarn":
            factor, context = self.setting("rope.scaling.factor"), self.setting("rope.scaling.original_context_length")
            fast, slow = (self.head_dim / 2 * math.log(context / (turns * math.tau), base) for turns in (32, 1))
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), self.head_dim - 1)
            slowness = ((torch.arange(len(exponents), device=DEVICE) - first) / (last - first)).clamp(0, 1)
            frequencies, x = frequencies * (1 - slowness + slowness / factor), x * (1 + 0.1 * math.log(factor))
        if "rope_freqs.weight" in self.tensors:
            frequencies /= self.weight("rope_freqs.weight")
        angles = torch.arange(x.shape[1], device=DEVICE)[:, None] * frequencies
        a, b = (x[..., 0::2], x[..., 1::2]) if self.family == "llama" else x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def attention(self, x: Tensor, layer: str) -> Tensor:
        q, k, v = (self.heads(x, f"{layer}.attn_{part}") for part in "qkv")
        q, k = self.rotate(q), self.rotate(k)
        window = self.setting("attention.sliding_window")
        mask = torch.ones(len(x), len(x), device=DEVICE).tril().triu(1 - window).bool() if window else None
        y = scaled_dot_product_attention(q[None], k[None], v[None], mask, is_causal=not window, enable_gqa=True)[0]
        return self.linear(y.transpose(0, 1).flatten(1), f"{layer}.attn_output")

    def choose(self, scores: Tensor, layer: str) -> Tensor:
        return scores.topk(self.setting("expert_used_count")).indices

    def experts(self, x: Tensor, layer: str) -> Tensor:
        scores = self.linear(x, f"{layer}.ffn_gate_inp")
        choices = self.choose(scores, layer)
        shares, y = scores.gather(-1, choices).softmax(-1), torch.zeros_like(x)
        for expert in choices.unique().tolist():
            rows, ranks = torch.where(choices == expert)
            gate, up, down = (self.weight(f"{layer}.ffn_{part}_exps.weight", expert) for part in ("gate", "up", "down"))
            y[rows] += (silu(x[rows] @ gate.T) * (x[rows] @ up.T)) @ down.T * shares[rows, ranks, None]
        return y

    def feed_forward(self, x: Tensor, layer: str) -> Tensor:
        if self.setting("expert_count"):
            return self.experts(x, layer)
        gate, up = self.linear(x, f"{layer}.ffn_gate"), self.linear(x, f"{layer}.ffn_up")
        return self.linear(silu(gate) * up, f"{layer}.ffn_down")

    def logits(self, tokens: Sequence[int]) -> Floats:
        # Some GPU images turn TF32 on, which keeps only 10 bits of each factor.
        torch.set_float32_matmul_precision("highest")
        x = self.weight("token_embd.weight")[list(tokens)]
        for layer in (f"blk.{index}" for index in range(self.setting("block_count"))):
            x = x + self.attention(self.norm(x, f"{layer}.attn_norm"), layer)
            x = x + self.feed_forward(self.norm(x, f"{layer}.ffn_norm"), layer)
        output = "output" if "output.weight" in self.tensors else "token_embd"
        logits: Floats = self.linear(self.norm(x, "output_norm"), output).cpu().numpy()
        return logits
