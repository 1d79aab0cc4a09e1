"""Writes the GPTQ folders of tests/data/families. GPTQModel packs them, and unpacks them for the expected logits."""

import json
import shutil
from typing import Any

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file
from torch import Tensor

from common import DATA, seeded_tokens, transformers_logits
from families import NARROW
from make_families import save_expected
from random_model import random_model, round_to_16_bits, save_folder

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128}
VARIANTS: dict[str, dict[str, Any]] = {
    "gptq-sym": {"sym": True, "desc_act": False, "group_size": 64, "checkpoint_format": "gptq"},
    "gptq-v1": {"sym": False, "desc_act": True, "group_size": 32, "checkpoint_format": "gptq"},
    "gptq-v2": {"sym": False, "desc_act": True, "group_size": 32, "checkpoint_format": "gptq_v2"},
}


def pack(linear: torch.nn.Linear, settings: dict[str, Any]) -> dict[str, Tensor]:
    """Gives `linear` random four-bit weights that use every code and every zero, and returns them as stored."""
    outputs, inputs = linear.weight.shape
    size = settings["group_size"]
    groups = (torch.randperm(inputs) if settings["desc_act"] else torch.arange(inputs)) // size
    scales = ((0.5 + torch.rand(outputs, inputs // size)) * linear.weight.std() / 6).half().float()
    zeros = torch.full_like(scales, 8) if settings["sym"] else torch.randint_like(scales, 16)
    linear.weight.copy_(scales[:, groups] * (torch.randint_like(linear.weight, 16) - zeros[:, groups]))

    packed = TorchLinear(4, size, settings["sym"], settings["desc_act"], inputs, outputs, bias=linear.bias is not None)
    packed.pack_original(linear, scales, zeros, groups.int())
    is_less_one = settings["checkpoint_format"] == "gptq"
    if is_less_one:
        convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=4))
    stored = {part: getattr(packed, part).clone() for part in ("qweight", "qzeros", "scales", "g_idx")}
    if is_less_one:
        convert_gptq_v1_to_v2_format_module(packed, 4, torch.int32)
    packed.scales = packed.scales.float()
    assert torch.equal(packed.dequantize_weight().T, linear.weight), "GPTQModel unpacks other weights"
    return stored


@torch.no_grad()
def make(name: str, seed: int) -> None:
    folder, settings = DATA / "families" / name, VARIANTS[name]
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(seed)
    model = random_model("qwen2", seed, **(NARROW | SIZES))
    round_to_16_bits(model)
    save_folder(model, folder, torch.float16)
    tensors = {name: weight.half() for name, weight in model.named_parameters()}
    for stem, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            del tensors[f"{stem}.weight"]
            tensors |= {f"{stem}.{part}": values.contiguous() for part, values in pack(module, settings).items()}
            # As in the files of AutoGPTQ.
            if settings["sym"]:
                tensors.setdefault(f"{stem}.bias", torch.zeros(module.out_features, dtype=torch.float16))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4} | settings
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tokens = seeded_tokens(64, model.config.vocab_size)
    save_expected(folder, tokens, transformers_logits(model, tokens), 4)


if __name__ == "__main__":
    for seed, name in enumerate(VARIANTS):
        make(name, seed)
