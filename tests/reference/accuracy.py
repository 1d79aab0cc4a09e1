"""Checks Raddle's logits against the accuracy bars, and exits with 1 if any misses its bar.

a quantized GGUF file     mean KL from exact arithmetic at most 1.2 times that of llama.cpp's CPU backend
any other GGUF file       mean KL from exact arithmetic at most 1e-4
a safetensors folder      mean KL from `transformers` in float32 at most 1e-4

  accuracy.py q8_0.gguf q4_k_m.gguf --text book.txt --raddle target/release/raddle -d cpu -d "vulkan -ngl 15"
"""

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import FLOAT_BAR, Floats, load_float32, load_tokenizer, mean_kl, seeded_tokens, transformers_logits
from exact import DEVICE, ExactModel

PEER_RATIO_BAR = 1.2
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Reference:
    tokens: list[int]
    logits: Floats
    # llama.cpp's mean KL from these logits, for a quantized file.
    peer_kl: float | None = None


def cached(folder: Path, key: object, compute: Callable[[], Floats]) -> Floats:
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(partial := path.with_suffix(f".{os.getpid()}.npy"), compute())
        partial.rename(path)
    values: Floats = np.load(path, mmap_mode="r")
    return values


def first(count: int, tokens: list[int]) -> list[int]:
    if len(tokens) < count:
        sys.exit(f"the text has {len(tokens)} tokens, but {count} are needed")
    return tokens[:count]


def folder_reference(folder: Path, text: str | None, count: int) -> Reference:
    model = load_float32(folder).to(DEVICE)
    if text is None:
        tokens = seeded_tokens(count, model.config.vocab_size)
    else:
        tokens = first(count, load_tokenizer(folder).encode(text, add_special_tokens=False))
    return Reference(tokens, transformers_logits(model, tokens))


def gguf_reference(path: Path, text: str | None, count: int, cache: Path) -> Reference:
    import peer

    model = ExactModel(path)
    tokens = seeded_tokens(count, model.vocab) if text is None else first(count, peer.tokenize(path, [text])[0])
    with path.open("rb") as file:
        key = (hashlib.file_digest(file, "sha256").hexdigest(), tokens, (HERE / "exact.py").read_text())
    logits = cached(cache, key, lambda: model.logits(tokens))
    if not model.is_quantized:
        return Reference(tokens, logits)
    peer_key = (key, peer.VERSION, (HERE / "peer.py").read_text())
    peer_kl = cached(cache, peer_key, lambda: np.array([mean_kl(logits, peer.logits(path, tokens))], np.float32))
    return Reference(tokens, logits, float(peer_kl[0]))


def raddle_logits(raddle: Path, model: Path, device: str, tokens: list[int]) -> Floats | None:
    """None if the program fails, which it explains on stderr."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "logits.npy"
        command = [str(raddle), "logits", "-m", str(model), "--tokens", ",".join(map(str, tokens))]
        command += ["-o", str(out), "-c", str(len(tokens)), "--device", *shlex.split(device)]
        if subprocess.run(command).returncode != 0:
            return None
        logits: Floats = np.load(out)
        return logits


def main() -> int:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raddle-accuracy"
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.add_argument("models", nargs="+", type=Path, help="GGUF files and safetensors folders")
    cli.add_argument("--text", type=Path, help="a UTF-8 text; without one the tokens are seeded random ids")
    cli.add_argument("--tokens", type=int, default=4096, help="the length of the sequence (default: %(default)s)")
    cli.add_argument("--raddle", type=Path, help="the program; without it only the references are computed")
    cli.add_argument("-d", "--device", action="append", help="a device and further flags; repeatable (default: cpu)")
    cli.add_argument("--cache", type=Path, default=cache, help="where references are kept (default: %(default)s)")
    args = cli.parse_args()
    if args.device and not args.raddle:
        cli.error("--device needs --raddle")
    text = args.text.read_text(encoding="utf-8") if args.text else None

    missed = False
    for model in args.models:
        if model.is_dir():
            reference = folder_reference(model, text, args.tokens)
        else:
            reference = gguf_reference(model, text, args.tokens, args.cache)
        peer_kl = reference.peer_kl
        bar = FLOAT_BAR if peer_kl is None else PEER_RATIO_BAR * peer_kl
        print(f"{model.name}: bar {bar:.3e}" + (f", llama.cpp {peer_kl:.3e}" if peer_kl else ""), flush=True)
        for device in (args.device or ["cpu"]) if args.raddle else []:
            found = raddle_logits(args.raddle.resolve(), model, device, reference.tokens)
            kl = float("nan") if found is None else mean_kl(reference.logits, found)
            ratio = f"{kl / peer_kl:5.2f} x llama.cpp" if peer_kl else ""
            print(f"  {device:<24} KL {kl:.3e}  {ratio}  {'ok' if kl <= bar else 'FAILED'}", flush=True)
            missed |= not kl <= bar
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
