"""Writes tests/data/smollm2.safetensors: enough of SmolLM2's float32 predictions to measure a KL divergence."""

import numpy as np
import torch
from safetensors.numpy import save_file

from common import DATA, SMOLLM2, load_float32, load_tokenizer, mean_kl, transformers_logits

TOP = 64
SAMPLES = 32

PROMPT = """\
The harbour at Skerrow was built twice. The first wall went up in 1811, when the herring still came close to shore, \
and it lasted until a storm in the winter of 1853 rolled its stones back up the beach. The second wall was lower and \
thicker, and it curved, because the engineer had spent a month on the cliff watching where the waves broke before he \
drew a single line. It is still there. Children fish for crabs from its steps, and the ferry ties up at its far end \
on Mondays, Wednesdays and Saturdays.

Marit Olsen has kept the tide book for thirty-one years. Every morning she walks to the painted post by the slipway, \
reads the height of the water, and writes it down with the wind, the pressure and anything else that strikes her. \
"Nobody asked me to," she says. "My aunt did it, and when she stopped, the mornings felt wrong." The books fill four \
shelves. Last spring a student came from the mainland to copy them, and found that the highest tides now stand about \
11 centimetres above those in the first volume.

He wrote a short program to check his sums:

def yearly_maximum(readings):
    highest = {}
    for day, height in readings:
        highest[day.year] = max(height, highest.get(day.year, 0.0))
    return sorted(highest.items())

The council has three choices. It can raise the wall by half a metre, which would cost 2.4 million and close the \
harbour for a summer. It can move the ferry to the north bay, where the water is deeper but the road is steep and \
often icy. Or it can wait, repair what breaks, and look at the question again in ten years. At the meeting in the \
school hall, the fishermen wanted the first, the shopkeeper wanted the third, and the ferry captain said that he did \
not mind, as long as somebody told him where to go.

Marit did not speak until the end. She said that the engineer had been right to sit on the cliff, and that they had \
been sitting on it, in a way, for thirty-one years. Then she went home, because the tide would be high at 5:42.

Questions:
1. Why did the second wall last longer than the first?
2. How much have the highest tides risen, and how do we know?
3. Which of the three choices do you think Marit prefers?

Answer each question in one sentence, and then translate the first answer into French."""


def main() -> None:
    chat = [{"role": "user", "content": PROMPT}]
    tokens = load_tokenizer(SMOLLM2).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    logits = transformers_logits(load_float32(SMOLLM2), tokens)
    log_probs = torch.tensor(logits).double().log_softmax(-1)

    # The likeliest tokens count with their own probability. The rest is represented by samples of it.
    top = log_probs.topk(TOP).indices
    rest = log_probs.exp().scatter(1, top, 0.0)
    samples = torch.multinomial(rest, SAMPLES, replacement=True, generator=torch.Generator().manual_seed(0))
    ids = torch.cat([top, samples], 1)
    weights = torch.cat([log_probs.gather(1, top).exp(), (rest.sum(1, keepdim=True) / SAMPLES).expand(-1, SAMPLES)], 1)

    for noise in (0.01, 0.1):
        noisy = logits + noise * np.random.default_rng(0).standard_normal(logits.shape, dtype=np.float32)
        gap = (torch.tensor(noisy).double().log_softmax(-1) - log_probs).gather(1, ids)
        estimate, true = float((weights * (gap.expm1() - gap)).sum(1).mean()), mean_kl(logits, noisy)
        print(f"{len(tokens)} tokens, logits with noise {noise}: KL {true:.3e}, estimated {estimate:.3e}")
        assert abs(estimate / true - 1) < 0.02

    rows = [len(tokens) // 2, len(tokens) - 1]
    tensors = {
        "tokens": np.array(tokens, np.uint32),
        "ids": ids.numpy().astype(np.uint32),
        "log_probs": log_probs.gather(1, ids).float().numpy(),
        "weights": weights.float().numpy(),
        "rows": np.array(rows, np.uint32),
        "row_logits": logits[rows],
    }
    save_file(tensors, DATA / "smollm2.safetensors")


if __name__ == "__main__":
    main()
