"""Tells how much of a mixture's error comes from near ties between experts, which any rounding may decide otherwise.

It looks for the near ties that, decided the other way, bring the exact logits closest to Raddle's. What is left then is
the error of the arithmetic. It also gives llama.cpp's error on the same tokens.

  near_ties.py seeded-f16.gguf --raddle target/release/raddle -d cpu -d vulkan
"""

import argparse
from pathlib import Path

import numpy as np
from torch import Tensor

import peer
from accuracy import raddle_logits
from common import FLOAT_BAR, Floats, mean_kl, row_kls, seeded_tokens
from exact import ExactModel

# The most that a router's logits may differ by in a near tie. Those of the seeded models have a spread of 1.
NEAR_TIE = 0.01

# A layer's name and a token's position.
Choice = tuple[str, int]


class TiedModel(ExactModel):
    """In each of the choices that are `overruled`, the best of the other experts replaces the last of the chosen."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.overruled: set[Choice] = set()
        # For each layer of the last run, how far that expert was behind for each token.
        self.margins: dict[str, Floats] = {}

    def choose(self, scores: Tensor, layer: str) -> Tensor:
        best, experts = scores.topk(self.setting("expert_used_count") + 1)
        self.margins[layer] = (best[:, -2] - best[:, -1]).cpu().numpy()
        positions = [position for name, position in self.overruled if name == layer]
        experts[positions, -2] = experts[positions, -1]
        return experts[:, :-1]

    def suspects(self, errors: Floats) -> list[Choice]:
        """The near ties of the tokens that are past the bar, the earliest first."""
        positions = np.flatnonzero(errors > FLOAT_BAR).tolist()
        return [(layer, at) for at in positions for layer, margins in self.margins.items() if margins[at] < NEAR_TIE]


def explain(model: TiedModel, tokens: list[int], found: Floats) -> str:
    model.overruled = set()
    errors = row_kls(model.logits(tokens), found)
    before, suspects = errors.mean(), model.suspects(errors)
    tried: set[Choice] = set()
    while choice := next((choice for choice in suspects if choice not in tried), None):
        tried.add(choice)
        model.overruled.add(choice)
        others = row_kls(model.logits(tokens), found)
        if others[choice[1]] < errors[choice[1]]:
            errors, suspects = others, model.suspects(others)
        else:
            model.overruled.remove(choice)
    choices = len(tokens) * len(model.margins)
    return f"KL {before:.1e}, and {errors.mean():.1e} with {len(model.overruled)} of {choices} choices overruled"


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("model", type=Path, help="a GGUF file of a mixture that is not quantized")
    cli.add_argument("--tokens", type=int, default=4096, help="the length of the sequence (default: %(default)s)")
    cli.add_argument("--raddle", type=Path, required=True, help="the program")
    cli.add_argument("-d", "--device", action="append", help="a device and further flags; repeatable (default: cpu)")
    args = cli.parse_args()
    model = TiedModel(args.model)
    tokens = seeded_tokens(args.tokens, model.vocab)
    print(f"{'llama.cpp':<24} KL {mean_kl(model.logits(tokens), peer.logits(args.model, tokens)):.1e}", flush=True)
    for device in args.device or ["cpu"]:
        found = raddle_logits(args.raddle.resolve(), args.model, device, tokens)
        print(f"{device:<24} {'failed' if found is None else explain(model, tokens, found)}", flush=True)


if __name__ == "__main__":
    main()
