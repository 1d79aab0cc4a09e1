"""Small byte-level BPE vocabularies, written both as a folder's tokenizer files and as GGUF metadata."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS, EOS = "<|im_start|>", "<|im_end|>"


@dataclass(frozen=True)
class Vocabulary:
    """The ids are those of the bytes, the merges, the unmerged words, the control tokens and the markup, in order."""

    merges: Sequence[tuple[str, str]] = (("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"))
    # Tokens that no merge leads to.
    words: Sequence[str] = ()
    controls: Sequence[str] = ("<|endoftext|>", BOS, EOS)
    # Added tokens that are text.
    markup: Sequence[str] = ()

    def text_tokens(self) -> list[str]:
        merged = (left + right for left, right in self.merges)
        return list(dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged, *self.words]))

    def id(self, token: str) -> int:
        return [*self.text_tokens(), *self.controls].index(token)

    def save(self, folder: Path) -> None:
        ids = {token: index for index, token in enumerate(self.text_tokens())}
        tokenizer = Tokenizer(models.BPE(ids, list(self.merges)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(list(self.controls))
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in self.markup])
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)

    def add_to(self, writer: Any, pre_tokenizer: str = "gpt-2", padded_to: int = 0) -> None:
        tokens = [(token, gguf.TokenType.NORMAL) for token in self.text_tokens()]
        tokens += [(token, gguf.TokenType.CONTROL) for token in self.controls]
        tokens += [(token, gguf.TokenType.USER_DEFINED) for token in self.markup]
        tokens += [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(len(tokens), padded_to)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_list([token for token, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        writer.add_token_merges([" ".join(merge) for merge in self.merges])
        writer.add_bos_token_id(self.id(BOS))
        writer.add_eos_token_id(self.id(EOS))
        writer.add_chat_template(CHAT_TEMPLATE)


def finish(writer: Any) -> None:
    """Writes out a `gguf.GGUFWriter`."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
