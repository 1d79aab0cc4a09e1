"""Writes tests/data/text: a small vocabulary, and the ids of texts and chats in llama.cpp and `transformers`."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import peer
from common import DATA, SMOLLM2, load_tokenizer
from vocabulary import BOS, EOS, Vocabulary, finish

FOLDER = DATA / "text"
PRE_TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "qwen2")
TEMPLATES = ("meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B")
# Uses what `transformers` adds to Jinja, and its handling of white space around blocks.
DIALECT = """\
{% for turn in messages %}
    {% if turn.role == 'system' %}{% continue %}{% endif %}
    {{ turn | tojson }} {{ [1, 2.5, none, true, {}, []] | tojson(indent=2) }}
    {{ turn.content.strip().split('\\n')[0].upper() }} {{ none }} {{ loop.last }} {{ tools is none }}
{% endfor %}
{{ strftime_now('%Y-%m-%d') | length }}{{ eos_token }}
"""

TEXTS = [
    "",
    "It's the tide's turn; WE'LL see, they'VE said. Don't wait!",
    "In 1853, 12345678 stones (3.14159 t each) cost  42 or ½ of ²³ ٣٤٥.",
    "  two spaces\tand a tab \n\n  \r\n line ends \n",
    "x=f(y);\n\tz_1 += [a.b]!!\n\n-dash $price #tag",
    "naïve café, Привет мир, 海の壁、こんにちは 🦀🌊 👩‍👩‍👧 e\u0301",
    "a <think>thought</think> and <|im_end|> as text",
    "harbour harbours",
]
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", " Be brief. "), ("user", '\n Is 1 < 2 & "é" > 🦀?\n')],
    [("user", "Hi"), ("assistant", "<think>\nHmm.\n</think>\n\nHello."), ("user", "<b>Bye</b>\nnow")],
]


def train() -> Vocabulary:
    """Merges are learned across word boundaries, so that a wrong boundary gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    fragments = [text[start : start + 4] for text in TEXTS[:-1] for start in range(len(text))]
    tokenizer.train_from_iterator(fragments, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    return Vocabulary(
        merges=[(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]],
        words=["harbour"],
        controls=["<|endoftext|>", BOS, EOS, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        markup=["<think>", "</think>"],
    )


def main(templates: Path) -> None:
    FOLDER.mkdir(exist_ok=True)
    vocabulary = train()
    vocabulary.save(FOLDER)
    chats = [[{"role": role, "content": content} for role, content in chat] for chat in CHATS]
    cases = {"texts": TEXTS, "chats": chats, "dialect": DIALECT}
    (FOLDER / "cases.json").write_text(json.dumps(cases, indent=2, ensure_ascii=False) + "\n")

    ids: dict[str, list[list[int]]] = {}
    for name in PRE_TOKENIZERS:
        writer = gguf.GGUFWriter(FOLDER / f"{name}.gguf", "llama")
        vocabulary.add_to(writer, name)
        finish(writer)
        ids[name] = peer.tokenize(FOLDER / f"{name}.gguf", TEXTS)
    assert all(ids[a] != ids[b] for a, b in itertools.combinations(PRE_TOKENIZERS, 2)), "the texts tell too little"

    def prompts(tokenizer: Any, template: str | None = None) -> list[list[int]]:
        found = tokenizer.apply_chat_template(chats, chat_template=template, add_generation_prompt=True)
        return list(found["input_ids"])

    small, smollm2 = load_tokenizer(FOLDER), load_tokenizer(SMOLLM2)
    for name, tokenizer in (("folder", small), ("smollm2", smollm2)):
        ids[name] = tokenizer(TEXTS, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        ids[f"{name}.chat"] = prompts(tokenizer)
    ids["dialect.chat"] = prompts(small, DIALECT)
    for name in TEMPLATES:
        ids[f"{name}.chat"] = prompts(small, (templates / f"{name}.jinja").read_text())
    tensors = {f"{name}.{case}": np.array(row, np.uint32) for name in ids for case, row in enumerate(ids[name])}
    save_file(tensors, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("templates", type=Path, help=f"a folder with NAME.jinja for each of {', '.join(TEMPLATES)}")
    main(cli.parse_args().templates)
