"""Writes tests/data/marker.safetensors: long prompts that hide a word at depths from which SmolLM2 recalls it."""

import numpy as np
from safetensors.numpy import save_file

from common import DATA, SMOLLM2, load_float32, load_tokenizer, transformers_logits

FILLER = [
    " The ferry leaves in the morning.",
    " The wind comes from the west.",
    " The children fish from the wall.",
    " The road is steep and long.",
]
MARKER = " tiger"
NEEDLE = f" The secret word is{MARKER}. Remember it."
QUESTION = " What is the secret word? The secret word is"
LENGTH = 1024


def main() -> None:
    model, tokenizer = load_float32(SMOLLM2), load_tokenizer(SMOLLM2)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    (marker,) = encode(MARKER)
    sentences = [encode(FILLER[index % len(FILLER)]) for index in range(LENGTH)]
    prompts, depths = [], []
    for place in (0, 3, 20, 45, 70, 95, 120):
        before = [token for sentence in sentences[:place] for token in sentence]
        after = [token for sentence in sentences[place:] for token in sentence]
        body = (before + encode(NEEDLE) + after)[: LENGTH - len(encode(QUESTION))]
        prompt = body + encode(QUESTION)
        logits = transformers_logits(model, prompt)[-1]
        lead = logits[marker] - np.delete(logits, marker).max()
        print(f"depth {len(before)}: the marker leads by {lead:.2f}")
        # A clear lead, so that rounding cannot decide the test.
        if lead > 0.25:
            prompts.append(prompt)
            depths.append(len(before))
    assert len(depths) >= 5
    tensors = {"prompts": prompts, "depths": depths, "marker": [marker]}
    save_file({name: np.array(value, np.uint32) for name, value in tensors.items()}, DATA / "marker.safetensors")


if __name__ == "__main__":
    main()
