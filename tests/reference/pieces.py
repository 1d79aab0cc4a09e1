"""A small SentencePiece vocabulary, written in each of the forms in which models have one."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path

import gguf
from tokenizers import Tokenizer, models, normalizers

from vocabulary import finish

SPACE = "▁"
CONTROLS = ("<unk>", "<s>", "</s>", "<|im_end|>")
BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))
FORMS = ("llama", "gemma3", "gemma4")


def scored(texts: Sequence[str]) -> dict[str, float]:
    """Frequent parts of words score best. As in Llama 2, runs of spaces share the worst score."""
    words = [SPACE + word for text in texts for word in text.split(" ")]
    parts = [word[at : at + size] for word in words for size in range(1, 6) for at in range(len(word) - size + 1)]
    # Most letters past Latin are left to the bytes, and one token reaches across a space, as one of Gemma's does.
    ranked = [part for part, _ in collections.Counter(parts).most_common() if max(part.replace(SPACE, " ")) < "н"]
    scores = {part: -float(rank) for rank, part in enumerate([f",{SPACE}", *ranked])}
    return scores | {SPACE * count: -1e9 for count in range(2, 9)}


def merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    halves = [(token[:at], token[at:]) for token in scores for at in range(1, len(token))]
    return [(left, right) for left, right in halves if left in scores and right in scores]


def write_gguf(path: Path, form: str, scores: dict[str, float]) -> None:
    added = ["<think>", "</think>", *(["  ", "   "] if form == "gemma3" else [])]
    kinds = gguf.TokenType
    groups = [(CONTROLS, kinds.CONTROL), (BYTES, kinds.BYTE), (scores, kinds.NORMAL), (added, kinds.USER_DEFINED)]
    tokens = {token: kind for group, kind in groups for token in group}
    writer = gguf.GGUFWriter(path, form)
    writer.add_tokenizer_model("gemma4" if form == "gemma4" else "llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([scores.get(token, 0.0) for token in tokens])
    writer.add_bos_token_id(CONTROLS.index("<s>"))
    writer.add_eos_token_id(CONTROLS.index("</s>"))
    writer.add_sampling_temp(0.5)
    writer.add_sampling_top_k(-1)
    writer.add_sampling_min_p(0.25)
    if form != "llama":
        writer.add_add_space_prefix(False)
    if form == "gemma4":
        writer.add_token_merges([" ".join(merge) for merge in merges(scores)])
    finish(writer)


def write_folder(folder: Path, scores: dict[str, float]) -> None:
    ids = {token: index for index, token in enumerate([*CONTROLS, *BYTES, *scores])}
    tokenizer = Tokenizer(models.BPE(ids, merges(scores), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    tokenizer.add_special_tokens(list(CONTROLS))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
