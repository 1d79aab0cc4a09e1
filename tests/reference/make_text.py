"""Writes tests/data/text: a small vocabulary, and the ids of texts and chats in llama.cpp and `transformers`."""

import argparse
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import gguf
import jinja2
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import peer
import pieces
from common import DATA, SMOLLM2, load_tokenizer
from vocabulary import BOS, EOS, Vocabulary, finish

FOLDER = DATA / "text"
PRE_TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "qwen35", "tekken")
# Uses what `transformers` adds to Jinja, and its handling of white space around blocks.
DIALECT = """\
{% for turn in messages %}
    {% if turn.role == 'system' %}{% continue %}{% endif %}
    {{ turn | tojson }} {{ [1, 2.5, none, true, {}, []] | tojson(indent=2) }}
    {{ turn.content.strip().split('\\n')[0].upper() }} {{ none }} {{ loop.last }} {{ tools is none }}
{% endfor %}
{% generation %}{{ tools | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}{% endgeneration %}
{{ tools is iterable }} {{ 'a' is sequence }} {{ {} is sequence }} {{ 1 is sequence }} {{ messages[-1:] }}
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
    "camelCase HTTPServer a/b.\n/c, नमस्ते e\u0301e\u0301 1234567",
    "wide" + " " * 21 + "gap,  aaaaaaa\n\n\n▁x ▁",
    "harbour harbours",
]
WEATHER = {
    "name": "weather",
    "description": "The weather at a <place>, in °C",
    "parameters": {
        "type": "object",
        "properties": {
            "place": {"type": "string", "description": 'A "town"', "enum": ["Århus", "Rye"]},
            "days": {"type": "array", "items": {"type": "integer"}, "nullable": True},
            "error": {"type": "number", "minimum": 1e-7, "maximum": 1e20},
        },
        "required": ["place"],
    },
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "now", "description": "Time"})]


def turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def call(number: int, name: str, **arguments: Any) -> dict[str, Any]:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number: int, content: str) -> dict[str, Any]:
    return turn("tool", content, tool_call_id=f"call{number:05}")


ASK = turn("user", "Will it rain?")
CALL = call(1, "weather", place="Århus", days=[1, 2], error=0.5, near={"sea": True, "hill": None}, metric=False)
CALLED = [ASK, turn("assistant", "", reasoning_content="Look it up.", tool_calls=[CALL]), result(1, '{"rain": 3}')]
CHATS: list[dict[str, Any]] = [
    {"messages": [turn("user", "What is the capital of France?")]},
    {"messages": [turn("system", " Be brief. "), turn("user", '\n Is 1 < 2 & "é" > 🦀?\n')]},
    {"messages": [ASK, turn("assistant", "<think>\nHmm.\n</think>\n\nHello."), turn("user", "<b>Bye</b>\nnow")]},
    {"messages": [ASK], "enable_thinking": True},
    {"messages": [ASK, turn("assistant", "No.", reasoning_content="Hmm."), ASK], "enable_thinking": False},
    {"messages": [turn("system", "Be brief."), ASK], "tools": TOOLS},
    {"messages": CALLED, "tools": TOOLS, "enable_thinking": True},
    {"messages": [*CALLED, turn("assistant", "Yes."), ASK], "tools": TOOLS, "date_string": "1 May 2030"},
    {"messages": [ASK, turn("assistant", "Wait.", tool_calls=[CALL, call(2, "now")]), result(1, "3"), result(2, "6")]},
    {"messages": [ASK, turn("assistant", "Yes.", reasoning_content="Hmm.")], "add_generation_prompt": False},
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


def render(tokenizer: Any, template: str | None, chat: dict[str, Any]) -> str:
    options = {"add_generation_prompt": True} | chat
    return str(
        tokenizer.apply_chat_template(options.pop("messages"), chat_template=template, tokenize=False, **options)
    )


def checksum(tokenizer: Any, template: str, chat: dict[str, Any]) -> list[int]:
    """The SHA-256 of a prompt, which keeps the template's words out of the repository; nothing if it is refused."""
    try:
        return list(hashlib.sha256(render(tokenizer, template, chat).encode()).digest())
    except jinja2.TemplateError:
        return []


def main(templates: Path) -> None:
    FOLDER.mkdir(exist_ok=True)
    vocabulary = train()
    vocabulary.save(FOLDER)
    cases = {"texts": TEXTS, "chats": CHATS, "dialect": DIALECT}
    (FOLDER / "cases.json").write_text(json.dumps(cases, ensure_ascii=False) + "\n")

    ids: dict[str, list[list[int]]] = {}
    for name in PRE_TOKENIZERS:
        writer = gguf.GGUFWriter(FOLDER / f"{name}.gguf", "llama")
        vocabulary.add_to(writer, name)
        finish(writer)
        ids[name] = peer.tokenize(FOLDER / f"{name}.gguf", TEXTS)
    assert all(ids[a] != ids[b] for a, b in itertools.combinations(PRE_TOKENIZERS, 2)), "the texts tell too little"

    scores = pieces.scored(TEXTS)
    for form in pieces.FORMS:
        pieces.write_gguf(FOLDER / f"{form}.gguf", form, scores)
        ids[form] = peer.tokenize(FOLDER / f"{form}.gguf", TEXTS)
    pieces.write_folder(FOLDER / "pieces", scores)

    small, smollm2 = load_tokenizer(FOLDER), load_tokenizer(SMOLLM2)
    for name, tokenizer in (("folder", small), ("smollm2", smollm2), ("pieces", load_tokenizer(FOLDER / "pieces"))):
        ids[name] = tokenizer(TEXTS, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    for name, tokenizer, template in (("folder", small, None), ("smollm2", smollm2, None), ("dialect", small, DIALECT)):
        prompts = [render(tokenizer, template, chat) for chat in CHATS]
        ids[f"{name}.chat"] = tokenizer(prompts, add_special_tokens=False)["input_ids"]
    for path in sorted(templates.glob("*.jinja")):
        ids[f"{path.stem}.chat"] = [checksum(small, path.read_text(), chat) for chat in CHATS]
    tensors = {f"{name}.{case}": np.array(row, np.uint32) for name in ids for case, row in enumerate(ids[name])}
    save_file(tensors, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("templates", type=Path, help="a folder of published templates, each as NAME.jinja")
    main(cli.parse_args().templates)
